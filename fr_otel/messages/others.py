"""Says whom the ranks that are not at fault wait for, and where they are."""

from collections.abc import Iterable

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.messages import waits, wording
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Stall, Verdict, VerdictKind

_MOST_SHOWN = 4


def site_of(indexed: IndexedJob, stall: Stall) -> Frame | None:
    """The user's line that issued the op, or else the one at which a rank waits for it."""
    if stall.record.site:
        return stall.record.site
    rank = indexed.ranks[stall.waiting[0]]
    return next(iter(users_frames(rank.stack or (rank.ending.traceback if rank.ending else ()))), None)


def _subject(ranks: Iterable[int], one: str, many: str) -> str:
    ranks = list(ranks)
    return f"{wording.ranks(ranks)} {one if len(ranks) == 1 else many}"


def who_waits(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Ranks that wait for the same rank in the same place are said together, the nearest first."""
    places: dict[int, str] = {}
    for stall in reversed(verdict.stalls if verdict.mismatch is None else ()):
        site = site_of(indexed, stall)
        places.update(dict.fromkeys(stall.waiting, f" in {wording.frame(site)}" if site else ""))
    if not verdict.waits_for:
        at: dict[str, list[int]] = {}
        for rank in verdict.waiting:
            at.setdefault(places.get(rank, ""), []).append(rank)
        at = at if len(at) <= _MOST_SHOWN else {"": list(verdict.waiting)}
        return (
            ["; ".join(_subject(ranks, "waits", "wait") + place for place, ranks in at.items())] if at else []
        )
    following, ends = dict(verdict.waits_for), set(waits.described(verdict))

    def distance(rank: int) -> int:
        steps = 0
        while rank in following and rank not in ends and steps <= _MOST_SHOWN:
            rank, steps = following[rank], steps + 1
        return steps

    in_cycle = verdict.kind is VerdictKind.DEADLOCK

    def named(target: int) -> str:
        """Each rank has one next rank, but its op may lack several of the culprits."""
        absent = next((stall.absent for stall in verdict.stalls if target in stall.absent), ())
        return wording.ranks(
            ends.intersection(absent) | {target} if target in ends and not in_cycle else [target]
        )

    behind: dict[tuple[int, str], list[int]] = {}
    for rank, target in verdict.waits_for:
        # Further from the cause, the place says little.
        behind.setdefault((target, "" if distance(target) else places.get(rank, "")), []).append(rank)
    order = sorted(behind, key=lambda key: (distance(key[0]), -len(behind[key]), key))
    parts = [
        f"{_subject(behind[key], 'waits', 'wait')} for {named(key[0])}{key[1]}" for key in order[:_MOST_SHOWN]
    ]
    rest = sum(len(behind[key]) for key in order[_MOST_SHOWN:])
    return ["; ".join([*parts, f"{rest} more wait behind these"] if rest else parts)]


def where_they_are(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    if verdict.kind in (VerdictKind.HEALTHY, VerdictKind.CRASHED, VerdictKind.STRAGGLER):
        return []
    named = (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE, VerdictKind.PAUSED)
    described = set(waits.described(verdict) if verdict.kind in named else ())
    same: dict[tuple[Frame, ...], list[int]] = {}
    for rank in indexed.ranks.values():
        if rank.stack and rank.rank not in described and (rank.exiting or rank.state is not RankState.ENDED):
            same.setdefault(rank.stack, []).append(rank.rank)
    places: dict[str, list[int]] = {}
    for stack, ranks in same.items():
        places.setdefault(wording.stack(stack, callers=0), []).extend(ranks)
    # A place that few ranks share says the most.
    order = sorted(places.items(), key=lambda item: len(item[1]))
    shown = order if len(order) <= _MOST_SHOWN else [*order[: _MOST_SHOWN - 1], order[-1]]
    lines = [f"{_subject(ranks, 'is', 'are')} in {place}" for place, ranks in shown]
    return lines + (
        [f"the rest are in {len(order) - len(shown)} other places"] if len(order) > len(shown) else []
    )
