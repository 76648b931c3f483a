"""Where the numbers stand in the bytes of a pickled entry, so that others like it need no search."""

import pickle
import re
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fr_otel.recorder.entries import timings

# After `record_id`, with which an entry begins.
KEYS = (
    "collective_seq_id p2p_seq_id op_id time_created_ns duration_ms "
    "time_discovered_started_ns time_discovered_completed_ns"
).split()

_INTEGER = rb"(J....|\x8a\x08........|K.|M..)"
_INSTANT = rb"(?:N|%b)" % _INTEGER
FIRST_NUMBER = re.compile(_INTEGER, re.S)
# By the length of a number with its opcode.
_CODES = {2: "B", 3: "H", 5: "i", 10: "q", 9: "8s"}
_FLOAT = struct.Struct(">d").unpack

Spans = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    # All but the numbers' values. Two entries for which this is equal differ in nothing else.
    rest: Callable[[bytes], object]
    # As the first fields of an Entry.
    numbers: Callable[[bytes], tuple[Any, ...]]


_UNKNOWN = Layout(bytes, lambda _: ())


def reference(data: bytes, key: str) -> bytes:
    """Returns the bytes by which the dump refers to a key, or else bytes that no entry has."""
    definition = pickle.BINUNICODE + struct.pack("<I", len(key)) + key.encode()
    at = data.find(definition) + len(definition)
    if at < len(definition):
        return definition
    index = int.from_bytes(data[at + 1 : at + (2 if data[at : at + 1] == pickle.BINPUT else 5)], "little")
    return pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)


def _stretch_until(key: bytes) -> bytes:
    """Returns a faster pattern for `.*?` before a key's reference, whose last byte is a rare one."""
    last = re.escape(key[-1:])
    return rb"[^%b]*(?:%b[^%b]*)*?%b(?<=%b)" % (last, last, last, last, re.escape(key))


@lru_cache(maxsize=64)
def _pattern(*references: bytes) -> re.Pattern[bytes]:
    seq, p2p_seq, op_id, start, took, started, ended = references
    parts = (
        _INTEGER,
        _stretch_until(seq) + _INTEGER,
        re.escape(p2p_seq) + _INTEGER,
        re.escape(op_id) + _INTEGER,
        _stretch_until(start) + _INTEGER,
        rb"(?:%b(%b........))?" % (re.escape(took), pickle.BINFLOAT),
        _stretch_until(started) + _INSTANT,
        re.escape(ended) + _INSTANT,
    )
    return re.compile(b"".join(parts), re.S)


def finder(references: Sequence[bytes]) -> Callable[[bytes], Layout]:
    """Returns a function that finds an entry's layout, in a dump that refers to KEYS by these bytes."""
    search = _pattern(*references).match

    def layout_of(piece: bytes) -> Layout:
        match = search(piece)
        return _layout(len(piece), match.regs[1:]) if match else _UNKNOWN

    return layout_of


@lru_cache(maxsize=1024)
def _layout(length: int, spans: Spans) -> Layout:
    rest = numbers = "<"
    at = 0
    for begin, end in spans:
        if begin >= 0:
            code = _CODES[end - begin]
            size = struct.calcsize(code)
            rest += f"{end - size - at}s{size}x"
            numbers += f"{end - size - at}x{code}"
            at = end
    cut = struct.Struct(numbers).unpack_from
    has_took, has_started, has_ended = (begin >= 0 for begin, _ in spans[5:])

    def with_timings(piece: bytes) -> tuple[Any, ...]:
        found = cut(piece)
        took = _FLOAT(found[5])[0] if has_took else None
        started = found[5 + has_took] if has_started else None
        return found[:5] + timings(started, found[-1] if has_ended else None, took)

    return Layout(
        struct.Struct(f"{rest}{length - at}s").unpack, with_timings if has_took or has_started else cut
    )
