"""Keeps every op of a timed dump in a few bytes, since a thousand ranks' records do not fit in memory."""

from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.record import DurationSource, Frame, Kind
from fr_otel.recorder import untrusted
from fr_otel.recorder.entries import Entry
from fr_otel.sources.dumps.batch_parse import checked_entry

MEASURED = (DurationSource.HOST, DurationSource.GPU)
_PER_OP = 4
_SIZES_REMEMBERED = 32


class Timeline(NamedTuple):
    # One op of each kind, with the source of its duration and its line of code.
    kinds: list[tuple[Entry, DurationSource, Frame | None]]
    # For each op: its kind, its number in its group, its start and its duration.
    numbers: "array[int]"

    def ops(self) -> Iterator[tuple[int, ...]]:
        return zip(*[iter(self.numbers)] * _PER_OP, strict=True)


@lru_cache(maxsize=256)
def _users_line(stack: tuple[Frame, ...]) -> Frame | None:
    return next(iter(users_frames(stack)), None)


def site_of(raw: dict[str, Any]) -> Frame | None:
    """Returns the user's line that issued an entry."""
    return _users_line(tuple(untrusted.frames(raw)))


def timeline_of(raws: Sequence[dict[str, Any]]) -> Timeline | None:
    """Packs the entries, of which only the first of each kind is parsed. None if one is damaged."""
    try:
        return _timeline(raws)
    except (TypeError, ValueError, OverflowError, KeyError):
        return None


def _timeline(raws: Sequence[dict[str, Any]]) -> Timeline:
    kinds: list[tuple[Entry, DurationSource, Frame | None]] = []
    known: dict[object, list[tuple[object, int, Entry]]] = {}
    numbers: list[int] = []
    # The members of a batch, which have no duration: that is in the entry that closes it.
    batch: list[tuple[int, int, int]] = []
    for raw in raws:
        get = raw.get
        stack, gpu_ms, ended_ns = get("frames"), get("duration_ms"), get("time_discovered_completed_ns")
        # A pickle holds each frame once.
        frames = stack and tuple(map(id, stack))
        key = get("pg_id"), get("profiling_name"), get("retired"), gpu_ms is None, frames or None
        sizes = get("input_sizes"), get("output_sizes")
        for its_sizes, kind, entry in known.get(key, ()):  # noqa: B007
            if its_sizes == sizes:
                break
        else:
            kind, entry = len(kinds), checked_entry(raw)
            kinds.append((entry, entry.duration()[1], site_of(raw)))
            known[key] = [(sizes, kind, entry), *known.get(key, ())[:_SIZES_REMEMBERED]]
        seq, start_ns = get("collective_seq_id") or get("seq_id", 0), raw["time_created_ns"]
        took_ns = int(gpu_ms * 1e6) if gpu_ms is not None else ended_ns - start_ns if ended_ns else 0
        if entry.closes_batch:
            for member, its_seq, its_start_ns in batch:
                first, _, site = kinds[member]
                kinds[member] = first, kinds[kind][1], site
                numbers += member, its_seq, its_start_ns, max(took_ns, 0)
                if first.kind is Kind.COLLECTIVE:
                    break
            batch.clear()
        elif entry.retired or entry.completed:
            numbers += kind, seq, start_ns, max(took_ns, 0)
        else:
            batch.append((kind, seq, start_ns))
    return Timeline(kinds, array("q", numbers))
