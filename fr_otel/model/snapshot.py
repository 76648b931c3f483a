"""What is known of a job at one moment: the input of the diagnosis.

Times are ages, not instants, so nothing here depends on two nodes' clocks agreeing.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from fr_otel.model.goodput import Account
from fr_otel.model.health import HealthSignal
from fr_otel.model.history import Branch, CallHistory, LineSamples, Splits
from fr_otel.model.log import Failure, Quote, Told
from fr_otel.model.network import LoggedHost, Network
from fr_otel.model.pace import Pace
from fr_otel.model.record import Frame, Record, Status, Totals
from fr_otel.model.recurrence import Outcome
from fr_otel.model.verdict import Excuse, Verdict


class RankState(str, Enum):
    NOT_STARTED = "not_started"  # it has yet to reach init_process_group
    INITIALIZING = "initializing"  # inside init_process_group
    RUNNING = "running"  # its hook answers
    SILENT = "silent"  # the process lives and its hook does not answer: the GIL is held
    STOPPED = "stopped"  # by SIGSTOP or a debugger
    ENDED = "ended"  # destroyed its process group, or left with status 0
    CANCELLED = "cancelled"  # SIGTERM, SIGINT or SIGHUP: a user, a scheduler, or a launcher clearing up
    CRASHED = "crashed"  # raised, left with another status, or was killed
    LOST = "lost"  # its node stopped reporting; the rest of the snapshot is from before that
    DUMPED = "dumped"  # known only from a dump file or a log


class ThreadState(str, Enum):
    """What a rank's training thread did between its last two samples."""

    WORKING = "working"
    POLLING = "polling"  # it wakes, but nothing comes of that
    SLEEPING = "sleeping"
    BLOCKED = "blocked"  # in an op, a lock or any other call
    WAITS_FOR_GPU = "waits_for_gpu"


class Listening(str, Enum):
    """Which of a rank's Python threads waits for a connection on a port of its own."""

    TRAINING_THREAD = "training_thread"
    ANOTHER_THREAD = "another_thread"


BLOCKED = (ThreadState.BLOCKED, ThreadState.WAITS_FOR_GPU)


@dataclass(frozen=True, slots=True)
class Ending:
    # The wall clock of the rank's host at the first sign of the end. Exact order holds within a host only.
    at_ns: int
    exit_code: int | None = None
    signal: str | None = None  # "SIGKILL"
    exception: str | None = None  # "ValueError: bad batch"
    traceback: tuple[Frame, ...] = ()  # innermost first
    # What the rank was just before: a launcher also ends ranks that were stopped or silent.
    state_before: RankState = RankState.RUNNING
    # The exception came from an op, says a source that carries only its type.
    from_op: bool = False
    # For SIGKILL: whether its cgroup counted a kill for lack of memory. None where that cannot be read.
    out_of_memory: bool | None = None
    # Only its exit status is known. It may have raised anything, an op's error too.
    text_missing: bool = False


@dataclass(frozen=True, slots=True)
class WaitCounter:
    name: str
    active: int
    calls: int
    total_s: float
    max_s: float
    # For how long it has been active without a call ending; 0 when it is not active.
    active_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Sharing:
    """A process's part in a group with its own numbering, whose members may belong to other worlds."""

    # The same on all members, in every world.
    id: str
    member: int
    size: int
    # The group's TCPStore. The port is 0 for another kind of store.
    host: str = ""
    port: int = 0
    destroyed: bool = False


@dataclass(frozen=True, slots=True)
class GroupView:
    """A process group as one member sees it."""

    # The same on all members and on no other group of the attempt: torch's name, with `@<lowest rank>`
    # where siblings share that name and `#2` where it was used again.
    key: str
    desc: str = ""
    backend: str = ""
    # Global ranks, in the order of their rank in the group. None where the data does not say.
    ranks: tuple[int, ...] | None = None
    # The last collective that this rank issued; 0 before the first, None where the data does not say.
    entered: int | None = None
    # The user said that it idles by design: its open ops are no stall.
    idle: bool = False
    # `entered` is not on record, but follows from where the other members are.
    inferred: bool = False
    # Only `entered` is known, and not whether that collective has ended.
    counted: bool = False
    # Such a group has no `ranks`.
    shared: Sharing | None = None


class BlockKind(str, Enum):
    LOCK = "lock"  # the line takes a lock
    SUBGROUP = "subgroup"  # the line passes a process group to a call
    # These are only in the folders of release 0.1.
    LOOP = "loop"
    RANK_TEST = "rank_test"
    SPIN = "spin"


@dataclass(frozen=True, slots=True)
class Block:
    """Lines of the user's source around one frame of a stack."""

    kind: BlockKind
    frame: Frame
    first_line: int
    last_line: int


@dataclass(frozen=True, slots=True)
class KernelView:
    """What Linux says of a thread."""

    # As `ps` shows it: D is a wait that no signal ends, most often for storage; t is a debugger's stop.
    state: str = ""
    # The system call, or else the kernel's function, and the file that it is about.
    waits_in: str = ""
    file: str = ""
    # The process that holds the lock on that file.
    holder: int | None = None


@dataclass(frozen=True, slots=True)
class Child:
    """A process that a rank has started, such as a DataLoader worker."""

    pid: int
    name: str = ""
    # Innermost first.
    stack: tuple[Frame, ...] = ()
    stack_unchanged_s: float | None = None
    kernel: KernelView | None = None


@dataclass(frozen=True, slots=True)
class RankSnapshot:
    rank: int
    state: RankState
    host: str | None = None
    pid: int | None = None
    # Which agent watches it. Ranks of one node share a launcher and a clock.
    node: str | None = None
    groups: tuple[GroupView, ...] = ()
    # Every open op and the latest finished ones (at least 8 of each group in use), in the order issued.
    records: tuple[Record, ...] = ()
    # False when the rank may have moved on since its records were read: it was stopped or killed, or is
    # silent and cannot be read. It may then have entered, or finished, more than the records show.
    records_current: bool = True
    # False where sends and recvs leave no record: gloo before torch 2.16 without the probe.
    sees_p2p: bool = True
    # Since it last issued or finished an op, or entered or left init_process_group. None in dump files.
    quiet_s: float | None = None
    # Since its hook was last heard.
    data_age_s: float | None = None
    # The training thread, innermost first. Taken once a rank is quiet, and kept when it ends.
    stack: tuple[Frame, ...] = ()
    stack_source: str | None = None  # "hook" or "py-spy"
    stack_unchanged_s: float | None = None
    excuse: Excuse | None = None
    ending: Ending | None = None
    counters: tuple[WaitCounter, ...] = ()
    step: int | None = None
    pace: Pace | None = None
    # Limits of this rank's data, in words for the user: "the recorder is off; set TORCH_FR_BUFFER_SIZE".
    notes: tuple[str, ...] = ()
    # Its counters or its groups suggest that it does use the sends and recvs that it cannot record.
    hides_p2p: bool = False
    # Whether the training thread is inside torch.distributed, from a source that carries no stack.
    in_distributed: bool | None = None
    pod: str | None = None
    # Its GPU's UUID.
    gpu: str | None = None
    # `step` counts from the start of this process, since the job's own number is not known.
    step_is_counted: bool = False
    # It has left the process group, or its script has ended, and its process lives on.
    exiting: bool = False
    # Only in the folders of release 0.1: the first lines from which it had issued ops.
    sites: tuple[Frame, ...] | None = None
    # For how long nothing has moved in it: neither its training thread, nor what that may be waiting for.
    idle_s: float | None = None
    # It moves now, or has lately.
    working: bool = False
    # In words: what moves, or else what the training thread is seen to do.
    work: str = ""
    # The rest is read once it has stood still for a while.
    thread_state: ThreadState | None = None
    # The other end of the socket that its training thread waits on.
    peer: str = ""
    # Whether that is the job's store, where it waits for whichever rank sets a key.
    waits_in_store: bool = False
    blocks: tuple[Block, ...] = ()
    kernel: KernelView | None = None
    children: tuple[Child, ...] = ()
    # Its main thread if another trains, and any other that is inside an op: each name and stack.
    threads: tuple[tuple[str, tuple[Frame, ...]], ...] = ()
    # An exception that it has yet to finish with, as when a `finally` block waits. Or, with `signal`, a
    # signal whose handler it is in, or whose handler has raised that exception.
    handling: Ending | None = None
    health: tuple[HealthSignal, ...] = ()
    # Its recent ops with their call paths, and the branches of the source around those and its stack.
    calls: CallHistory | None = None
    branches: tuple[Branch, ...] = ()
    # The name of another thread that has lately died of an exception, and that exception.
    dead_thread: tuple[str, Ending] | None = None
    # Its handler of SIGTERM, where the exception in hand asks it to exit.
    exit_handler: Frame | None = None
    # Of the all_to_all that it died in.
    splits: Splits | None = None
    # Unlike the above, these are also there while it runs.
    samples: tuple[LineSamples, ...] = ()
    # Only on the first rank of each node, in a job of several hosts.
    network: Network | None = None
    # How often it has entered init_process_group in this attempt, and the timeout of the last such call.
    inits: int = 1
    init_timeout_s: float | None = None
    # Read once it has stood still for a while.
    listening: Listening | None = None
    # It has been seen to wait for requests, now or earlier.
    has_served: bool = False
    # Its training thread is in one long sleep, and so does not poll for anything.
    sleeps_on: bool = False
    # While it is in no op: the stacks of its newest other threads that are in the user's code.
    helpers: tuple[tuple[Frame, ...], ...] = ()

    @property
    def longest_wait_s(self) -> float:
        """The age of its oldest open op, outside the groups that idle by design."""
        idle = {view.key for view in self.groups if view.idle}
        ages = (r.age_s or 0.0 for r in self.records if r.status is Status.OPEN and r.group not in idle)
        return max(ages, default=0.0)


def sharing_calls(ranks: Iterable[RankSnapshot]) -> tuple[RankSnapshot, ...]:
    """The same ranks, of which only the first with each history of calls carries it."""
    firsts: dict[object, int] = {}

    def shared(rank: RankSnapshot) -> RankSnapshot:
        if rank.calls is None or rank.calls.same_as is not None:
            return rank
        first = firsts.setdefault((replace(rank.calls, channels=()), rank.branches), rank.rank)
        own = CallHistory(channels=rank.calls.channels, same_as=first)
        return rank if first == rank.rank else replace(rank, calls=own, branches=())

    return tuple(map(shared, ranks))


@dataclass(frozen=True, slots=True)
class World:
    """Another world of the same run, as its agent has last told. Its ranks are numbered in its own way."""

    run: str
    attempt: str
    # Its script or module.
    program: str = ""
    ranks: tuple[RankSnapshot, ...] = ()
    # The TCP ports on which it listens, where it has been asked.
    ports: tuple[int, ...] = ()
    # Its agent ends it when it hangs.
    aborts: bool = False
    # A third world that it knows of moves.
    sees_movement: bool = False
    # Its agent has stopped telling, so nothing is known of it but its processes' names.
    unheard: bool = False


class Source(str, Enum):
    RECORDS = "records"  # the Flight Recorder's, by any route
    LOG = "log"  # any line may be missing
    STACKS = "stacks"  # `fr-otel attach`


@dataclass(frozen=True, slots=True)
class Limits:
    stall_s: float = 30.0
    init_s: float = 120.0
    pause_s: float = 300.0
    # When fr-otel ends a job that makes no progress.
    abort_s: float | None = None
    # The longest still wait of this run that has cleared.
    longest_still_s: float = 0.0
    # The step and place at which the last attempt was ended without proof.
    ended_before: str = ""

    @property
    def still_limit_s(self) -> float:
        """How long a wait must have been still to be a stall, or to be ended."""
        return max(self.stall_s, 5 * self.longest_still_s)


@dataclass(frozen=True, slots=True)
class Job:
    ranks: tuple[RankSnapshot, ...]
    world_size: int | None = None
    run: str | None = None
    # Unique to one attempt of one launch: the attempt's number, a dash and a random part.
    attempt: str | None = None
    limits: Limits = Limits()
    # True where ranks without a snapshot are only out of sight (nodes that cannot be reached), so that
    # their absence says nothing about them. False where every rank should have left data.
    partial: bool = False
    # Where the data is kept, and what was wrong with it, in words for the user.
    location: str | None = None
    notes: tuple[str, ...] = ()
    # Sequence numbers were estimated, because the dumps do not count each group's collectives.
    estimated: bool = False
    # The ops before the ranks' records, where a reader was told to hold no more than some number of those.
    earlier: tuple[Totals, ...] = ()
    source: Source = Source.RECORDS
    # The lines of a log that the ranks' data comes from, and the verdict of ours that stands in that log.
    quotes: tuple[Quote, ...] = ()
    told: Told | None = None
    failure: Failure | None = None
    logged_hosts: tuple[LoggedHost, ...] = ()
    # This is the job as it hung, and says what came of that, such as `killed`.
    aftermath: str | None = None
    # The verdict of the job's agents, for a reader that sees less than they do.
    reported: Verdict | None = None
    owner: str | None = None
    # Where the attempt's time went. Only a run's folder has it.
    account: Account | None = None
    # How it has failed, and what its agents made of the earlier failures. Only a run's folder has it.
    outcome: Outcome | None = None
    # The other worlds of the run. Only the node that diagnoses the whole job has them.
    others: tuple[World, ...] = ()
