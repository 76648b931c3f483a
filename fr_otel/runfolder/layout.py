"""What a run's folder holds. Every later release must open it."""

from dataclasses import dataclass
from typing import NamedTuple

from fr_otel.model.goodput import Account
from fr_otel.model.record import Record
from fr_otel.model.snapshot import Job, Limits, RankState, ThreadState
from fr_otel.model.step_time import StepTime
from fr_otel.model.verdict import Excuse, Verdict

FORMAT = 1
MAKER = "fr-otel"

RUN_FILE = "run.json"
OUTCOME_FILE = "verdict.env"
ATTEMPT_PREFIX = "attempt-"
ATTEMPT_FILE = "attempt.json"
NODES = "nodes"
HISTORY = "history"
VERDICTS = "verdicts"
DUMPS = "dumps"
ERRORS = "errors"
INCIDENT_FILE = "incident.json.gz"
FAILURE_FILE = "failure.json"
SUFFIX = ".json.gz"
PEERS = "peers"
# Only agents read it, and only while the attempt runs.
BOARD = "board"

# How often a node rewrites its file, at the least.
WRITE_EVERY_S = 2.0


@dataclass(frozen=True, slots=True)
class RunHead:
    maker: str
    format: int
    run: str


@dataclass(frozen=True, slots=True)
class AttemptHead:
    attempt: str
    world_size: int
    started_ns: int


class Motion(NamedTuple):
    """The fields of a RankSnapshot that change all the time while it moves."""

    rank: int
    quiet_s: float | None = None
    idle_s: float | None = None
    working: bool = False
    work: str = ""
    thread_state: ThreadState | None = None
    excuse: Excuse | None = None


@dataclass(frozen=True, slots=True)
class Peer:
    """How another node's report stood when this node wrote its own. The report is in PEERS."""

    # Its first rank.
    node: int
    written_ns: int
    # For how long after the report the node is known to have stood still, and has since gone unheard.
    still_s: float = 0.0
    unheard_s: float = 0.0
    lost: bool = False
    # Of the ranks that have not merely stood for `still_s` since the report.
    motions: tuple[Motion, ...] = ()


@dataclass(frozen=True, slots=True)
class NodeReport:
    agent: str
    host: str
    # This node's ranks.
    job: Job
    written_ns: int
    torch: str = ""
    # The ranks met on a loopback address, so the job has no other host.
    one_host: bool = False
    # Some of the node's ranks do not report, and that is no sign of trouble: they never started fr-otel.
    incomplete: bool = False
    # All its ranks have ended; the file will not change again.
    finished: bool = False
    peers: tuple[Peer, ...] = ()
    # With those, any rank that has no report is missing, and not only out of sight.
    sees_all: bool = False
    # The last `LostTime.slowdown` that this node has known.
    slowdown: float | None = None
    # The step and place at which fr-otel has ended this attempt without proof.
    ended_at: str = ""
    # The leader's verdict on a wait or a crash, where this node does not see the other ranks itself.
    heard: Verdict | None = None
    nccl: str = ""
    # The usual step of the node's ranks, over the whole attempt.
    step_time: StepTime | None = None
    # Where the attempt's time has gone. That of rank 0's node stands for the job.
    account: Account | None = None


@dataclass(frozen=True, slots=True)
class EndingSummary:
    at_ns: int


@dataclass(frozen=True, slots=True)
class RankSummary:
    rank: int
    state: RankState
    host: str | None = None
    ending: EndingSummary | None = None
    exiting: bool = False


@dataclass(frozen=True, slots=True)
class JobSummary:
    ranks: tuple[RankSummary, ...]
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    owner: str | None = None


@dataclass(frozen=True, slots=True)
class NodeSummary:
    """The few fields of a NodeReport that a list of runs needs. A whole report can be read as one too."""

    job: JobSummary
    written_ns: int
    finished: bool = False
    slowdown: float | None = None
    ended_at: str = ""
    step_time: StepTime | None = None
    account: Account | None = None


def summary_of(report: NodeReport) -> NodeSummary:
    ranks = tuple(
        RankSummary(r.rank, r.state, r.host, EndingSummary(r.ending.at_ns) if r.ending else None, r.exiting)
        for r in report.job.ranks
    )
    return NodeSummary(
        JobSummary(ranks, report.job.limits, report.job.owner),
        report.written_ns,
        report.finished,
        report.slowdown,
        report.ended_at,
        report.step_time and StepTime(report.step_time.seconds),
        report.account,
    )


@dataclass(frozen=True, slots=True)
class RankHistory:
    rank: int
    records: tuple[Record, ...]


@dataclass(frozen=True, slots=True)
class NodeHistory:
    ranks: tuple[RankHistory, ...]


@dataclass(frozen=True, slots=True)
class SavedVerdict:
    """One message that the job's log got."""

    time_ns: int
    verdict: Verdict
    lines: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Incident:
    """The whole job when its stall was announced. The file is removed when the stall clears."""

    time_ns: int
    job: Job
    # fr-otel has ended the job for it.
    aborted: bool = False
