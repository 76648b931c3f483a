"""The new part of a pickled ring, as entries, without loading and parsing each one.

Each dump repeats up to 2,000 entries of the last, and most entries differ from an earlier one only in their
numbers. So only one entry of each kind is loaded, and the numbers of the others are cut from their bytes.
"""

import pickle
import re
import struct
from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat
from typing import Any

from fr_otel.model.errors import InputError
from fr_otel.recorder import untrusted
from fr_otel.recorder.entries import Entry, parse_entry, timings

_NUMBER = rb"(J....|\x8a\x08........|K.|M..|N|G........)"
_FIRST_NUMBER = re.compile(_NUMBER, re.S)
# torch writes each string once, and refers to it from then on.
_DEFINES_A_STRING = re.compile(rb"X..\0\0", re.S)
_KEYS = (
    "collective_seq_id p2p_seq_id op_id time_created_ns duration_ms "
    "time_discovered_started_ns time_discovered_completed_ns"
).split()


def _reference(data: bytes, key: str) -> bytes:
    """The bytes by which this dump refers to a key; for one that it lacks, bytes that no entry has."""
    definition = pickle.BINUNICODE + struct.pack("<I", len(key)) + key.encode()
    at = data.find(definition) + len(definition)
    if at < len(definition):
        return definition
    index = int.from_bytes(data[at + 1 : at + (2 if data[at : at + 1] == pickle.BINPUT else 5)], "little")
    return pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)


def _stretch_until(reference: bytes) -> bytes:
    """What `(.*?)` before the reference would match, and found sooner: its last byte is a rare one."""
    last = re.escape(reference[-1:])
    return rb"([^%b]*(?:%b[^%b]*)*?)%b(?<=%b)" % (last, last, last, last, re.escape(reference))


@lru_cache(maxsize=64)
def _layout(*references: bytes) -> re.Pattern[bytes]:
    """An entry's eight numbers, with the four stretches between them. Any other entry is one stretch."""
    seq, p2p_seq, op_id, start, took, started, ended = references
    seq, start, started = (_stretch_until(key) + _NUMBER for key in (seq, start, started))
    p2p_seq, op_id, took, ended = (re.escape(key) + _NUMBER for key in (p2p_seq, op_id, took, ended))
    parts = _NUMBER, seq, p2p_seq, op_id, start, took, started, ended
    return re.compile(rb"%b%b%b%b%b(?:%b)?%b%b(.*)|(.*)" % parts, re.S)


def _numbers(tokens: Iterable[bytes]) -> Any:
    """Safe to load, since each has matched _NUMBER."""
    return pickle.loads(b"(%bl." % b"".join(tokens))


def decode_from(data: bytes, record_id: int) -> tuple[dict[str, Any], list[Entry]] | None:
    """A dump's top level, and its entries from `record_id` on. None where it is not laid out as torch's."""
    separator = b"u}(" + _reference(data, "record_id")
    # The first also has all that comes before the entries, and the last all that follows them.
    pieces = data.split(separator)
    second = _FIRST_NUMBER.match(pieces[1]) if len(pieces) > 2 else None
    if second is None or type(second_id := _numbers([second[0]])[0]) is not int:
        return None
    start = record_id - second_id + 1
    if start >= len(pieces):
        return None
    old, new = pieces[1 : max(1, start)], pieces[max(1, start) : -1]
    layout = _layout(*(_reference(data, key) for key in _KEYS))
    rows = [layout.fullmatch(piece).groups(pickle.NONE) for piece in new]  # type: ignore[union-attr]
    ids, a, seqs, p2p_seqs, op_ids, b, starts, took, c, started, ended, d, odd = (
        zip(*rows, strict=True) if rows else repeat((), 13)
    )
    # For each entry, the place of the first of its kind.
    firsts: dict[object, int] = {}
    kinds = list(map(firsts.setdefault, zip(a, b, c, d, odd, strict=True), range(len(rows))))
    kept = [
        pieces[0],
        *filter(_DEFINES_A_STRING.search, old),
        *(new[at] for at in firsts.values()),
        pieces[-1],
    ]
    try:
        top = untrusted.decode(separator.join(kept))
        raw = untrusted.entries(top)
    except InputError:
        return None
    if len(raw) != len(kept):
        return None
    *samples, last = map(parse_entry, raw[-len(firsts) - 1 :])
    loaded = dict(zip(firsts.values(), samples, strict=True))

    columns: dict[str, Any] = dict(
        zip(Entry._fields, zip(*map(loaded.get, kinds), strict=True), strict=False)
    )
    numbers = {"record_id": ids, "seq": seqs, "p2p_seq": p2p_seqs, "op_id": op_ids, "start_ns": starts}
    columns |= {name: _numbers(tokens) for name, tokens in numbers.items()}
    times = map(timings, _numbers(started), _numbers(ended), _numbers(took))
    columns |= zip(("ended_ns", "gpu_ns", "timed"), zip(*times, strict=True), strict=False)
    entries: list[Entry] = list(map(tuple.__new__, repeat(Entry), zip(*columns.values(), strict=True)))
    for at, entry in loaded.items():
        if entries[at] != entry:
            # Its numbers are not where they were looked for, so it cannot stand for others.
            if kinds.count(at) > 1:
                return None
            entries[at] = entry
    first = [parse_entry(raw[0])] if start <= 0 else []
    return top, [*first, *entries, last]
