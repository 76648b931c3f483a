"""What a log's lines say, one event for each report."""

import re
import time
from dataclasses import dataclass
from functools import lru_cache
from signal import Signals

from fr_otel.diagnosis import errors
from fr_otel.model.record import Frame
from fr_otel.sources.logs.lines import Line
from fr_otel.text import printable

_LONGEST_QUOTE = 330
# A launcher's clean-up, a cancel, and the watchdog's way to end a rank that has timed out.
_NOT_ITS_OWN = (-Signals.SIGTERM, -Signals.SIGINT, -Signals.SIGHUP, -Signals.SIGABRT)
# The header of torch's C++ messages and of torchrun's, with or without its spaces.
_STAMP = re.compile(
    r"(?:[EWIF](\d{1,2}?)(\d\d) ?(\d\d):(\d\d):(\d\d)|\d{4}-(\d\d)-(\d\d)[ T]?(\d\d):(\d\d):(\d\d))"
    r"(?:[.,](\d{1,9}))?"
)
# What is left of an op's error in a log that was cut short.
_BEGINNINGS = ("RuntimeError:NCCL", "torch.distributed.Dist")
_CUT_IN_A_PATH = re.compile(r"RuntimeError:\[[^\]]*|torch\.distributed\.Dist\w*")


@dataclass(slots=True, kw_only=True)
class Event:
    line: int
    text: str
    file: str = ""
    # The global rank, where the line gives it.
    rank: int | None = None
    # See Line.
    writer: str = ""
    task: int | None = None
    local_rank: int | None = None
    at_s: float | None = None


@dataclass(slots=True, kw_only=True)
class InGroup(Event):
    # Shared by the members (torch 2.5 on), and counted by each process for itself (2.3 on).
    guid: str | None = None
    local_id: str | None = None
    desc: str = ""
    # The rank within the group.
    position: int | None = None

    @property
    def is_default(self) -> bool:
        return self.desc == "default_pg" or (self.guid or self.local_id) == "0"


@dataclass(slots=True, kw_only=True)
class Timeout(InGroup):
    # nccl2 gives neither.
    seq: int = 0
    op: str = ""
    elements: tuple[int, int] | None = None
    timeout_s: float | None = None
    ran_s: float = 0.0
    # It is the text of an exception, which repeats an earlier line.
    repeated: bool = False
    stack: tuple[Frame, ...] = ()


@dataclass(slots=True, kw_only=True)
class Progress(InGroup):
    """A group's counters: from the watchdog that found an op failed, or on the signal to dump."""

    enqueued: int
    completed: int
    started: int = -1
    failed: int | None = None
    # On the signal to dump: whether this rank gave it, and otherwise which did.
    own_signal: bool = False
    reporter: int = 0


@dataclass(slots=True, kw_only=True)
class Raised(Event):
    exception: str
    # Innermost first.
    stack: tuple[Frame, ...] = ()
    # It is known to have ended the process, and was not just logged.
    fatal: bool = False
    # The rank printed it itself, on its way out.
    uncaught: bool = False
    # Its traceback begins at the start of the process, so no function has caught it.
    at_top: bool = True
    # Nothing but other reports of trouble follows it.
    near_the_end: bool = False
    # Another rank has printed it, and failed because of it.
    relayed: bool = False
    # The process in a driver's words, such as Ray's.
    who: str | None = None

    @property
    def from_op(self) -> bool:
        text = errors.squeezed(self.exception)
        is_cut = _CUT_IN_A_PATH.fullmatch(text) or any(whole.startswith(text) for whole in _BEGINNINGS)
        return bool(is_cut) or errors.is_from_an_op(self.exception, self.stack)

    @property
    def timed_out(self) -> bool:
        return errors.says_timeout(self.exception) and self.from_op


@dataclass(slots=True, kw_only=True)
class Exited(Event):
    """A launcher's word on one process. A negative code is a signal."""

    code: int
    pid: int | None = None
    host: str | None = None
    # The pid of the torchrun that says so as it happens; None in its final summary.
    launcher: int | None = None
    in_summary: bool = False
    # The Slurm task that srun speaks of, and whether it speaks of others on that host in the same line.
    of_task: int | None = None
    with_others: bool = False
    # The launcher itself had to kill it.
    forced: bool = False
    # The last line before it that looks like an error.
    last_words: Event | None = None

    @property
    def failed(self) -> bool:
        return self.code not in (0, -Signals.SIGTERM, -Signals.SIGINT, -Signals.SIGHUP) and not self.forced

    @property
    def signal(self) -> str:
        return next((one.name for one in Signals if one == -self.code), f"signal {-self.code}")

    @property
    def killed_on_its_own(self) -> bool:
        return self.code < 0 and self.code not in _NOT_ITS_OWN and not self.forced


@dataclass(slots=True, kw_only=True)
class Closed(Event):
    """A launcher ends a process. The line gives only its pid."""

    pid: int
    # The pid of the torchrun, which ends only those that still run. None for DeepSpeed, which lists them all.
    launcher: int | None


@dataclass(slots=True, kw_only=True)
class Dumped(Event):
    """py-spy's view of a process's main thread."""

    pid: int | None
    stack: tuple[Frame, ...]


@dataclass(slots=True, kw_only=True)
class Stopped(Event):
    """The scheduler has ended the job, or something has told the launcher to."""

    # The one that the launcher got.
    signal: str | None = None
    # In its own words, such as `TIME LIMIT`; empty for a cancel.
    why: str = ""
    # The node that has failed, where that is why.
    host: str | None = None


@dataclass(slots=True, kw_only=True)
class Started(Event):
    """A launch, or a statement of how many ranks there are at least."""

    ranks: int = 0


@dataclass(slots=True, kw_only=True)
class Said(Event):
    """One line of a message of fr-otel's."""

    # See Told.
    summary: str | None = None


@dataclass(slots=True, kw_only=True)
class Remark(Event):
    """Worth quoting, but no evidence against a rank."""

    stuck_watchdog: bool = False


def place(event: Event, line: Line) -> Event:
    event.writer, event.task = line.writer, line.task
    event.local_rank = line.local_rank if event.local_rank is None else event.local_rank
    return event


def quoted(text: str) -> str:
    return printable(text.strip(), _LONGEST_QUOTE)


def stamp_in(text: str) -> float | None:
    found = _STAMP.search(text)
    if found is None:
        return None
    *parts, fraction = found.groups()
    return _seconds(tuple(int(part) for part in parts if part)) + float(f"0.{fraction or 0}")


@lru_cache(maxsize=256)
def _seconds(parts: tuple[int, ...]) -> float:
    """Returns a stamp as seconds since 1970.

    These stamps have no year and no zone, so they are taken for the latest such time here.
    """
    month, day, hour, minute, second = parts
    now = time.time()
    year = time.localtime(now).tm_year
    times = (time.mktime((year - back, month, day, hour, minute, second, 0, 0, -1)) for back in (0, 1, 2))
    return next((at for at in times if at < now + 86400), now)
