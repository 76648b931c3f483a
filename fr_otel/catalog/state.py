"""Gauges that say how a job stands now: what the alert rules and `diagnose --prometheus` read.

A pushed series that vanishes is sent as 0 for a while, so for every gauge that comes and goes, 0 means
the same as absent: select it with `> 0`. Ages are measured on the rank's own host, so nothing here
depends on two nodes' clocks agreeing.
"""

from fr_otel.catalog.metric import Metric

# `op` of a rank that waits for the others to start, and of one that waits for them to make a group.
INIT_OP = "init_process_group"
NEW_GROUP_OP = "new_group"
# `peer` of a send or recv whose other end is not known.
ANY_PEER = "any"

_AGENT = ("agent",)
_RANK = ("rank",)
_OP = ("rank", "group", "op", "peer")

WORLD_SIZE = Metric("fr_world_size", "gauge", _AGENT, "How many ranks the job has on all nodes.")
STALL_THRESHOLD = Metric(
    "fr_stall_threshold_seconds", "gauge", _AGENT, "`FR_OTEL_STALL_SECONDS`, which the alert rules follow."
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
VERDICT = Metric(
    "fr_verdict",
    "gauge",
    ("agent", "verdict", "confidence"),
    "1 for the agent's verdict, which covers other nodes only if they share the evidence folder.",
)
CULPRIT = Metric(
    "fr_verdict_culprit", "gauge", ("agent", "rank", "verdict"), "1 for each rank that this verdict names."
)

STATE = Metric(
    "fr_rank_state",
    "gauge",
    ("rank", "agent", "host", "state"),
    "1 for the rank's state: not_started, initializing, running, silent (it holds the GIL), stopped, "
    "ended, cancelled or crashed.",
)
PID = Metric("fr_rank_pid", "gauge", _RANK, "The rank's process id. Absent until it has a process.")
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
    "For how much longer the rank may keep others waiting. kind is expected_wait, function or compiling. "
    "Agents on other nodes repeat an expected wait.",
)
END_TIME = Metric(
    "fr_rank_end_time_seconds",
    "gauge",
    ("rank", "exit_code", "signal", "exception", "state_before"),
    "When and how the rank ended, by the node's clock. exception is the type, without its message.",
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
    "Age of the rank's oldest unfinished op in the group, idle groups included. "
    "0 with none, and for a rank that has ended or may have moved on.",
)

OP_AGE = Metric(
    "fr_pending_op_seconds",
    "gauge",
    _OP,
    "Age of the oldest op that a rank has waited in for a second or more, for each group that is not idle "
    "and each peer. peer is empty for a collective. init_process_group counts as an op with no group.",
)
OP_SEQUENCE = Metric("fr_pending_op_sequence", "gauge", _OP, "That op's number in its group.")
OP_TIMEOUT = Metric(
    "fr_pending_op_timeout_seconds", "gauge", _OP, "The age at which torch gives that op up, where known."
)
OP_TRACE = Metric(
    "fr_pending_op_trace_info",
    "gauge",
    (*_OP, "trace_id"),
    "1, with that op's trace, once it has passed the stall threshold.",
)
AWAITED = Metric(
    "fr_new_group_member",
    "gauge",
    ("agent", "group", "rank"),
    "1 for each member of a group whose `new_group` has stalled. "
    "Of more than 64 members, rank is `all` if they are the whole job; otherwise they are left out.",
)
RECENT = Metric(
    "fr_recent_op_sequence",
    "gauge",
    ("rank", "group", "back", "op", "status", "fingerprint"),
    "The numbers of a stalled or failed rank's last 4 collectives in a group; back counts from 0 for the "
    "last. fingerprint is a hash of the sizes and types that members must agree on, where there are any.",
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
