"""Joins the parsed dumps of many ranks into one Job."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fr_otel.model.errors import InputError
from fr_otel.model.record import DurationSource, Record, Stage, Status, Totals
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.sources.dumps import repairs
from fr_otel.sources.dumps.groups import DEFAULT, Group, collect_groups, ranks_in, views_of
from fr_otel.sources.dumps.pace_from_records import paces_of
from fr_otel.sources.dumps.parse import Dump, Dumps, Item, every_dump
from fr_otel.sources.dumps.worker import parse_all
from fr_otel.text import MOST_RANKS, rank_ranges

_NOTHING_RECORDED = "nothing is recorded: the recorder was off, or no op was issued"
_DUMPED_TOO_EARLY = "dumped earlier than the others, which have since finished ops with it"
_ESTIMATED = "these dumps do not number each group's collectives, so ranks are lined up by their open ops"


def job_from_bytes(
    dumps: Mapping[int, Sequence[bytes]], *, world_size: int | None = None, history: bool = False
) -> Job:
    """Makes a Job of each rank's dumps, one for each recorder. A dump that is unusable becomes a note."""
    parsed: dict[int, list[Dump]] = {}
    notes = []
    for rank, dump in parse_all(((rank, data) for rank, own in dumps.items() for data in own), history):
        if isinstance(dump, str):
            notes.append(f"a dump of rank {rank} {dump}")
        else:
            parsed.setdefault(rank, []).append(dump)
    if not parsed:
        raise InputError("\n".join(["no dump could be read", *notes[:5]]))
    job = build_job(parsed, world_size=world_size, at_least=max(dumps) + 1)
    return replace(job, notes=(*notes, *job.notes))


def stated_world_size(dump: Dump) -> int | None:
    """Returns the size of the default group, where the dump shows it."""
    for name, (desc, ranks) in dump.groups.items():
        # gloo loses the name, and then lists the world only as long as there is no other group.
        is_default = desc == DEFAULT or (name == "0" and not desc) or (not name and len(dump.statuses) == 1)
        if is_default and ranks_in(ranks):
            return len(ranks_in(ranks))
    for entry, *_ in dump.items if dump.old_gloo else ():
        inputs, outputs = entry.payload.input_shapes, entry.payload.output_shapes
        if entry.desc == DEFAULT and entry.op == "all_gather" and inputs and outputs:
            size, *part = outputs[0] or (0,)
            if tuple(part) == inputs[0] and 0 < size <= MOST_RANKS:
                return size
    return None


def _world_size(dumps: Dumps, given: int | None, at_least: int) -> tuple[int, list[int], list[str]]:
    """Returns the world size, the ranks whose dumps are of a job of another size, and notes."""
    stated = {rank: size for rank, own in dumps.items() for dump in own if (size := stated_world_size(dump))}
    usual = Counter(stated.values()).most_common(1)[0][0] if stated else None
    if given and usual and given not in stated.values():
        raise InputError(f"the world size is given as {given}, but the dumps are of a job with {usual} ranks")
    if usual and (size := given or usual):
        strangers = [rank for rank in dumps if rank >= size or stated.get(rank, size) != size]
        if len(strangers) == len(dumps):
            raise InputError(
                f"the job had {size} ranks, but the files' names say ranks {rank_ranges(dumps)[:80]}"
            )
        notes = [f"left out, as not of this job of {size} ranks: the dumps of ranks {rank_ranges(strangers)}"]
        return size, strangers, notes if strangers else []
    lists = {ranks for dump in every_dump(dumps) for _, ranks in dump.groups.values()}
    seen = max(max(dumps) + 1, *(max(ranks_in(ranks), default=0) + 1 for ranks in lists), 0)
    if given and given < seen:
        raise InputError(f"the world size is given as {given}, but the dumps show rank {seen - 1}")
    size = given or max(seen, at_least)
    unsure = not given and not all(dump.empty for dump in every_dump(dumps))
    note = f"the dumps do not state the world size; if it is more than {size}, give --world-size"
    return size, [], [note] if unsure else []


def build_job(
    dumps: Dumps,
    *,
    world_size: int | None = None,
    at_least: int = 0,
    written_s: Mapping[int, float] | None = None,
) -> Job:
    """Makes a Job of parsed dumps.

    `at_least` counts ranks whose files could not be read. `written_s` is when each rank's file was written.
    """
    size, strangers, notes = _world_size(dumps, world_size, at_least)
    dumps = _without(dumps, strangers)
    groups = collect_groups(dumps, size)
    if old := repairs.from_earlier_runs(groups, dumps):
        notes.append(f"left out, as left over from an earlier run: the dumps of ranks {rank_ranges(old)}")
        dumps = _without(dumps, old)
        groups = collect_groups(dumps, size)
    estimated = repairs.align_by_open_ops(groups)
    notes += [_ESTIMATED] * estimated
    notes += repairs.mark_timeouts(groups, dumps, written_s or {})
    views = views_of(groups, dumps)
    behind = repairs.dumped_too_early(groups)

    records: dict[int, list[tuple[int, int, Record]]] = {rank: [] for rank in dumps}
    for group in groups:
        # With timing on, an entry that has no start has not been reached. A finished one shows that it is on.
        timed = any(item.entry.timed for item in group.all_items())
        for rank, items in group.items.items():
            several = len(dumps[rank]) > 1
            records[rank] += [
                (i.entry.start_ns if several else 0, i.entry.record_id, _record(group, i, timed))
                for i in items
            ]
    if busy := [] if groups else [rank for rank, own in dumps.items() if any(map(_counts_an_open_op, own))]:
        notes.append("these dumps hold no entries: only their counters show which ranks wait")
        for rank in busy:
            records[rank].append((0, 0, Record("", "", 0, status=Status.OPEN)))
    some_record = not all(dump.empty for dump in every_dump(dumps))
    old_gloo = any(dump.old_gloo and dump.items for dump in every_dump(dumps))
    idle = sum(all(record.status is Status.DONE for *_, record in own) for own in records.values())
    # Without the counters' proof, a missing file alone is too little reason to doubt the one idle rank.
    pipeline = old_gloo and (idle > 1 or len(dumps) == size) and repairs.may_pipeline_unseen(groups, dumps)
    paces = {} if estimated else paces_of(groups, dumps)
    ranks = []
    for rank, own in sorted(dumps.items()):
        on_gloo = old_gloo and all(dump.old_gloo or not dump.items for dump in own)
        is_off = some_record and all(dump.empty for dump in own)
        snapshot = RankSnapshot(
            rank,
            RankState.DUMPED,
            groups=tuple(views[rank]),
            records=tuple(record for *_, record in sorted(records.pop(rank), key=lambda row: row[:2])),
            records_current=rank not in behind,
            sees_p2p=not on_gloo,
            pace=paces.get(rank),
            hides_p2p=on_gloo and (pipeline or any(map(_counts_unrecorded_ops, own))),
            notes=(_NOTHING_RECORDED,) * is_off + (_DUMPED_TOO_EARLY,) * (rank in behind),
        )
        ranks.append(snapshot)
    return Job(tuple(ranks), size, notes=tuple(notes), estimated=estimated, earlier=tuple(_earlier(groups)))


def _earlier(groups: Sequence[Group]) -> Iterator[Totals]:
    for group in groups:
        for rank, items in group.items.items():
            entry = items[0].entry
            for key, sums in group.dumps[rank].earlier.get((entry.pg_id, entry.group), {}).items():
                yield Totals(group.key, *key, sums.ops, sums.size_bytes, tuple(sums.durations_ns))


def _without(dumps: Dumps, ranks: Sequence[int]) -> Dumps:
    unwanted = set(ranks)
    return {rank: own for rank, own in dumps.items() if rank not in unwanted}


def _counts_an_open_op(dump: Dump) -> bool:
    return any(enqueued > completed for enqueued, completed in dump.statuses.values())


def _counts_unrecorded_ops(dump: Dump) -> bool:
    # Sends and recvs advance op_id and leave the collectives' number alone.
    return any(item.entry.op_id > item.entry.seq for item in dump.items)


def _record(group: Group, item: Item, timed: bool) -> Record:
    entry = item.entry
    duration_ns, source = entry.duration() if item.status is Status.DONE else (None, DurationSource.UNKNOWN)
    return Record(
        group.key,
        entry.op,
        item.seq,
        entry.kind,
        item.status,
        entry.start_ns,
        duration_ns,
        source,
        entry.payload,
        entry.backend,
        entry.timeout_s,
        peer=group.peer_in(entry),
        coalesced=entry.coalesced,
        site=item.site,
        stage=_stage(item) if timed else None,
    )


def _stage(item: Item) -> Stage | None:
    # On nccl2 only a finished entry has a start.
    if item.status is Status.DONE or item.entry.backend not in ("nccl", "xccl"):
        return None
    return Stage.STARTED if item.entry.timed else Stage.QUEUED
