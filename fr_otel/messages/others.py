"""Says whom the ranks that are not at fault wait for, and where they are."""

from collections import defaultdict
from functools import cache, lru_cache

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.diagnosis.wait_graph import RankWait, wait_graph
from fr_otel.messages import other_worlds, waits, wording
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Stall, Verdict, VerdictKind

_MOST_SHOWN = 4
# Thousands of ranks may wait for the same thousands.
_ranks_in_words = lru_cache(maxsize=64)(wording.ranks)


def site_of(indexed: IndexedJob, stall: Stall) -> Frame | None:
    """Returns the user's line that issued the op, or else the one at which a rank waits for it."""
    if stall.record.site:
        return stall.record.site
    rank = indexed.ranks[stall.waiting[0]]
    return next(iter(users_frames(rank.stack or (rank.ending.traceback if rank.ending else ()))), None)


def awaited_in(job: Job, wait: RankWait) -> str:
    """Names all that a rank waits for: ranks, and processes of other worlds. Empty where there are none."""
    names = [_ranks_in_words(wait.targets)] if wait.targets else []
    if len(wait.outsiders) > 1:
        return " and ".join([*names, f"{len(wait.outsiders)} processes of other worlds"])
    return " and ".join([*names, *(other_worlds.short_name(job, one) for one in wait.outsiders)])


def _subject(ranks: list[int], one: str, many: str) -> str:
    return f"{wording.ranks(ranks)} {one if len(ranks) == 1 else many}"


def who_waits(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Says whom the ranks wait for, the nearest to the cause first. Those with the same wait go together."""
    graph, ends = wait_graph(verdict), set(waits.described(verdict))

    def distance(targets: tuple[int, ...]) -> int:
        steps = 0
        while targets and targets[0] in graph and targets[0] not in ends and steps <= _MOST_SHOWN:
            targets, steps = graph[targets[0]].targets, steps + 1
        return steps

    def words(wait: RankWait) -> tuple[int, bool, str]:
        steps = distance(wait.targets)
        # Further from the cause the place says little, and the sides of a mismatch have lines of their own.
        site = site_of(indexed, wait.stall) if wait.stall and not (steps or verdict.mismatch) else None
        text = f" for {awaited}" if (awaited := awaited_in(indexed.job, wait)) else ""
        is_doubted = bool(wait.targets) and wait.is_inferred and not verdict.culprits
        return steps, is_doubted, text + (f" in {wording.frame(site)}" if site else "")

    # Ranks of one op share their wait, and so its words are made once.
    known: dict[int, tuple[int, bool, str]] = {}
    alike: dict[tuple[int, bool, str], list[int]] = defaultdict(list)
    for rank in verdict.waiting:
        if (key := id(graph[rank])) not in known:
            known[key] = words(graph[rank])
        alike[known[key]].append(rank)
    order = sorted(alike.items(), key=lambda item: (item[0][0], -len(item[1]), item[1][0]))
    parts = [
        (f"{wording.ranks(ranks)} may wait" if is_doubted else _subject(ranks, "waits", "wait")) + text
        for (_, is_doubted, text), ranks in order[:_MOST_SHOWN]
    ]
    if rest := sum(len(ranks) for _, ranks in order[_MOST_SHOWN:]):
        parts.append(f"{rest} more wait{' behind these' * bool(order[_MOST_SHOWN][0][0])}")
    return ["; ".join(parts)]


def where_they_are(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Says where in their code the ranks are that the message's first row has not described."""
    if verdict.kind in (VerdictKind.HEALTHY, VerdictKind.CRASHED, VerdictKind.STRAGGLER):
        return []
    named = (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE, VerdictKind.PAUSED)
    described = set(waits.described(verdict) if verdict.kind in named else ())
    alive = (rank for rank in indexed.ranks.values() if rank.exiting or rank.state is not RankState.ENDED)
    stacks = {rank.rank: rank.stack for rank in alive if rank.stack and rank.rank not in described}
    # Where no rank is named, their stacks are all that there is to go on.
    callers = 2 if verdict.kind is VerdictKind.ALL_STUCK else 0
    place_of = cache(lambda stack: wording.stack(stack, callers))
    # A place that few ranks share says the most.
    order = sorted(
        wording.grouped(stacks, lambda r: place_of(stacks[r])).items(), key=lambda item: len(item[1])
    )
    shown = order if len(order) <= _MOST_SHOWN else [*order[: _MOST_SHOWN - 1], order[-1]]
    lines = [f"{_subject(ranks, 'is', 'are')} in {place}" for place, ranks in shown]
    rest = len(order) - len(shown)
    return lines + [f"the rest are in {rest} other places"] * bool(rest)
