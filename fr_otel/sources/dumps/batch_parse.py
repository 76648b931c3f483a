"""Checks and parses many raw entries at once. Most differ only in numbers, so one stands for the rest."""

import contextlib
import marshal
import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import add, itemgetter, sub
from typing import Any, NamedTuple

from fr_otel.model.record import DurationSource
from fr_otel.recorder import untrusted
from fr_otel.recorder.entries import Entry, parse_entry, timings

Raw = dict[str, Any]

_START, _END, _TOOK = "time_created_ns", "time_discovered_completed_ns", "duration_ms"
# In the order of Entry's first fields.
_NUMBERS = ("record_id", "collective_seq_id", "p2p_seq_id", "op_id", _START)
_TIMES = ("time_discovered_started_ns", _END, _TOOK)
_REST = itemgetter(
    *"pg_id profiling_name input_sizes output_sizes input_dtypes output_dtypes".split(),
    *"process_group state retired timeout_ms".split(),
)
# Below this, columns cost more than they save.
_FEW = 4


class Alike(NamedTuple):
    sample: Entry
    ops: int
    durations_ns: dict[DurationSource, list[int]]


def checked_entry(raw: Raw) -> Entry:
    untrusted.check_entry(raw)
    return parse_entry(raw)


def _kinds(raws: Sequence[Raw]) -> list[list[int]]:
    """Groups the places of the entries that are alike in all but their numbers."""
    found: list[list[int]] = []
    latest: dict[object, tuple[object, list[int]]] = {}
    try:
        for place, rest in enumerate(map(_REST, raws)):
            # An op is often like its group's last, which is the quickest to check.
            kind = latest.get(rest[0])
            if kind is None or kind[0] != rest:
                # Lists cannot be hashed, and marshal is the quickest way to bytes that can.
                key = rest[0], rest[1], marshal.dumps(rest[2], 2)
                kind = latest.get(key)
                if kind is None or kind[0] != rest:
                    kind = latest[key] = rest, []
                    found.append(kind[1])
                latest[rest[0]] = kind
            kind[1].append(place)
    except (KeyError, TypeError, ValueError, RecursionError):  # The first formats lack some fields.
        return [[place] for place in range(len(raws))]
    return found


def _column(raws: Sequence[Raw], key: str) -> list[Any]:
    return list(map(dict.get, raws, repeat(key)))


def _counts(raws: Sequence[Raw], key: str) -> list[int]:
    found = _column(raws, key)
    if set(map(type, found)) != {int} or min(found) < -1 or max(found) >= 1 << 63:
        raise ValueError(key)
    return found


def _measures(raws: Sequence[Raw], key: str) -> list[Any]:
    found = _column(raws, key)
    plain = set(map(type, found)) <= {int, float, type(None)}
    if not (plain and math.fsum(map(abs, filter(None, found))) < 1e30):
        raise ValueError(key)
    return found


def _entries_of_kind(raws: Sequence[Raw]) -> list[Entry]:
    # Where a value is odd or missing, `check_entry` says which, or lets it pass.
    with contextlib.suppress(ValueError, OverflowError):
        if len(raws) >= _FEW:
            counts = zip(*(_counts(raws, key) for key in _NUMBERS), strict=True)
            numbers = map(add, counts, map(timings, *(_measures(raws, key) for key in _TIMES)))
            rest = checked_entry(raws[0])[len(_NUMBERS) + len(_TIMES) :]
            return list(map(tuple.__new__, repeat(Entry), map(add, numbers, repeat(rest))))
    return list(map(checked_entry, raws))


def checked_entries(raws: Sequence[Raw]) -> list[Entry]:
    found: dict[int, Entry] = {}
    for places in _kinds(raws):
        found.update(zip(places, _entries_of_kind([raws[place] for place in places]), strict=True))
    return [found[place] for place in range(len(raws))]


def summary(alike: Sequence[Entry]) -> Alike:
    durations: dict[DurationSource, list[int]] = {}
    for duration_ns, source in map(Entry.duration, alike):
        if duration_ns is not None and duration_ns < 1 << 63:
            durations.setdefault(source, []).append(int(duration_ns))
    return Alike(alike[0], len(alike), durations)


def _summary_of_kind(raws: Sequence[Raw]) -> Alike:
    """Sums up entries of one kind. Those that are timed like the first need not be parsed."""
    sample, took = checked_entry(raws[0]), _column(raws, _TOOK)
    source = sample.duration()[1]
    with contextlib.suppress(ValueError, OverflowError):
        if source is DurationSource.GPU:
            durations = [int(ms * 1e6) for ms in took if type(ms) is float and ms >= 0]
        elif took.count(None) < len(raws):
            durations = []
        elif any(map(dict.get, raws, repeat(_END))):
            durations = list(map(sub, _counts(raws, _END), _counts(raws, _START)))
        else:
            return Alike(sample, len(raws), {})
        usable = len(durations) == len(raws) and min(durations) >= 0 and max(durations) < 1 << 63
        if usable and source is not DurationSource.UNKNOWN:
            return Alike(sample, len(raws), {source: durations})
    return summary(_entries_of_kind(raws))


def summaries(raws: Sequence[Raw]) -> Iterator[Alike]:
    return (_summary_of_kind([raws[place] for place in places]) for places in _kinds(raws))
