"""Finds what shows only when dumps lie side by side: stale files, and ops that cannot have succeeded."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from fr_otel.diagnosis.mismatch import disagree
from fr_otel.diagnosis.ops import NEEDS_EVERYONE
from fr_otel.diagnosis.walks import reach
from fr_otel.model.record import Kind, Record, Status
from fr_otel.sources.dumps.groups import DEFAULT, Group
from fr_otel.sources.dumps.parse import Dumps, Item, every_dump
from fr_otel.text import rank_ranges

# Far more than the clocks of one cluster differ.
_ANOTHER_TIME_NS = 600 * 10**9
# A file written this soon after an op's timeout ran out was written because of that.
_AT_TIMEOUT_S = 30.0


def _finished_by_all(items: Iterable[Item]) -> list[Item]:
    """Returns the finished ops that no member can finish before every member has taken part."""
    return [item for item in items if item.status is Status.DONE and item.entry.op in NEEDS_EVERYONE]


def from_earlier_runs(groups: Sequence[Group], dumps: Dumps) -> list[int]:
    """Finds the ranks that wrote no dump this time, so that their file is still an earlier run's."""
    newest = {
        rank: max(dump.items[-1].entry.start_ns for dump in own if dump.items)
        for rank, own in dumps.items()
        if any(dump.items for dump in own)
    }
    now = statistics.median_high(newest.values()) if newest else 0
    old = {rank for rank, at in newest.items() if 0 < at < now - _ANOTHER_TIME_NS}
    found = set()
    for group in groups if old else ():
        fresh = [rank for rank in group.items if rank not in old]
        if not fresh:
            continue
        furthest = max(map(group.entered, fresh))
        # Being old is not enough: so is the last op of a rank that has hung for an hour.
        done_at = {item.seq: item.entry.start_ns for item in _finished_by_all(group.items[fresh[0]])}
        for rank in old & group.items.keys():
            finished = _finished_by_all(group.items[rank])
            ended_before_it_began = any(
                item.entry.ended_ns and item.entry.ended_ns < done_at.get(item.seq, 0) - _ANOTHER_TIME_NS
                for item in finished
            )
            if ended_before_it_began or any(item.seq > furthest for item in finished[:-1]):
                found.add(rank)
    return sorted(found)


def dumped_too_early(groups: Sequence[Group]) -> set[int]:
    """Finds the ranks of a stuck job whose peers finished ops that, by their dump, they never entered."""
    found = set()
    for group in groups:
        if group.first_unfinished() is None:
            continue
        # One op of difference can be a timeout that was recorded as a success.
        passed = max((item.seq for item in _finished_by_all(group.all_items())), default=0) - 1
        found |= {rank for rank in group.items if group.entered(rank) < passed}
    return found


def may_pipeline_unseen(groups: Sequence[Group], dumps: Dumps) -> bool:
    """Whether there may be a gloo group that only sends and receives. Up to 2.14 it has no entries."""
    every = [dump for dump in every_dump(dumps) if dump.old_gloo]
    if all(dump.groups.get("", ("", "[]"))[1] != "[]" for dump in every):
        return False  # The world's list is overwritten when a second group is made.
    tables = (dump.statuses for dump in every if dump.statuses)
    if any(max(ids) >= len(ids) + (0 not in ids) for ids in tables):
        return True
    # The groups of a mesh join all its ranks. If the recorded ones do not, one dimension is unrecorded.
    links: dict[int | str, list[int | str]] = {}
    for group in groups:
        if group.desc != DEFAULT:
            links[group.key] = list(group.items)
            for rank in group.items:
                links.setdefault(rank, []).append(group.key)
    return not dumps.keys() <= reach(links, [min(dumps)]).keys()


def align_by_open_ops(groups: Sequence[Group]) -> bool:
    """Renumbers counted entries by the oldest open op, where a ring has lost some. True if it did."""
    estimated = False
    for group in groups:
        if not any(dump.recounted and not dump.whole for dump in group.dumps.values()):
            continue
        estimated = True
        done = {
            rank: sum(i.entry.kind is Kind.COLLECTIVE and i.status is Status.DONE for i in items)
            for rank, items in group.items.items()
        }
        base = max(done.values()) + 1
        for rank, items in group.items.items():
            places = [index for index, item in enumerate(items) if item.entry.kind is Kind.COLLECTIVE]
            for seq, index in enumerate(places, base - done[rank] + 1):
                items[index] = items[index]._replace(seq=seq)
    return estimated


def mark_timeouts(groups: Sequence[Group], dumps: Dumps, written_s: Mapping[int, float]) -> list[str]:
    """Marks as failed the gloo ops that cannot have finished, and returns notes.

    Up to torch 2.14 gloo records a failed op as finished.
    """
    stuck = any(item.status is Status.OPEN for dump in every_dump(dumps) for item in dump.items)

    def ran_out(rank: int, item: Item) -> bool:
        entry = item.entry
        late_s = written_s.get(rank, 0.0) - entry.start_ns / 1e9 - (entry.timeout_s or 0.0)
        return bool(entry.timeout_s) and -1.0 <= late_s <= _AT_TIMEOUT_S

    last = [
        (group, rank, items[-1])
        for group in groups
        for rank, items in group.items.items()
        if group.dumps[rank].old_gloo
        and items[-1] is group.dumps[rank].items[-1]
        and items[-1].status is Status.DONE
    ]
    slowest: dict[str, int] = {}
    disputed: dict[tuple[str, int], bool] = {}
    for group, _, item in last:
        if group.key not in slowest:
            present = (rank for rank in group.members or group.items if rank in dumps)
            slowest[group.key] = min(group.entered(r) if r in group.items else 0 for r in present)
        if (group.key, item.seq) not in disputed:
            disputed[group.key, item.seq] = disagree(_row(group, item.seq))
    incomplete = {g.key for g in groups if not g.members or any(rank not in dumps for rank in g.members)}

    def impossible(group: Group, item: Item) -> bool:
        return slowest[group.key] < item.seq and item.entry.op in NEEDS_EVERYONE

    timed_out = {
        rank
        for group, rank, item in last
        if (slowest[group.key] < item.seq or group.key in incomplete) and ran_out(rank, item)
    }
    behind = set()
    for group, rank, item in last:
        has_failed = rank in timed_out or disputed[group.key, item.seq]
        if has_failed or ((stuck or timed_out) and impossible(group, item)):
            group.items[rank][-1] = item._replace(status=Status.FAILED)
        elif impossible(group, item):
            behind.add(group.key)
    late = {r for g in groups if g.key in behind for r in g.items if g.entered(r) == slowest[g.key]}
    note = (
        f"behind the others: {rank_ranges(late)}. That is normal in a running job; but gloo records "
        "a timed-out op as finished, so if this job timed out, look there"
    )
    return [note] if late else []


def _row(group: Group, seq: int) -> dict[int, Record]:
    return {
        rank: Record(group.key, item.entry.op, seq, payload=item.entry.payload)
        for rank, items in group.items.items()
        for item in items
        if item.seq == seq
    }
