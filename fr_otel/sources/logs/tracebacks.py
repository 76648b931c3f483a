"""Python's tracebacks, which several processes may be writing at once."""

import re
from collections import deque
from dataclasses import dataclass, field

from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.recorder.context import frames
from fr_otel.sources.logs.events import Raised, place, quoted
from fr_otel.sources.logs.lines import Line
from fr_otel.text import printable

_MOST_FRAMES, _MOST_WRITERS = 100, 20_000
_BEGIN = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,500})", ?line ?(\d{1,9}), ?in ?(\S{1,200})')
# As the rich library draws it.
_BOXED_FRAME = re.compile(r"│ (\S{1,500}\.py):(\d{1,9}) in (\S{1,200})")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap", "wrapper")
# A traceback's next line comes within this many lines of other processes.
_NEAR = 30
_NAME = r"(?:[A-Za-z_]\w{0,60}\.){0,10}"
_EXCEPTION = re.compile(
    rf"\s*{_NAME}(?:[A-Z]\w{{0,60}})?(?:Error|Exception|Interrupt)(?:\([\w.]{{1,80}}\))?(?::|\s*$)"
)
# Straight after a frame, these are no words of a logger's either.
_CLASS_LIKE = re.compile(
    r"(?:(?:[a-z_]\w{1,60}\.){1,10}[A-Za-z]\w{3,60}|(?:[A-Z][a-z]{1,20}){2,6})(?:: |\s*$)"
)
# Where only the traceback has this prefix, any class can be recognised.
_ANY_EXCEPTION = re.compile(rf"{_NAME}[A-Za-z_]\w{{0,60}}(?::|\s*$)")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct|Original Traceback")
_NOT_THE_MAIN_THREAD = re.compile(r"Exception (in thread|ignored)|--- Logging error")
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
# NCCL gives the cause of its error in the lines that follow.
_DETAIL = re.compile(r"\s*(nccl[A-Z]\w+:|Last error|Cuda failure|socket[A-Z]|NET/|Duplicate GPU)")
_CHILD = re.compile(r"Process \w*Process-\d")
# Ray's driver gives a task's traceback after its own.
_OF_A_TASK = re.compile(
    r"RayTaskError\S{0,100} .{0,20}?ray::([\w.]{1,100})\(\) ?\((pid=\d{1,9}(?:, ip=[\d.]{7,15})?)"
)
_REPEATED = re.compile(r"\[repeated \d+x across cluster\]")
# An exception that nothing in C++ has caught. The watchdog's own are read with its other lines.
_NATIVE = re.compile(r"\s*what\(\): +(?!\[(?:Rank|PG)|CUDA error|HIP error|NCCL)(\S.{11,})")
# These only report the failure of another process.
OF_A_PYTHON_CHILD = (
    r"CalledProcessError: Command \W{1,4}[^\s',]{0,300}(?:python|torchrun|deepspeed|accelerate)[\d.]*[' ]"
)
_REPORTS = re.compile(
    rf"ChildFailedError|Process(Exited|Raised)Exception|CheckpointException|{OF_A_PYTHON_CHILD}"
)
# Every rank prints the traceback of the rank whose part of a checkpoint has failed.
_OF_RANK = re.compile(r"call last\): \(RANK (\d{1,7})\)")


@dataclass(slots=True)
class _Writer:
    """Where one process is in its traceback."""

    rows: deque[tuple[str, str, str]] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    # How many have begun and not ended. Processes with no prefix share one writer.
    open: int = 0
    # The last line that was part of one, and the width of a prefix that is not recognised.
    line: int = 0
    column: int = 0
    # A child of multiprocessing has said that it ends with this one.
    at_top: bool = False
    chained: bool = False
    ignored: bool = False
    last: Raised | None = None
    # The rank or local rank that a launcher has just named, whose traceback it now prints.
    named: tuple[int | None, int | None] | None = None


class Tracebacks:
    """Holds each process's unfinished traceback. `read` is given every line of a log in turn."""

    def __init__(self) -> None:
        self._writers: dict[tuple[str, int | None], _Writer] = {}

    def _writer(self, line: Line) -> _Writer:
        if len(self._writers) > _MOST_WRITERS:
            del self._writers[next(iter(self._writers))]
        return self._writers.setdefault((line.writer, line.rank), _Writer())

    def expect(self, line: Line, rank: int | None, local_rank: int | None) -> None:
        """A launcher is about to print this rank's traceback."""
        self._writer(line).named = rank, local_rank

    def read(self, line: Line) -> Raised | None:
        text = line.text
        writer = self._writers.get((line.writer, line.rank))
        if _BEGIN in text:
            self._begin(self._writer(line), line)
        elif frame := ('File "' in text and _FRAME.search(text)) or (
            "│" in text and _BOXED_FRAME.match(text)
        ):
            writer = self._writer(line)
            writer.open, writer.line = writer.open or 1, line.number
            writer.column = max(0, frame.start() - 2) if text[: frame.start()].strip() else 0
            writer.rows.append((frame[3], frame[1], frame[2]))
        elif exception := _exception_in(line, writer):
            return self._end(self._writer(line), line, exception)
        elif writer and _CHAINED.match(text[writer.column :].lstrip()):
            writer.chained = True
        elif writer and (last := writer.last) and 0 < line.number - last.line < 20 and _is_detail(last, text):
            last.exception = printable(f"{last.exception} {text.strip()}", 1000)
        elif _NOT_THE_MAIN_THREAD.match(text):
            self._writer(line).ignored = True
        elif _CHILD.match(text):
            self._writer(line).at_top = True
        elif spawned := _SPAWNED.match(text):
            self.expect(line, None, int(spawned[1]))
        elif native := _NATIVE.match(text):
            raised = Raised(
                line=line.number, text=quoted(line.whole), rank=line.rank, exception=quoted(native[1])
            )
            raised.fatal = True
            place(raised, line)
            return raised
        return None

    @staticmethod
    def _begin(writer: _Writer, line: Line) -> None:
        overlaps = line.rank is None and line.number - writer.line <= _NEAR
        writer.open = line.text.count(_BEGIN) + (writer.open if overlaps else 0)
        writer.line, writer.chained = line.number, writer.chained or "Original Traceback" in line.text
        writer.rows.clear()
        if of_rank := _OF_RANK.search(line.text):
            writer.named, writer.chained = (int(of_rank[1]), None), False

    @staticmethod
    def _end(writer: _Writer, line: Line, text: str) -> Raised | None:
        rank, local_rank = writer.named or (line.rank, None)
        stack = frames(reversed(writer.rows))
        task = _OF_A_TASK.search(text)
        raised = Raised(
            line=line.number,
            text=quoted(line.whole),
            rank=rank,
            local_rank=local_rank,
            exception=printable(text.strip(), 1000),
            stack=stack,
            fatal=line.uncaught or writer.named is not None,
            uncaught=line.uncaught and writer.named is None,
            at_top=writer.at_top
            or bool(task)
            or not stack
            or any(f.function in _ENTRY_POINTS for f in stack[-1:]),
            relayed=line.rank not in (None, rank),
            who=task and f"Ray's task {task[1]} ({task[2]})",
        )
        place(raised, line)
        earlier = writer.last if writer.chained else None
        whole, ignored = writer.open, writer.ignored
        writer.rows.clear()
        writer.open, writer.chained, writer.named = max(0, writer.open - 1), bool(task), None
        writer.ignored = writer.at_top = False
        if ignored or _REPORTS.search(raised.exception[:400]):
            writer.last = None
            return None
        if earlier:
            _chain(earlier, raised)
            return None
        if not (whole or line.uncaught or raised.from_op):
            return None
        if repeated := _REPEATED.search(text):
            # Ray shows one of several processes that wrote the same.
            raised.rank, raised.who = None, "several of Ray's processes"
            raised.exception = printable(text[: repeated.start()].strip(), 1000)
        writer.last = raised
        return raised


def _exception_in(line: Line, writer: _Writer | None) -> str | None:
    if _EXCEPTION.match(line.text):
        return line.text
    if not (writer and writer.open and writer.rows):
        return None
    text = line.text[writer.column :]
    near = line.number - writer.line <= 3
    fits = _EXCEPTION.match(text) or (_ANY_EXCEPTION if line.uncaught else _CLASS_LIKE).match(text)
    return text if fits and (line.uncaught or near or writer.column) else None


def _is_detail(raised: Raised, text: str) -> bool:
    return bool(_DETAIL.match(text)) or raised.exception.endswith("Last error:")


def _chain(earlier: Raised, later: Raised) -> None:
    """An op's error explains whatever follows it, and an op that fails in a clean-up explains nothing."""
    relays = "RayTaskError" in earlier.exception[:100]
    if not relays and (earlier.from_op or later.from_op):
        return
    exception = later.exception
    if not relays and cause_in(earlier.exception) and not cause_in(exception):
        exception = printable(f"{exception[:500]}\n{earlier.exception}", 1000)
    in_worker = "in DataLoader worker" in earlier.exception
    earlier.stack = (*later.stack, *earlier.stack)[:_MOST_FRAMES] if in_worker else later.stack
    earlier.exception, earlier.line, earlier.text = exception, later.line, later.text
    earlier.at_top, earlier.who = earlier.at_top or later.at_top, later.who or earlier.who
