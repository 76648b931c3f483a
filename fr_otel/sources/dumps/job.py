"""The dumps of many ranks to one Job."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fr_otel.model.errors import InputError
from fr_otel.model.record import DurationSource, Kind, Record, Stage, Status, Totals
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.sources.dumps.groups import DEFAULT, Group, collect_groups, ranks_in, views_of
from fr_otel.sources.dumps.pace_from_records import paces_of
from fr_otel.sources.dumps.parse import Dump, Item
from fr_otel.sources.dumps.repairs import (
    align_by_open_ops,
    earlier_runs,
    mark_timeouts,
    may_pipeline_unseen,
    outdated,
)
from fr_otel.sources.dumps.worker import parse_all
from fr_otel.text import MOST_RANKS, rank_ranges

Dumps = Mapping[int, Sequence[Dump]]


def job_from_bytes(
    dumps: Mapping[int, Sequence[bytes]], *, world_size: int | None = None, history: bool = False
) -> Job:
    """From each rank's dumps, one for each of its recorders. A dump that cannot be used becomes a note."""
    parsed: dict[int, list[Dump]] = {}
    notes = []
    for rank, answer in parse_all(((rank, data) for rank, own in dumps.items() for data in own), history):
        dump = answer if isinstance(answer, str) else usable(answer)
        if isinstance(dump, str):
            notes.append(f"a dump of rank {rank} {dump}")
        else:
            parsed.setdefault(rank, []).append(dump)
    if not parsed:
        raise InputError("\n".join(["no dump could be read", *notes[:5]]))
    job = build_job(parsed, world_size=world_size, at_least=max(dumps) + 1)
    return replace(job, notes=(*notes, *job.notes))


def usable(dump: Dump) -> Dump | str:
    """The dump, or what is wrong with its lists of ranks. They are parsed here, once for all the ranks."""
    try:
        for _, ranks in dump.groups.values():
            ranks_in(ranks)
    except InputError as error:
        return str(error)
    return dump


def stated_world_size(dump: Dump) -> int | None:
    """What the dump says outright: the size of the default group."""
    for name, (desc, ranks) in dump.groups.items():
        # gloo loses the name, and then lists the world only as long as there is no other group.
        if (
            desc == DEFAULT or (name == "0" and not desc) or (not name and len(dump.statuses) == 1)
        ) and ranks_in(ranks):
            return len(ranks_in(ranks))
    for item in dump.items if dump.old_gloo else ():
        entry, payload = item.entry, item.entry.payload
        if (
            entry.desc == DEFAULT
            and entry.op == "all_gather"
            and payload.input_shapes
            and payload.output_shapes
        ):
            size, *part = payload.output_shapes[0] or (0,)
            if tuple(part) == payload.input_shapes[0] and 0 < size <= MOST_RANKS:
                return size
    return None


def _world_size(dumps: Dumps, given: int | None, at_least: int) -> tuple[int, list[int], list[str]]:
    """The size, the ranks whose dumps belong to a job of another size, and notes."""
    stated = {rank: size for rank, own in dumps.items() for dump in own if (size := stated_world_size(dump))}
    usual = Counter(stated.values()).most_common(1)[0][0] if stated else None
    if given and usual and given not in stated.values():
        raise InputError(f"the world size is given as {given}, but the dumps are of a job with {usual} ranks")
    if size := (given if usual else None) or usual:
        strangers = [rank for rank in dumps if rank >= size or stated.get(rank, size) != size]
        if len(strangers) == len(dumps):
            raise InputError(
                f"the job had {size} ranks, but the files' names say ranks {rank_ranges(dumps)[:80]}"
            )
        notes = [f"left out, as not of this job of {size} ranks: the dumps of ranks {rank_ranges(strangers)}"]
        return size, strangers, notes if strangers else []
    lists = {ranks for own in dumps.values() for dump in own for _, ranks in dump.groups.values()}
    seen = max(max(dumps) + 1, *(max(ranks_in(ranks), default=0) + 1 for ranks in lists), 0)
    if given and given < seen:
        raise InputError(f"the world size is given as {given}, but the dumps show rank {seen - 1}")
    size = given or max(seen, at_least)
    unsure = not given and not all(dump.empty for own in dumps.values() for dump in own)
    note = f"the dumps do not state the world size; if it is more than {size}, give --world-size"
    return size, [], [note] if unsure else []


def build_job(
    dumps: Dumps,
    *,
    world_size: int | None = None,
    at_least: int = 0,
    written_s: Mapping[int, float] | None = None,
) -> Job:
    """`at_least` counts ranks whose files could not be read. `written_s` is when each rank's file was."""
    size, strangers, notes = _world_size(dumps, world_size, at_least)
    dumps = _without(dumps, strangers)
    groups = collect_groups(dumps, size)
    if old := earlier_runs(groups, dumps):
        notes.append(f"left out, as left over from an earlier run: the dumps of ranks {rank_ranges(old)}")
        dumps = _without(dumps, old)
        groups = collect_groups(dumps, size)
    estimated = align_by_open_ops(groups)
    if estimated:
        notes.append(
            "these dumps do not number each group's collectives, so ranks are lined up by their open ops"
        )
    notes += mark_timeouts(groups, dumps, written_s or {})
    views = views_of(groups, dumps)
    behind = outdated(groups)

    records: dict[int, list[tuple[int, int, Record]]] = {rank: [] for rank in dumps}
    for group in groups:
        # With timing on, an entry that has no start has not been reached. A finished one shows that it is on.
        timed = any(i.entry.timed for items in group.items.values() for i in items)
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
    some_record = not all(dump.empty for own in dumps.values() for dump in own)
    old_gloo = any(dump.old_gloo and dump.items for own in dumps.values() for dump in own)
    idle = sum(all(record.status is Status.DONE for *_, record in own) for own in records.values())
    # Without the counters' proof, a missing file alone is too little reason to doubt the one idle rank.
    pipeline = old_gloo and (idle > 1 or len(dumps) == size) and may_pipeline_unseen(groups, dumps)
    paces = {} if estimated else paces_of(groups, dumps)
    ranks = []
    for rank, own in sorted(dumps.items()):
        off = some_record and all(dump.empty for dump in own)
        on_gloo = old_gloo and all(dump.old_gloo or not dump.items for dump in own)
        ranks.append(
            RankSnapshot(
                rank,
                RankState.DUMPED,
                groups=tuple(views[rank]),
                records=tuple(record for *_, record in sorted(records.pop(rank), key=lambda row: row[:2])),
                records_current=rank not in behind,
                sees_p2p=not on_gloo,
                pace=paces.get(rank),
                hides_p2p=on_gloo and (pipeline or any(map(_counts_unrecorded_ops, own))),
                notes=(("nothing is recorded: the recorder was off, or no op was issued",) if off else ())
                + (
                    ("dumped earlier than the others, which have since finished ops with it",)
                    if rank in behind
                    else ()
                ),
            )
        )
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
    position = entry.peer_position
    known = entry.kind is not Kind.COLLECTIVE and position is not None and position < len(group.members or ())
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
        peer=group.members[position] if known and group.members and position is not None else None,
        coalesced=entry.coalesced,
        site=item.site,
        stage=_stage(item) if timed else None,
    )


def _stage(item: Item) -> Stage | None:
    # On nccl2 only a finished entry has a start.
    if item.status is Status.DONE or item.entry.backend not in ("nccl", "xccl"):
        return None
    return Stage.STARTED if item.entry.timed else Stage.QUEUED
