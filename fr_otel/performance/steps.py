"""Lays the steps that all ranks have measured side by side, and works out how long given work takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.pace import Basis, Pace, Steps

FEWEST_STEPS = 8
# A step that takes this many times the usual is a checkpoint or a hiccup, unless such steps are common.
_UNUSUAL = 3.0
# Ranks end a step together. One that differs by this much has lost records.
_DISAGREEMENT = 1.8

Column = Sequence[float]
# The number of stages in a rank's pipeline, and its own among them, from 0.
Stage = tuple[int, int]


class Work(NamedTuple):
    """A rank's time outside waits, in microseconds for each step."""

    total: Column
    # The part of it that holds up the step's start, and so is not spread over a pipeline's microbatches.
    at_start: Column


@dataclass(frozen=True)
class StepTable:
    basis: Basis
    numbers: Sequence[int]
    elapsed: Column
    steps: Mapping[int, Steps]
    # For each rank, where these steps stand in its columns.
    rows: Mapping[int, Sequence[int]]
    # The ranks of each pipeline by stage. A rank that neither sends nor receives is a pipeline of its own.
    pipelines: Sequence[tuple[int, ...]]
    # Ranks that do like work.
    stages: Mapping[Stage, Sequence[int]]

    def column(self, rank: int, values: Sequence[int]) -> list[float]:
        return [values[row] for row in self.rows[rank]] if values else [0.0] * len(self.numbers)

    def work(self, rank: int, stage: int) -> list[float]:
        steps = self.steps[rank]
        # A GPU's ops are timed, but its steps only by a host that may run ahead.
        elapsed = self.elapsed if self.basis is Basis.GPU else self.column(rank, steps.elapsed_us)
        work = minus(elapsed, self.column(rank, steps.waited_us))
        if not stage or steps.microbatches < 2:
            return work
        # A later stage has handed on all its microbatches by its last transfer. A long stretch after that is
        # a wait in something that is not recorded, such as a barrier of another library.
        closing = minus(self.column(rank, steps.closing_us), self.column(rank, steps.gc_us))
        return minus(work, minus(closing, [time / steps.microbatches for time in minus(work, closing)]))

    def only(self, places: Sequence[int]) -> "StepTable":
        return replace(
            self,
            numbers=[self.numbers[place] for place in places],
            elapsed=[self.elapsed[place] for place in places],
            rows={rank: [rows[place] for place in places] for rank, rows in self.rows.items()},
        )

    def critical_path(self, work: Mapping[int, Work]) -> list[float]:
        """Returns for each step the time of the slowest pipeline, without the transfers."""
        times = [self._through(pipeline, work) for pipeline in self.pipelines]
        return [max(step) for step in zip(*times, strict=True)]

    def _through(self, pipeline: Sequence[int], work: Mapping[int, Work]) -> Column:
        """Returns one pipeline's time in each step.

        One microbatch passes every stage, and each further one adds what the slowest stage needs.
        """
        seen = [rank for rank in pipeline if rank in work]
        if len(seen) == 1:
            return work[seen[0]].total
        batches = max(1, *(self.steps[rank].microbatches for rank in seen))
        times = []
        for step in range(len(self.numbers)):
            first = slowest = start = 0.0
            for rank in seen:
                total, at_start = work[rank].total[step], work[rank].at_start[step]
                # A later stage has nothing to do until the first forward pass reaches it.
                start = max(start, at_start - first / 2)
                each = (total - at_start) / batches
                first, slowest = first + each, max(slowest, each)
            times.append(start + first + (batches - 1) * slowest)
        return times


def minus(values: Column, others: Column) -> list[float]:
    return [a - b if a > b else 0.0 for a, b in zip(values, others, strict=True)]


def medians(columns: Iterable[Column]) -> list[float]:
    return [median(step) for step in zip(*columns, strict=True)]


def means(columns: Iterable[Column]) -> list[float]:
    return [sum(step) / len(step) for step in zip(*columns, strict=True)]


def _is_sound(steps: Steps) -> bool:
    """Whether the columns fit together. They may come from a damaged file."""
    rows = len(steps.numbers)
    optional = steps.opening_us, steps.input_us, steps.gc_us, steps.closing_us, steps.host_us
    return (
        0 < rows == len(steps.elapsed_us) == len(steps.waited_us)
        and all(len(column) in (0, rows) for column in optional)
        and min(steps.elapsed_us) > 0
    )


def pipelines_of(paces: Mapping[int, Pace]) -> list[tuple[int, ...]]:
    """Groups the ranks that sends and recvs join. Every framework numbers its stages in rank order."""
    pipeline_of = {rank: [rank] for rank in paces}
    for rank, pace in paces.items():
        for partner in (partner for partner in pace.partners if partner >= 0):
            small, large = sorted((pipeline_of[rank], pipeline_of.setdefault(partner, [partner])), key=len)
            if small is not large:
                large += small
                pipeline_of.update(dict.fromkeys(small, large))
    return sorted(tuple(sorted(ranks)) for ranks in {id(p): p for p in pipeline_of.values()}.values())


def _measured(indexed: IndexedJob) -> dict[int, Steps]:
    found = {}
    for rank in indexed.ranks.values():
        pace = rank.pace
        if not (pace and pace.steps and indexed.seen(rank.rank) and _is_sound(pace.steps)):
            continue
        # There the work between ops is not timed, so experts with more tokens would seem slow.
        has_experts = pace.steps.basis is Basis.GPU and any(lane.exchanges for lane in pace.lanes)
        if not (has_experts or (rank.hides_p2p and not rank.sees_p2p)):
            found[rank.rank] = pace.steps
    if not found:
        return {}
    # A rank whose records were lost, or are far behind, must not blind us to the rest.
    usual = sorted(found.values(), key=lambda steps: steps.numbers[-1])[len(found) // 2]
    length = median_low(len(steps.numbers) for steps in found.values())
    return {
        rank: steps
        for rank, steps in found.items()
        if (steps.basis, steps.inferred) == (usual.basis, usual.inferred)
        and steps.numbers[-1] >= usual.numbers[0]
        and 3 * len(steps.numbers) >= length
    }


def step_table(indexed: IndexedJob) -> StepTable | None:
    """Builds the table, which may have too few steps. None unless two ranks have measured any."""
    steps = _measured(indexed)
    if len(steps) < 2:
        return None
    places = {rank: {number: row for row, number in enumerate(own.numbers)} for rank, own in steps.items()}
    numbers = sorted(set(next(iter(places.values()))).intersection(*places.values()))
    rows = {rank: [own[number] for number in numbers] for rank, own in places.items()}
    paces = {rank: pace for rank in steps if (pace := indexed.ranks[rank].pace)}
    pipelines = pipelines_of(paces)
    stages: dict[Stage, list[int]] = {}
    for pipeline in pipelines:
        for stage, rank in enumerate(pipeline):
            if rank in steps:
                stages.setdefault((len(pipeline), stage), []).append(rank)
    table = StepTable(next(iter(steps.values())).basis, numbers, (), steps, rows, pipelines, stages)
    elapsed = [table.column(rank, own.elapsed_us) for rank, own in steps.items()]
    table = replace(table, elapsed=medians(elapsed))
    if table.basis is not Basis.GPU:
        agreed = (max(step) < _DISAGREEMENT * min(step) for step in zip(*elapsed, strict=True))
        table = table.only([place for place, agrees in enumerate(agreed) if agrees])
    return _without_hiccups(table) if table.numbers else table


def _without_hiccups(table: StepTable) -> StepTable:
    in_gc = (table.column(rank, steps.gc_us) for rank, steps in table.steps.items())
    times = minus(table.elapsed, [max(step) for step in zip(*in_gc, strict=True)])
    longest = sorted(times, reverse=True)
    limit = max(_UNUSUAL * median(times), longest[len(times) // 8])
    # One or two long steps say nothing about the next ones.
    limit = min(limit, max(1.25 * longest[min(2, len(times) - 1)], 1.0))
    return table.only([place for place, time in enumerate(times) if time <= limit])
