"""Undoes what terminals, launchers and pasting do to lines: colours, progress bars, wrapping and prefixes."""

import contextlib
import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from fr_otel.scrub import scrub
from fr_otel.sources.logs.passages import Passage

# A longer line is cut into pieces, so that nothing that is done for each line can take long.
_LONGEST = 4000
_NARROWEST_WRAP, _WIDEST_WRAP = 60, 400
# A pasted colour code has often lost its escape character, or has a stand-in for it.
_COLOURS = re.compile(
    r"(?:\x1b|\ufffd|␛|\^\[|#033|\\(?:x1b|u001b|033))\[[0-9;?]{0,30}[A-Za-z]|\[\d[0-9;]{0,20}m(?!s)|\0+"
)
_JSON_FIELDS = ("log", "message", "msg", "textPayload", "MESSAGE")

# `name` tells one process's lines from another's. `task` and `local` may be its rank.
_PREFIX = re.compile(
    "|".join(
        (
            r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]{0,20}(?: std(?:out|err) [FP])?[ \t]",
            r"\[\d{4}-\d\d-\d\d[T ][\d.,:+Z -]{8,30}\] ?",
            r"> ?",  # a quotation in Markdown
            r" {0,6}(?P<task>\d{1,7}): ?(?!\d\d[:\]])",  # srun --label
            r"\[\d{1,9},(?P<mpi>\d{1,7})\]<std(?:out|err)>: ?",  # mpirun --tag-output
            r"\[(?!rank\d)[A-Za-z_]{1,30}(?P<local>\d{1,4})\]:",  # torchrun --tee
            r"\((?:VllmWorker rank=|Worker_TP)(?P<vllm>\d{1,4}) pid=\d{1,9}\) ?",
            r"(?:ERROR|WARNING|INFO) \d\d-\d\d \d\d:\d\d:\d\d \[?[\w.]{1,80}:\d{1,6}\] ?",  # vLLM's logger
            r"\((?P<ray>[\w.:<> -]{0,80}pid=\d{1,9}[^()]{0,80})\) ?",
            r"\[(?P<pod>pod/[^\] ]{1,300})\] ?",  # kubectl logs --prefix
            r"(?P<service>[a-z][\w.-]{0,80}) {1,30}\| ?",  # docker compose
            r"(?P<host>[a-z\d][\w.-]{0,60}\d): ",  # pdsh, as DeepSpeed uses it
        )
    )
)
_TEE = re.compile(r"\[default(\d{1,4})\]:")
# Some terminals show a `[` too many.
_RANK = re.compile(r"\[rank(\d{1,7})\[?\]:( ?)")
_BEGINS_A_LINE = re.compile(
    r'.{0,100}?\[rank\d{1,7}\]|\s*(File "|Traceback|\^|frame #|#\d+ )'
    r"|.{0,100}?(fr-otel: |[EWI]\d{3,4} \d\d:)|[=*-]{8}|  \w+ *: |[\w.-]{1,100}:\d+:\d+ \["
)


_STAMP = re.compile(r"^.{0,400}?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?)", re.M)
_TRACEBACK_IN_ORDER = re.compile(r'call last\):.{0,400}\n.{0,400}File \\?"')


class Line(NamedTuple):
    # Negative in a log that has its newest line first, so that a later line always has a higher one.
    number: int
    # Without any prefix.
    text: str
    # The global rank, from torch's own prefix.
    rank: int | None = None
    # What the other prefixes say of the process that wrote it.
    writer: str = ""
    task: int | None = None
    local_rank: int | None = None
    # With torch's prefix, and whatever else was not recognised.
    whole: str = ""
    # torch puts a space after its prefix only for an exception that nothing caught.
    uncaught: bool = False


class Squeezed:
    """Lines as one text without white space, in which it does not matter where they were broken or glued."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        parts = ["".join(line.whole.split()) for line in lines]
        self.text = "".join(parts)
        self.starts = [0, *accumulate(map(len, parts))]

    def index(self, offset: int) -> int:
        return bisect_right(self.starts, offset) - 1

    def end_of_line(self, offset: int) -> int:
        return self.starts[min(self.index(offset) + 1, len(self.lines))]


def _from_json(text: str) -> str:
    """Takes a line out of Docker's JSON, or out of a log service's, which may give each field a line."""
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(text if text.startswith("{") else f"{{{text.strip().rstrip(',')}}}")
        return next((fields[name] for name in _JSON_FIELDS if isinstance(fields.get(name), str)), text)
    return text


def is_newest_first(text: str) -> bool:
    """Whether the log runs backwards, as Loki exports it.

    Two pods' logs, joined, can have falling stamps too.
    """
    stamps = _STAMP.findall(text)
    falling = len(set(stamps)) > 1 and stamps == sorted(stamps, reverse=True)
    return falling and 2 * len(stamps) > text.count("\n") and not _TRACEBACK_IN_ORDER.search(text)


def _pieces(passage: Passage, backwards: bool) -> Iterator[tuple[int, str]]:
    rows = list(enumerate(passage.text.split("\n"), passage.first_line))
    for number, raw in [(-number, raw) for number, raw in reversed(rows)] if backwards else rows:
        # Half of a watchdog's report is the frames of its C++ stack.
        if raw.startswith("frame #"):
            continue
        unpacked = _from_json(raw) if raw.lstrip().startswith(('{"', '"')) else raw
        for text in _COLOURS.sub("", unpacked).replace("\xa0", " ").splitlines():
            # A piece that begins inside a secret would not show that it is one.
            text = scrub(text) if len(text) > _LONGEST else text
            for start in range(0, len(text), _LONGEST):
                yield number, text[start : start + _LONGEST]


def _unwrapped(pieces: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Joins a line that reaches the width of the text to the next, unless that one begins as lines do."""
    width = max((len(text) for _, text in pieces), default=0)
    if not _NARROWEST_WRAP <= width <= _WIDEST_WRAP or sum(len(t) >= width - 3 for _, t in pieces) < 3:
        yield from pieces
        return
    first, joined, last = 0, "", 0
    for number, text in pieces:
        full = last + len(text.partition(" ")[0]) >= width and len(joined) < _LONGEST
        if joined and full and not _BEGINS_A_LINE.match(text) and not _PREFIX.match(text):
            joined += text if last == width or joined.endswith(" ") else f" {text}"
        else:
            if joined:
                yield first, joined
            first, joined = number, text
        last = len(text)
    yield first, joined


def _line(number: int, text: str) -> Line:
    writer, task, local_rank, start = "", None, None, 0
    for _ in range(6):
        if not (prefix := _PREFIX.match(text, start)):
            break
        start = prefix.end()
        if kind := prefix.lastgroup:
            writer += f"{prefix[kind]} "
            task = int(prefix[kind]) if kind in ("task", "mpi") else task
            local_rank = int(prefix[kind]) if kind in ("local", "vllm") else local_rank
    # A progress bar has no line end, so another rank's line can follow it.
    if local_rank is not None and (glued := list(_TEE.finditer(text, start))):
        writer = writer.replace(f"{local_rank} ", f"{glued[-1][1]} ")
        local_rank, start = int(glued[-1][1]), glued[-1].end()
    whole = scrub(text[start:])
    # The last one counts: a launcher's own `[rank0]:` is the local rank, and a progress bar has no line end.
    if ranks := list(_RANK.finditer(whole)):
        last = ranks[-1]
        if len(ranks) > 1 and ranks[-2].end() == last.start():
            local_rank = int(ranks[-2][1])
        return Line(number, whole[last.end() :], int(last[1]), writer, task, local_rank, whole, bool(last[2]))
    return Line(number, whole, None, writer, task, local_rank, whole)


def lines_of(passage: Passage, backwards: bool) -> list[Line]:
    return [_line(number, text) for number, text in _unwrapped(list(_pieces(passage, backwards)))]
