"""Gauges that say how a job stands now: what the alert rules and `diagnose --prometheus` read.

A pushed series that vanishes is sent as 0 for a while, so for every gauge that comes and goes, 0 means
the same as absent: select it with `> 0`. Ages are measured on the rank's own host, so nothing here
depends on two nodes' clocks agreeing.
"""

from enum import Enum

from fr_otel.catalog.metric import Metric


class JobState(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    SLOW = "slow"
    OUT_OF_STEP = "out_of_step"
    PAUSED = "paused"
    STALLED = "stalled"
    KILLED = "killed"
    CRASHED = "crashed"
    CANCELLED = "cancelled"
    ENDED = "ended"
    UNKNOWN = "unknown"


MEANINGS = {
    JobState.STARTING: "Some ranks have not yet come out of `init_process_group`.",
    JobState.RUNNING: "The job makes progress.",
    JobState.SLOW: "The log has named a straggler.",
    JobState.OUT_OF_STEP: "The job runs on, and the log has said DESYNC.",
    JobState.PAUSED: "Ranks wait for one that is working, or the wait was declared.",
    JobState.STALLED: "The log has a STALL that has not cleared.",
    JobState.KILLED: "The job was ended during a stall, by a person, a scheduler, fr-otel or its timeout.",
    JobState.CRASHED: "Ranks died before any STALL, of an exception, a signal or a mismatch.",
    JobState.CANCELLED: "The node's ranks were stopped while nothing was wrong.",
    JobState.ENDED: "The node's ranks ended well.",
    JobState.UNKNOWN: "The agent cannot tell.",
}
# The values of `role` that are fields of a Verdict.
ROLES = ("culprits", "awaited", "waiting", "suspects")
# `peer` of a send or recv whose other end is not known.
ANY_PEER = "any"
# `kind` of the excuse of a rank that is connecting to its peers within the start-up limit.
CONNECTING = "connecting"

_AGENT = ("agent",)
_RANK = ("rank",)
_OP = ("rank", "group", "op", "peer", "route")

WORLD_SIZE = Metric("fr_world_size", "gauge", _AGENT, "How many ranks the job has on all nodes.")
STALL_THRESHOLD = Metric(
    "fr_stall_threshold_seconds", "gauge", _AGENT, "`FR_OTEL_STALL_SECONDS`, which the alerts follow."
)
INIT_THRESHOLD = Metric(
    "fr_init_threshold_seconds",
    "gauge",
    _AGENT,
    "`FR_OTEL_INIT_SECONDS`, the threshold while ranks have yet to start.",
)
START_TIME = Metric(
    "fr_attempt_start_time_seconds", "gauge", _AGENT, "When the attempt began, by the node's clock."
)
HEARTBEAT = Metric(
    "fr_agent_heartbeat_time_seconds",
    "gauge",
    _AGENT,
    "When the agent made these samples, by the node's clock. It stands still once the agent is gone.",
)
ATTEMPT_END = Metric(
    "fr_attempt_end_time_seconds",
    "gauge",
    _AGENT,
    "When the first of the node's ranks ended, by the node's clock. Absent until then.",
)
JOB_STATE = Metric(
    "fr_job_state",
    "gauge",
    (
        *("agent", "state", "severity", "verdict", "cause", "domain", "advice", "step", "waiting"),
        *("trace_id", "rank", "host", "pod_name", "place"),
    ),
    "Since when the job has been in its state, by the node's clock; and 0 for "
    "the states of the 10 minutes before. severity is the alert that a wait deserves, and waiting the "
    "number of ranks that wait. There is a series for each of the first 4 culprits.",
)
JOB_RANKS = Metric(
    "fr_job_ranks",
    "gauge",
    ("agent", "role", "ranks"),
    "How many ranks have a role in that state: culprits, awaited, waiting, suspects or out_of_step. "
    "ranks is as in `0-7` or `0-4088:8` (every 8th), and is cut after 1,000 characters.",
)
AWAITED = Metric(
    "fr_rank_awaited_info",
    "gauge",
    ("rank", "host", "place"),
    "1 for each of the first 4 ranks that the job waits for. place is its innermost line of your code.",
)
VERDICT = Metric(
    "fr_verdict",
    "gauge",
    ("agent", "verdict", "confidence", "proof", "activity"),
    "1 for the verdict on the whole job; or on the agent's own node, if it cannot reach the others.",
)
CULPRIT = Metric(
    "fr_verdict_culprit",
    "gauge",
    ("agent", "rank", "verdict", "confidence"),
    "1 for each rank that this verdict names, up to 64.",
)
CAUSE = Metric(
    "fr_verdict_cause",
    "gauge",
    ("agent", "verdict", "cause", "domain", "advice"),
    "1 for an incident that the job's log has been told of, until it clears. advice is a fixed sentence "
    "for the cause, with no text of the job's.",
)
CULPRIT_INFO = Metric(
    "fr_verdict_culprit_info",
    "gauge",
    ("agent", "rank", "host", "pod_name", "place"),
    "1 for each of that incident's first 4 culprits. place is its innermost line of your code, if known.",
)
WHOLE_JOB = Metric(
    "fr_verdict_whole_job",
    "gauge",
    _AGENT,
    "1 if the agent's verdict covers the whole job, and 0 if it cannot reach the other nodes.",
)

STATE = Metric(
    "fr_rank_state",
    "gauge",
    ("rank", "agent", "host", "state"),
    "1 for the rank's state: not_started, initializing, running, silent (it holds the GIL), stopped, "
    "ended, cancelled or crashed.",
)
PID = Metric("fr_rank_pid", "gauge", _RANK, "The rank's process id. Absent until it has a process.")
GPU = Metric(
    "fr_rank_gpu_info", "gauge", ("rank", "uuid"), "1, with the rank's GPU as dcgm-exporter's `UUID` has it."
)
QUIET = Metric(
    "fr_rank_quiet_seconds",
    "gauge",
    _RANK,
    "Time since the rank's last progress: an op issued or finished. 0 once it has ended.",
)
DATA_AGE = Metric(
    "fr_rank_data_age_seconds",
    "gauge",
    _RANK,
    "Time since the agent last heard from the rank. 0 once it has ended.",
)
BLIND = Metric(
    "fr_rank_blind_spot",
    "gauge",
    ("rank", "kind"),
    "1 for what cannot be seen of a rank: records (it may have moved on since they were read), "
    "recorder (it is off) or p2p (sends and recvs leave no record).",
)
EXCUSE = Metric(
    "fr_rank_excuse_remaining_seconds",
    "gauge",
    ("rank", "agent", "kind", "reason"),
    "For how much longer a declared wait lets the rank keep others waiting. "
    "kind is expected_wait, function, compiling or connecting.",
)
END_TIME = Metric(
    "fr_rank_end_time_seconds",
    "gauge",
    ("rank", "exit_code", "signal", "exception", "from_op", "state_before"),
    "When and how the rank ended, by the node's clock. exception is the type, without its message; "
    "from_op is true if an op raised it.",
)
COUNTER_AGE = Metric(
    "fr_wait_counter_active_seconds",
    "gauge",
    ("rank", "counter"),
    "For how long a wait counter has been active without a wait ending. Absent below a second.",
)

GROUP = Metric(
    "fr_group_info",
    "gauge",
    ("rank", "group", "description", "backend", "members", "idle"),
    "1 for each of the rank's groups, up to 32: those with unfinished ops, then the last used. "
    "members is as in `0-7` or `0-4088:8` (every 8th); idle is true or false.",
)
SEQUENCE = Metric(
    "fr_group_sequence",
    "gauge",
    ("rank", "group"),
    "The number of the last collective that the rank entered in the group.",
)
PENDING = Metric(
    "fr_collective_pending_seconds",
    "gauge",
    ("rank", "group"),
    "Age of the rank's oldest unfinished op in the group, idle groups included. On a GPU it counts from "
    "when the last earlier op finished. 0 with none, while NCCL connects within its limit, and for a rank "
    "that has ended or may have moved on.",
)

OP_AGE = Metric(
    "fr_pending_op_seconds",
    "gauge",
    (*_OP, "idle"),
    "Age of the first op in each group and route that a live rank has waited in for a second or more. "
    "route is `sender>receiver`. "
    "peer and route are empty for a collective; group is empty for init_process_group and for a call "
    "seen only in the stack. A wait with idle true is no stall.",
)
OP_SEQUENCE = Metric("fr_pending_op_sequence", "gauge", _OP, "A pending op's number, where known.")
OP_TIMEOUT = Metric(
    "fr_pending_op_timeout_seconds",
    "gauge",
    _OP,
    "The age at which torch gives a pending op up, where known.",
)
OP_STAGE = Metric(
    "fr_pending_op_stage",
    "gauge",
    (*_OP, "stage"),
    "1 for how far the first pending op has come, if known: connecting, queued (its GPU is still in "
    "an earlier kernel) or started.",
)
OP_TRACE = Metric(
    "fr_pending_op_trace_info",
    "gauge",
    (*_OP, "trace_id"),
    "1, with a pending op's trace, once it has passed the stall threshold.",
)
FINAL_AGE = Metric(
    "fr_final_op_seconds",
    "gauge",
    (*_OP, "outcome", "trace_id"),
    "How long a rank that crashed or was cancelled had waited in the ops that it left unfinished. "
    "outcome is timed_out, failed or abandoned.",
)
FINAL_SEQUENCE = Metric(
    "fr_final_op_sequence", "gauge", _OP, "The number of an op left unfinished, if known."
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
