"""Ops that take longer than they did in this run, even for the rank that comes last and waits for nobody."""

from collections.abc import Iterator, Sequence
from statistics import median

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.pace import Transfer
from fr_otel.performance.steps import StepTable

_SLOWER = 1.5
# A busy host adds this much to a small op, and so to a step.
_LEAST_US, _LEAST_SHARE = 2000, 0.05
_RECENT_STEPS = 8


def _shared(indexed: IndexedJob, table: StepTable) -> Iterator[tuple[Sequence[int], list[Transfer]]]:
    """Each kind of op that all its members have measured. One that has not may be the last to come."""
    kinds: dict[tuple[str, str, int | None, tuple[int, ...]], dict[int, Transfer]] = {}
    for rank, steps in table.steps.items():
        for one in steps.transfers:
            ends: tuple[int, ...] = (
                () if one.peer is None else (rank, one.peer) if one.op == "send" else (one.peer, rank)
            )
            kinds.setdefault((one.group, "" if ends else one.op, one.size_bytes, ends), {})[rank] = one
    for (group, _, _, pair), found in kinds.items():
        members = pair or indexed.members(group)
        if len(found) >= len(members) > 1:
            yield members, list(found.values())


def slow_network(indexed: IndexedJob, table: StepTable) -> tuple[tuple[int, ...], float]:
    """The members of the ops that have slowed, and the share of the latest steps that this costs."""
    step_us = median(table.elapsed[-_RECENT_STEPS:])
    lost: dict[int, float] = {}
    grown_us = 0.0
    for members, transfers in _shared(indexed, table):
        now_us = min(one.now_us for one in transfers)
        best = min(transfers, key=lambda one: one.best_us)
        if now_us > max(_SLOWER * best.best_us, best.best_us + _LEAST_US):
            grown_us = max(grown_us, step_us - best.best_step_us)
            for rank in members:
                lost[rank] = lost.get(rank, 0.0) + (now_us - best.best_us) * best.per_step
    worst_us = max(lost.values(), default=0.0)
    # An op that runs beside the work may be slower at no cost.
    share = max(0.0, min(worst_us, grown_us)) / step_us
    if share < _LEAST_SHARE:
        return (), 0.0
    return tuple(sorted(rank for rank, us in lost.items() if 2 * us >= worst_us)), min(share, 0.99)
