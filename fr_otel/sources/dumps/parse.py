"""Parses one dump, which is of one recorder of one rank, before it meets the other ranks' dumps."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.model.record import DurationSource, Frame, Kind, Status
from fr_otel.recorder import untrusted
from fr_otel.recorder.batches import fold_batches
from fr_otel.recorder.entries import Entry, of_torchcomms
from fr_otel.sources.dumps.batch_parse import Alike, checked_entries, checked_entry, summaries, summary
from fr_otel.sources.dumps.thinning import thinned
from fr_otel.sources.dumps.timeline import MEASURED, Timeline, site_of, timeline_of

# The finished ops of each group that a diagnosis looks back on.
_RECENT = 12
# These retire an op without completing it only when it has failed. The others retire everything so.
_WATCHDOG_BACKENDS = ("nccl", "ncclx", "rccl", "rcclx", "xccl", "hccl", "")
# More unfinished ops than this for one peer, all passed by later ones, are not really unfinished.
_PILE = 4
_MOST_IN_FLIGHT = 64


class Item(NamedTuple):
    entry: Entry
    status: Status
    # As in Record.seq.
    seq: int
    site: Frame | None


@dataclass(slots=True)
class Sums:
    ops: int = 0
    size_bytes: int = 0
    durations_ns: "array[int]" = field(default_factory=lambda: array("q"))


# By the group's id and name, and then by op, status and source of the durations.
Earlier = dict[tuple[int, str], dict[tuple[str, Status, DurationSource], Sums]]


@dataclass(frozen=True, slots=True)
class Dump:
    items: tuple[Item, ...]
    # pg_config: name -> (description, ranks as text).
    groups: dict[str, tuple[str, str]]
    # pg_status: pg_id -> (last enqueued, last completed).
    statuses: dict[int, tuple[int, int]]
    # It holds every op since the recorder began.
    whole: bool
    # The recorder's own numbers cannot be compared between ranks, so `seq` is a count of the entries.
    recounted: bool
    # gloo up to torch 2.14: no send, no recv, and a failed op looks like a finished one.
    old_gloo: bool
    # What `items` leaves out of the history.
    earlier: Earlier = field(default_factory=dict)
    # Only where the ops are timed, and all have finished.
    timeline: Timeline | None = None

    @property
    def empty(self) -> bool:
        return not (self.items or self.groups or self.statuses)


# Each rank's dumps, one for each of its recorders.
Dumps = Mapping[int, Sequence[Dump]]


def every_dump(dumps: Dumps) -> Iterator[Dump]:
    return (dump for own in dumps.values() for dump in own)


def _lane(entry: Entry) -> tuple[object, ...]:
    """Returns what an entry is counted in: its group and, for a send or recv, its direction and peer."""
    return entry.pg_id, entry.group, entry.kind, entry.peer_position


def parse_dump(data: bytes, history: bool = False, latest: int | None = None) -> Dump:
    """Parses a dump. `history` keeps the items that a diagnosis does not need: all, or the `latest`."""
    top, total = (None if history else _decode_thinned(data)) or (untrusted.decode(data), None)
    raws = untrusted.entries(top)
    total = total or len(raws)
    groups, statuses = untrusted.groups(top), untrusted.statuses(top)
    ends = [checked_entry(raw) for raw in (*raws[:1], *raws[-1:])]
    # torchcomms puts its back end where the description goes, and has one counter for all groups.
    torchcomms = bool(ends) and not statuses and all(e.backend and e.desc == e.backend for e in ends)
    # Up to torch 2.4 sends and recvs could advance the collectives' counter.
    early = untrusted.version(top) < (2, 2)
    # The history's items begin at this place.
    first = max(0, len(raws) - latest) if history and latest else 0 if history else len(raws)
    chosen, skipped = (raws, []) if not first or torchcomms or early else _set_old_aside(raws, first)
    entries = checked_entries(chosen)
    if torchcomms:
        entries = list(map(of_torchcomms, entries))
    raw_of = {entry.record_id: raw for entry, raw in zip(entries, chosen, strict=True)}
    whole = bool(ends) and ends[0].record_id == 0 and ends[1].record_id == total - 1
    recounted = torchcomms or (early and _p2p_takes_numbers(entries))
    completes = any(entry.completed for entry in entries)
    fails = not torchcomms and (completes or total <= _MOST_IN_FLIGHT)
    # TORCH_NCCL_BLOCKING_WAIT has no watchdog, so nothing retires; but a later call shows that one returned.
    if statuses and max(statuses.values())[0] < 0 and not any(entry.retired for entry in entries):
        entries[:-1] = [entry._replace(completed=True) for entry in entries[:-1]]

    if not torchcomms:
        entries = fold_batches(entries)
        if not completes and not whole:
            entries = _without_finished_batches(entries, statuses)
    counts: Counter[object] = Counter()
    items = []
    for entry in entries:
        counts[lane := _lane(entry)] += 1
        is_counted, own = (recounted, max(entry.seq, 0)) if entry.kind is Kind.COLLECTIVE else (whole, 0)
        items.append(Item(entry, _status(entry, fails), counts[lane] if is_counted else own, None))
    earlier: Earlier = {}
    if first:
        items, passed = _split_off_old(items, raws[first].get("record_id") if first < len(raws) else None)
        for item in passed if history else ():
            _add(earlier, summary([item.entry]), item.status)
        for alike in summaries(skipped) if history else ():
            _add(earlier, alike, _status(alike.sample, fails))
    _find_sites(items, raw_of)
    gloo = not torchcomms and not completes and any(entry.backend == "gloo" for entry in ends)
    timed = 2 * sum(item.entry.duration()[1] in MEASURED for item in items) > len(items)
    paced = timed and not recounted and all(item.status is Status.DONE for item in items)
    timeline = None
    if paced:
        timeline = timeline_of(raws if len(raws) == total else untrusted.entries(untrusted.decode(data)))
    old_gloo = "" in groups or (gloo and any(entry.retired for entry in entries))
    return Dump(tuple(items), groups, statuses, whole, recounted, old_gloo, earlier, timeline)


def _decode_thinned(data: bytes) -> tuple[dict[str, Any], int] | None:
    """Decodes a dump without its old entries, and counts all of them. None where that is not safe."""
    if (thin := thinned(data)) is None:
        return None
    try:
        top = untrusted.decode(thin.data)
        raws = untrusted.entries(top)
        # torchcomms and the first formats are counted entry by entry.
        if len(raws) != thin.kept or not untrusted.statuses(top) or untrusted.version(top) < (2, 2):
            return None
        # Every op's name is in the entry that defines it, and that has stayed.
        samples = {raw.get("profiling_name"): raw for raw in raws}
        if not all(_is_ordinary(checked_entry(raw)) for raw in samples.values()):
            return None
        enough = all(sum(_went_well(raws[at]) for at in places) >= _RECENT for places in thin.after_loss)
    except (InputError, TypeError):
        return None
    return (top, thin.total) if enough else None


def _is_ordinary(entry: Entry) -> bool:
    return entry.kind is Kind.COLLECTIVE and not entry.closes_batch


def _went_well(retired: dict[str, Any]) -> bool:
    name = retired.get("profiling_name")
    return retired.get("state") == "completed" or name is None or str(name).startswith("gloo")


def _find_sites(items: list[Item], raw_of: dict[int, dict[str, Any]]) -> None:
    # A pickle holds each frame once, so a stack is known by its frames' identities.
    sites: dict[tuple[int, ...], Frame | None] = {}
    for index, item in enumerate(items):
        raw = raw_of[item.entry.record_id]
        if type(frames := raw.get("frames")) in (list, tuple) and frames:
            if (key := tuple(map(id, frames))) not in sites:
                sites[key] = site_of(raw)
            items[index] = Item(*item[:-1], sites[key])


def _add(earlier: Earlier, alike: Alike, status: Status) -> None:
    sample, by_source = alike.sample, alike.durations_ns if status is Status.DONE else {}
    counts = {source: len(durations) for source, durations in by_source.items()}
    counts[DurationSource.UNKNOWN] = alike.ops - sum(counts.values())
    of_group = earlier.setdefault((sample.pg_id, sample.group), {})
    for source, count in counts.items():
        if count:
            sums = of_group.setdefault((sample.op, status, source), Sums())
            sums.ops += count
            sums.size_bytes += count * (sample.payload.size_bytes or 0)
            sums.durations_ns.extend(by_source.get(source, ()))


def _set_old_aside(
    raws: list[dict[str, Any]], first: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Splits off, unread, the collectives before `first` that finished long ago. They are most of a dump."""
    kept: list[dict[str, Any]] = []
    skipped = []
    left: dict[object, int] = {}
    ordinary: dict[object, bool] = {}
    later = len(raws) - first
    try:
        for raw in reversed(raws):
            pg_id, name = raw.get("pg_id"), raw.get("profiling_name")
            if name not in ordinary:
                ordinary[name] = _is_ordinary(checked_entry(raw))
            if ordinary[name] and raw.get("retired"):
                if left.get(pg_id, 1) <= 0 and len(kept) >= later:
                    skipped.append(raw)
                    continue
                # Failed ops are retired too, and the first of them matters most.
                if _went_well(raw):
                    left[pg_id] = left.get(pg_id, _RECENT) - 1
            kept.append(raw)
    except (TypeError, AttributeError):
        raise untrusted.damaged("pg_id or profiling_name") from None
    return kept[::-1], skipped


def _split_off_old(items: list[Item], from_id: int | None) -> tuple[list[Item], list[Item]]:
    """Returns the items that a diagnosis needs, with all from `from_id` on, and then the others."""
    kept: list[Item] = []
    passed: list[Item] = []
    counts: Counter[object] = Counter()
    for item in reversed(items):
        entry, done = item.entry, item.status is Status.DONE
        counts[lane := _lane(entry)] += done
        needed = not done or counts[lane] <= (_RECENT if entry.kind is Kind.COLLECTIVE else 2)
        (kept if needed or (from_id is not None and entry.record_id >= from_id) else passed).append(item)
    return kept[::-1], passed


def _p2p_takes_numbers(entries: list[Entry]) -> bool:
    last: dict[int, int] = {}
    for entry in entries:
        before = last.get(entry.pg_id, entry.seq if entry.p2p_seq else 0)
        if entry.kind is not Kind.COLLECTIVE and entry.seq != before:
            return True
        last[entry.pg_id] = entry.seq
    return False


def _status(entry: Entry, fails: bool) -> Status:
    if entry.completed:
        return Status.DONE
    if not entry.retired:
        return Status.OPEN
    return Status.FAILED if fails and entry.backend in _WATCHDOG_BACKENDS else Status.DONE


def _without_finished_batches(entries: list[Entry], statuses: dict[int, tuple[int, int]]) -> list[Entry]:
    """Marks as finished the batches whose closing entry a dump of active entries has dropped."""

    def batch(entry: Entry) -> tuple[int, bool, int]:
        collective = entry.kind is Kind.COLLECTIVE
        return entry.pg_id, collective, entry.seq if collective else entry.p2p_seq

    def passed(entry: Entry) -> bool:
        # pg_status holds the collectives' counter or the sends', whichever op came last.
        enqueued, completed = statuses.get(entry.pg_id, (-1, -1))
        return completed >= batch(entry)[2] or (entry.seq < completed == enqueued)

    loose = [e for e in entries if not e.coalesced and not e.retired and e.backend in _WATCHDOG_BACKENDS]
    sizes = Counter(map(batch, loose))
    piles = Counter(
        (e.pg_id, e.kind, e.peer_position) for e in loose if e.kind is not Kind.COLLECTIVE and passed(e)
    )
    # A lone send may be open while later ones have completed, so it counts only where batches are in use.
    batching = {entry.pg_id for entry in entries if entry.coalesced and entry.kind is not Kind.COLLECTIVE}
    batching |= {pg_id for (pg_id, collective, _), size in sizes.items() if size > 1 and not collective}
    batching |= {lane[0] for lane, size in piles.items() if size >= _PILE}
    with_p2p = {entry.pg_id for entry in entries if entry.p2p_seq}

    def finished(entry: Entry) -> bool:
        if sizes[batch(entry)] > 1:
            # The newest batch has no closing entry either while the rank is still stuck in issuing it.
            return passed(entry) or batch(entry) != batch(entries[-1])
        if entry.kind is Kind.COLLECTIVE:
            return entry.pg_id not in with_p2p and passed(entry)
        return entry.pg_id in batching and passed(entry)

    done = {entry.record_id for entry in loose if finished(entry)}
    return [e._replace(completed=True, coalesced=True) if e.record_id in done else e for e in entries]
