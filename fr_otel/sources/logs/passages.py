"""Streams a log, and keeps the passages that may be about trouble. Time is linear, and memory is bounded."""

import codecs
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

_BLOCK_BYTES = 1 << 15
MOST_KEPT_BYTES = 12 << 20
# Lines are made of this much text at a time.
_PASSAGE_BYTES = 1 << 20
# Every report of trouble has one of these within a block of it. Each costs one pass over the log.
_SIGNS = (
    b"ProcessGroupNCCL",
    b"Traceback (most recent",
    b"collective operation timeout",
    b"last completed NCCL work",
    b"Operation timed out after",
    b"gloo/transport/",
    b"monitoredBarrier",
    b"completion from peer",
    b"NCCL INFO Bootstrap",
    b"(exitcode: ",
    b"srun: error: ",
    b" CANCELLED AT ",
    b"fr-otel: ",
    b" closing signal ",
    b"exits with return code",
    b"terminate called ",
    b'): "MainThread"',
)


class Passage(NamedTuple):
    first_line: int
    text: str


@dataclass(slots=True)
class Kept:
    """The latest blocks of a log that have a sign of trouble, with their neighbours."""

    # (the block's number, the number of its first line, its bytes)
    blocks: deque[tuple[int, int, bytes]] = field(default_factory=deque)
    # The line up to which such blocks had to be dropped; 0 if none was.
    dropped_until: int = 0

    def add(self, block: tuple[int, int, bytes]) -> None:
        if self.blocks and self.blocks[-1][0] >= block[0]:
            return
        self.blocks.append(block)
        if len(self.blocks) * _BLOCK_BYTES > MOST_KEPT_BYTES:
            self.blocks.popleft()
            self.dropped_until = self.blocks[0][1]

    def passages(self) -> Iterator[Passage]:
        """Each block is given up as it is used."""
        text, first_line, last = b"", 1, -1
        while self.blocks:
            number, line, data = self.blocks.popleft()
            if number != last + 1:
                yield Passage(first_line, text.decode(errors="replace"))
                text, first_line = b"", line
            elif len(text) >= _PASSAGE_BYTES:
                cut = text.rfind(b"\n") + 1 or len(text)
                yield Passage(first_line, text[:cut].decode(errors="replace"))
                text, first_line = text[cut:], line
            text, last = text + data, number
        yield Passage(first_line, text.decode(errors="replace"))


def _read(stream: BinaryIO) -> bytes:
    """A whole block, though a pipe may give less at a time."""
    data = stream.read(_BLOCK_BYTES)
    while 0 < len(data) < _BLOCK_BYTES and (more := stream.read(_BLOCK_BYTES - len(data))):
        data += more
    return data


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    data = _read(stream)
    # PowerShell's `>` writes UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16")("replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    while data:
        yield decoder.decode(data).encode() if wide else data
        data = _read(stream)


def sift(stream: BinaryIO) -> Kept:
    """The first and the last block are always kept: they say how the job began and how it ended."""
    kept = Kept()
    before = (-1, 1, b"")
    line, follows = 1, True
    for number, data in enumerate(_blocks(stream)):
        block = (number, line, data)
        searched = before[2][-32:] + data
        found = any(sign in searched for sign in _SIGNS)
        if found and number:
            kept.add(before)
        if found or follows:
            kept.add(block)
        before, follows = block, found
        line += data.count(b"\n")
    if before[2]:
        kept.add(before)
    return kept
