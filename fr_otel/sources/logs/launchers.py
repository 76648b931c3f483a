"""What launchers and libraries say of a job's start, its size, and the ends of its processes."""

import re
import signal
from collections import deque
from dataclasses import replace
from functools import partial

from fr_otel.sources.logs.events import (
    Closed,
    Event,
    Exited,
    Remark,
    Started,
    Stopped,
    place,
    quoted,
    stamp_in,
)
from fr_otel.sources.logs.lines import Line
from fr_otel.sources.logs.tracebacks import OF_A_PYTHON_CHILD, Tracebacks
from fr_otel.text import printable

_OURS = "fr-otel: "
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,4})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_LAUNCHER = re.compile(r"\d\d:\d\d:\d\d\.\d+ (\d{1,20}) ")
_CLOSING = re.compile(r"Sending process (\d{1,9}) closing signal SIGTERM|\] Killing subprocess (\d{1,9})")
_DEATH_SIGNAL = re.compile(
    r"(?:Received|SignalException: Process \d{1,9} got signal:) "
    r"(?:(\d\d?)|Signals\.(\w{1,10}))(?= death|\s*$)"
)
_FORCED = re.compile(r"Unable to shutdown process (\d{1,9}) via")
_FIELD = re.compile(r"(?<!\S)(host|rank|exitcode|traceback) {1,9}: (.*)")
_RANKS = re.compile(r"(\d{1,7}) \(local_rank: (\d{1,4})\)")
_CODE = re.compile(r"(-?\d{1,4}) \(pid: (\d{1,9})\)")
_SRUN = re.compile(
    r"srun: error: (\S{1,100}): task(s?) (\d{1,7})[\d,-]{0,200}: "
    r"(?:Exited with exit code (\d{1,3})|([A-Za-z ]+))"
)
_STOPPED = re.compile(
    r"\*\*\* (?:JOB|STEP) \S{1,40} ON \S{1,100} CANCELLED AT \S+(?: DUE TO ([A-Z ]{1,30}))?"
)
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S{1,100})")
_MPIRUN = re.compile(r"process rank (\d{1,7}) with PID \d+ on node (\S{1,100}) exited on signal (\d{1,2})")
_LIGHTNING = re.compile(
    r"\[rank: (\d{1,4})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,4})"
)
# The command in this line is the last that was started, and not the one that failed.
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,4})")
# What is left of torchrun's line where it was cut or reworded.
_FAILED_SOMEHOW = re.compile(r"failed \(exitcode: (-?\d{1,4})\)")
# torch.distributed.launch before torchrun, `accelerate launch`, and any other parent of a Python process.
_PARENT = re.compile(rf"{OF_A_PYTHON_CHILD}.{{0,3000}}?(?:exit status (\d{{1,3}})|died with <\S+: (\d\d?)>)")
_SHELL = re.compile(
    r"line \d{1,6}: +\d{1,9} (Killed|Segmentation fault|Bus error|Aborted) "
    r"|Fatal Python error: (Seg.{15}|Bus error)"
)
# What a process may have printed just before it failed, and the launchers' own lines that look the same.
_LAST_WORDS = re.compile(
    r"(?i)\berror\b|Error\b|\bfatal|\babort|\bassert|\bfailed|not found|No such|invalid|corrupt"
)
_NOT_LAST_WORDS = re.compile(
    r"(?i)elastic|launch\.py|srun:|slurmstepd|warn|^\s|^\[?W\d|CalledProcessError| FAILED$"
)
_LINES_BEFORE = 40
_SRUN_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Out Of Memory": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Terminated": signal.SIGTERM,
}
_SPAWN = re.compile(
    r"Exception: process (\d{1,4}) terminated with (?:signal (SIG[A-Z]{1,8})|exit code (\d{1,3}))"
)
_LAUNCH = re.compile(
    r"Setting OMP_NUM_THREADS environment|will restart worker group|Starting elastic_operator"
)
_SIZE = re.compile(
    r"(?:world_size|WORLD_SIZE|world size|global_world_sizes|nranks|nRanks)['\"]?[=: ]{1,3}\[?(\d{1,6})\b"
    r"|MEMBER: \d{1,6}/(\d{1,6})\b"
)
_PEERS = re.compile(r"Rank \d{1,7} is connected to (\d{1,6}) peer ranks")
_REMARK = re.compile(r"NCCL WARN|oom[-_]kill event|gloo::EnforceNotMet")
# Spares most lines all the patterns above.
_ANY = re.compile(
    r" : |exitcode|Unable to|srun: |terminated with|Setting OMP|restart worker|elastic_operator"
    r"|size|SIZE|n[rR]anks|peer ranks|WARN|CANCELLED|oom| signal|EnforceNotMet"
    r"|with PID|return code|Killing|MEMBER|CalledProcess|: line |Fatal Python"
)


def _end(text: str, number: int) -> Exited | Stopped | None:
    """What schedulers, and launchers other than torchrun, say in one line."""
    exited = partial(Exited, line=number, text="")
    if found := _SRUN.search(text):
        code = int(found[4]) if found[4] else -_SRUN_SIGNALS.get(found[5].strip(), signal.SIGTERM)
        return exited(code=code, host=printable(found[1]), of_task=int(found[3]), with_others=bool(found[2]))
    if (found := _SPAWN.search(text)) and (found[3] or found[2] in signal.Signals.__members__):
        return exited(code=int(found[3] or -signal.Signals[found[2]]), local_rank=int(found[1]))
    if found := _MPIRUN.search(text):
        return exited(code=-int(found[3]), rank=int(found[1]), host=printable(found[2]))
    if found := _LIGHTNING.search(text):
        return exited(code=int(found[3]), local_rank=int(found[1]), pid=int(found[2]))
    if found := _DEEPSPEED.search(text) or _FAILED_SOMEHOW.search(text):
        return exited(code=int(found[1]))
    if found := _PARENT.search(text):
        return exited(code=int(found[1] or -int(found[2])))
    if found := _SHELL.search(text):
        return exited(code=-_SRUN_SIGNALS.get(found[1] or found[2], signal.SIGSEGV))
    if found := _DEATH_SIGNAL.search(text):
        name = found[2] or next((one.name for one in signal.Signals if one == int(found[1])), "a signal")
        return Stopped(line=number, text="", signal=name, at_s=stamp_in(text[:60]))
    if found := _STOPPED.search(text):
        return Stopped(line=number, text="", why=(found[1] or "").strip(), at_s=stamp_in(found[0]))
    if found := _NODE_FAILURE.search(text):
        return Stopped(line=number, text="", why="NODE FAILURE", host=printable(found[1]))
    return None


class Launchers:
    """Holds the entry of torchrun's summary that each launcher is printing, and the latest lines."""

    def __init__(self, tracebacks: Tracebacks) -> None:
        self._tracebacks = tracebacks
        self._entries: dict[str, Exited] = {}
        self._forced: set[int] = set()
        self._latest: deque[Line] = deque(maxlen=_LINES_BEFORE)

    def read(self, line: Line) -> Event | None:
        event = self._event(line, line.text, line.number) if _ANY.search(line.text) else None
        if isinstance(event, Exited) and event.failed and event.rank is None:
            event.last_words = self._last_words()
        self._latest.append(line)
        if event is None:
            return None
        event.text = event.text or quoted(line.whole)
        return place(event, line)

    def _last_words(self) -> Event | None:
        latest, self._latest = self._latest, deque(maxlen=_LINES_BEFORE)
        for line in reversed(latest):
            if _LAST_WORDS.search(line.text) and not _NOT_LAST_WORDS.search(line.text):
                return Event(line=line.number, text=quoted(line.whole))
        return None

    def _event(self, line: Line, text: str, number: int) -> Event | None:
        if _OURS in text:
            return None
        if field := _FIELD.search(text):
            return self._summary(line, field[1], field[2])
        if found := _FAILED.search(text):
            launcher = _LAUNCHER.search(text)
            code, local_rank, pid = map(int, found.groups())
            event = Exited(line=number, text="", code=code, local_rank=local_rank, pid=pid)
            event.launcher, event.at_s = int(launcher[1]) if launcher else 0, stamp_in(text[:60])
            return event
        if found := _CLOSING.search(text):
            launcher = _LAUNCHER.search(text)
            by = None if found[2] else int(launcher[1]) if launcher else 0
            return Closed(line=number, text="", pid=int(found[1] or found[2]), launcher=by)
        if found := _FORCED.search(text):
            self._forced.add(int(found[1]))
        elif end := _end(text, number):
            return end
        elif _LAUNCH.search(text):
            return Started(line=number, text="")
        elif found := _PEERS.search(text):
            return Started(line=number, text="", ranks=int(found[1]) + 1)
        elif found := _SIZE.search(text):
            return Started(line=number, text="", ranks=int(found[1] or found[2]))
        elif _REMARK.search(text):
            return Remark(line=number, text="", rank=line.rank)
        return None

    def _summary(self, line: Line, name: str, value: str) -> Exited | None:
        if name == "host":
            self._entries = dict(list(self._entries.items())[-64:])
            self._entries[line.writer] = Exited(
                line=line.number, text="", code=0, host=printable(value.strip())
            )
            return None
        entry = self._entries.setdefault(line.writer, Exited(line=line.number, text="", code=0))
        if name == "rank" and (found := _RANKS.match(value)):
            entry.rank, entry.local_rank = int(found[1]), int(found[2])
        elif name == "exitcode" and (found := _CODE.match(value)) and entry.rank is not None:
            code, pid = int(found[1]), int(found[2])
            text = quoted(f"rank {entry.rank}: {' '.join(line.text.split())}")
            forced = pid in self._forced
            return replace(
                entry, line=line.number, text=text, code=code, pid=pid, forced=forced, in_summary=True
            )
        elif name == "traceback":
            if value.startswith("Traceback"):
                self._tracebacks.expect(line, entry.rank, entry.local_rank)
            del self._entries[line.writer]
        return None
