"""The new part of a pickled ring, as entries, without loading and parsing each one.

Each dump repeats up to 2,000 entries of the last, and most entries differ from an earlier one only in their
numbers. So only one entry of each kind is loaded, and the numbers of the others are cut from their bytes.
"""

import pickle
import re
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add
from typing import Any

from fr_otel.model.errors import InputError
from fr_otel.recorder import layouts, untrusted
from fr_otel.recorder.entries import Entry, parse_entry
from fr_otel.recorder.layouts import Layout

# torch writes each string once, and refers to it from then on.
_DEFINES_A_STRING = re.compile(rb"X..\0\0", re.S)
# How many layouts are tried for entries of one length, before one is searched for.
_MOST_TRIED = 4


def _cut(
    pieces: Sequence[bytes], layout_of: Callable[[bytes], Layout]
) -> tuple[list[tuple[Any, ...]], list[int]]:
    """Returns each entry's numbers, and the place of the first entry of its kind."""
    numbers: list[tuple[Any, ...]] = []
    kinds: list[int] = []
    firsts: dict[Layout, dict[object, int]] = {}
    by_length: dict[int, list[tuple[Any, Any, dict[object, int]]]] = {}
    for piece in pieces:
        for rest, cut, known in by_length.get(len(piece), ()):  # noqa: B007
            if (kind := known.get(rest(piece))) is not None:
                break
        else:
            rest, cut = layout = layout_of(piece)
            if layout not in firsts and len(tried := by_length.setdefault(len(piece), [])) < _MOST_TRIED:
                tried.append((rest, cut, firsts.setdefault(layout, {})))
            kind = firsts.setdefault(layout, {}).setdefault(rest(piece), len(kinds))
        numbers.append(cut(piece))
        kinds.append(kind)
    return numbers, kinds


def decode_from(data: bytes, record_id: int) -> tuple[dict[str, Any], list[Entry]] | None:
    """Returns a dump's top level and its entries from `record_id` on, if it is laid out as torch's."""
    separator = b"u}(" + layouts.reference(data, "record_id")
    # The first also has all that comes before the entries, and the last all that follows them.
    pieces = data.split(separator)
    second = layouts.FIRST_NUMBER.match(pieces[1]) if len(pieces) > 2 else None
    if second is None:
        return None
    start = record_id - pickle.loads(second[0] + pickle.STOP) + 1
    if start >= len(pieces):
        return None
    old, new = pieces[1 : max(1, start)], pieces[max(1, start) : -1]
    numbers, kinds = _cut(new, layouts.finder([layouts.reference(data, key) for key in layouts.KEYS]))
    firsts = dict.fromkeys(kinds)
    kept = [pieces[0], *filter(_DEFINES_A_STRING.search, old), *(new[at] for at in firsts), pieces[-1]]
    try:
        top = untrusted.decode(separator.join(kept))
        raw = untrusted.entries(top)
    except InputError:
        return None
    if len(raw) != len(kept):
        return None
    *samples, last = map(parse_entry, raw[-len(firsts) - 1 :])
    rests = {}
    for at, sample in zip(firsts, samples, strict=True):
        if sample[: len(numbers[at])] != numbers[at]:
            # Its numbers are not where they were looked for, so it cannot stand for others.
            if kinds.count(at) > 1:
                return None
            numbers[at] = ()
        rests[at] = sample[len(numbers[at]) :]
    entries = map(tuple.__new__, repeat(Entry), map(add, numbers, map(rests.__getitem__, kinds)))
    first = [parse_entry(raw[0])] if start <= 0 else []
    return top, [*first, *entries, last]
