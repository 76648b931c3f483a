"""How much shorter the measured steps would have been without each cause, taken away one after another.

A wait in something that torch does not record passes for work. So does a wait for a core, in dumps and with
`in_process=True`. Where only one rank's loader cannot keep up, its gain assumes that the others' could go
much faster. With torch's own timing, input that is slow on all ranks is not seen.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from statistics import fmean, median, median_low
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.lost_time import NOTABLE_SHARE, LossCause, Part, Place
from fr_otel.model.pace import Basis
from fr_otel.performance.comparable_ranks import LEAST_DELAY_S
from fr_otel.performance.significance import beyond_chance, late_ranks
from fr_otel.performance.slow_network import slow_network
from fr_otel.performance.steps import FEWEST_STEPS, Column, StepTable, Work, means, medians, minus

# A smaller part is left out, and a rank that is slower than its peers by less is not told apart from them.
_LEAST_PART, _LEAST_EXCESS = 0.02, 0.035
# A slow stage pages nobody, so it takes less proof than a slow rank.
_STAGE_SIGMAS = 3.0
# The most that uneven microbatches are taken to cost, for each microsecond by which they differ.
_COST_OF_JITTER = 1.0
# The waits of more ranks than this for a core mostly overlap.
_STARVED_RANKS = 4
_LEAST_DRY_US = 10e6


class SlowRank(NamedTuple):
    share: float
    place: Place | None
    peers: tuple[int, ...]


class Loss(NamedTuple):
    parts: list[Part]
    slow: dict[int, SlowRank]
    # The steps that it rests on: where a rank is slow, those since it has been.
    table: StepTable
    from_start: bool


class _Replay:
    """Holds each rank's work as it would be without the causes that have been taken away so far."""

    def __init__(self, indexed: IndexedJob, table: StepTable, suspects: Collection[int]) -> None:
        self.table = table
        self.work: dict[int, Work] = {}
        self.gc: dict[int, Column] = {}
        self.input: dict[int, Column] = {}
        self.opening = {rank: table.column(rank, steps.opening_us) for rank, steps in table.steps.items()}
        for (_, stage), ranks in table.stages.items():
            totals = {rank: table.work(rank, stage) for rank in ranks}
            usual = [median_low(median(total) for total in totals.values())] * len(table.numbers)
            usual_opening = [min(median(self.opening[rank]) for rank in ranks)] * len(table.numbers)
            seen_loading = median_low(_loading(indexed, rank) for rank in ranks)
            for rank, total in totals.items():
                steps, opening = table.steps[rank], self.opening[rank]
                # A GPU works on while its host pauses, so there a pause counts only as far as it shows.
                shown = total if table.basis is Basis.HOST else minus(total, usual)
                self.gc[rank] = gc = _least(table.column(rank, steps.gc_us), shown)
                room = minus(shown if table.basis is Basis.GPU else total, gc)
                loading = table.column(rank, steps.input_us)
                if table.basis is Basis.HOST and not steps.input_us:
                    loading = _least([seen_loading * time for time in table.elapsed], opening)
                self.input[rank] = loading = _least(loading, room)
                at_start = map(max, minus(opening, usual_opening), _least(loading, opening))
                self.work[rank] = Work(total, _least(list(at_start), total))
                if table.basis is Basis.GPU and not stage and rank in suspects:
                    # A host that runs ahead hides where the time goes, but the peers are seen to wait for it.
                    self.work[rank] = Work(total, shown)
        self.step_us = fmean(table.elapsed)
        # What a step needs beside the work, as the rank that waits least has seen it.
        self.transfers_us = min(
            sum(one.now_us * one.per_step for one in steps.transfers if one.peer is None)
            for steps in table.steps.values()
        )
        # Some schedules hide a part of the bubble, and the path was no longer than the step.
        busiest_us = fmean(map(max, zip(*(work.total for work in self.work.values()), strict=True)))
        self._path_us = max(busiest_us, self.step_us - self.transfers_us)
        self.first_us = self._path_us = self._path_with({})

    def _path_with(self, work: Mapping[int, Work]) -> float:
        return min(self._path_us, fmean(self.table.critical_path({**self.work, **work})))

    def would_gain(self, work: Mapping[int, Work]) -> float:
        """The share of the job's time that is saved if these ranks have this work."""
        return (self._path_us - self._path_with(work)) / max(self.step_us, self.first_us) if work else 0.0

    def gain(self, work: Mapping[int, Work]) -> float:
        """The same, and they keep it."""
        share = self.would_gain(work)
        self.work.update(work)
        self._path_us -= share * max(self.step_us, self.first_us)
        return share

    def without(self, cause: LossCause, pauses: Mapping[int, Column]) -> Part:
        sums = {rank: time for rank, column in pauses.items() if (time := sum(column))}
        work = {
            rank: Work(minus(total, pauses[rank]), minus(at_start, pauses[rank]))
            for rank in sums
            for total, at_start in [self.work[rank]]
        }
        return Part(cause, _leading(sums), self.gain(work))


def _loading(indexed: IndexedJob, rank: int) -> float:
    pace = indexed.ranks[rank].pace
    return pace.loading if pace else 0.0


def _starved(indexed: IndexedJob, table: StepTable) -> float:
    """The share of the job's time that waits for a core can explain. Each of them holds up all ranks."""
    shares = (pace.starved for rank in table.steps if (pace := indexed.ranks[rank].pace))
    return sum(sorted(shares)[-_STARVED_RANKS:])


def _least(values: Column, others: Column) -> list[float]:
    return list(map(min, values, others))


def _leading(amounts: Mapping[int, float]) -> tuple[int, ...]:
    most = max(amounts.values(), default=0.0)
    return tuple(sorted(rank for rank, amount in amounts.items() if 4 * amount >= most))


def _runs_dry(table: StepTable, rank: int) -> bool:
    """Whether the rank's loader workers do not keep up with the job, slow as that is."""
    steps = table.steps[rank]
    return steps.dry_steps >= max(3, len(steps.numbers) / 20)


def _without_equally_slow_loaders(replay: _Replay, onsets: dict[int, int], least: float) -> dict[int, int]:
    """Workers load on while their rank waits for another, which hides that they are as slow as the last."""
    table, kept = replay.table, dict(onsets)
    for ranks in table.stages.values():
        dry = {rank for rank in ranks if _runs_dry(table, rank)}
        if not (late := dry & onsets.keys()):
            continue
        beside = {rank: fmean(minus(replay.work[rank].total, replay.input[rank])) for rank in ranks}
        bar = median_low(beside.values()) + least * replay.step_us
        for rank in late:
            # They also take turns at being last, for a few seconds each.
            brief = replay.step_us * (table.numbers[-1] - table.numbers[onsets[rank]]) < _LEAST_DRY_US
            if beside[rank] < bar and (brief or 2 * len(dry) > len(ranks)):
                del kept[rank]
    return kept


def lost_time(indexed: IndexedJob, table: StepTable, suspects: Collection[int]) -> Loss:
    """Works out where the job's time is lost.

    `suspects` are late over longer stretches than a step, such as in every fourth one.
    """
    replay = _Replay(indexed, table, suspects)
    least = max(_LEAST_EXCESS, LEAST_DELAY_S * 1e6 / replay.step_us)
    onsets = dict.fromkeys(suspects, 0)
    for ranks in table.stages.values():
        if len(ranks) > 1:
            spare = {
                rank: [g - w for g, w in zip(replay.gc[rank], replay.work[rank].total, strict=True)]
                for rank in ranks
            }
            onsets |= {
                rank: late.since
                for rank, late in late_ranks(spare, table.elapsed, least, FEWEST_STEPS).items()
            }
    onsets = _without_equally_slow_loaders(replay, onsets, least)
    since = min(min(onsets.values(), default=0), len(table.numbers) - FEWEST_STEPS)
    if since > 1:
        replay = _Replay(indexed, table := table.only(range(since, len(table.numbers))), suspects)

    parts = [replay.without(LossCause.GC, replay.gc)]
    slow = _slow_ranks(indexed, replay, onsets.keys(), least)
    for cause in (LossCause.SLOW_WORKER, LossCause.SLOW_INPUT):
        own = {
            r: one for r, one in slow.items() if (one.place is Place.INPUT) == (cause is LossCause.SLOW_INPUT)
        }
        share = replay.gain(dict(_like_their_peers(replay, own)))
        worst = max((one.share for one in own.values()), default=0.0)
        slow |= {rank: one._replace(share=share * one.share / worst) for rank, one in own.items()}
        # Nobody waits for a slow rank while another is far slower.
        ranks = tuple(sorted(rank for rank, one in own.items() if 2 * one.share >= worst))
        parts.append(Part(cause, ranks, share))
    on_all = replay.without(LossCause.SLOW_INPUT, replay.input)
    dry = (rank for rank in table.steps if _runs_dry(table, rank) and rank not in slow)
    parts.append(replace(on_all, ranks=tuple(sorted({*on_all.ranks, *dry}))))
    parts.append(_slow_stages(replay, least))
    # On a busy host, waits for a core make equal work differ and transfers drag.
    noise = _starved(indexed, table)
    varying = _uneven_work(replay), slow_network(indexed, table)
    parts += (part for part in varying if part.links or part.share - noise >= _LEAST_PART)
    smallest = max(_LEAST_PART, LEAST_DELAY_S * 1e6 / replay.step_us)
    parts = sorted(
        (
            part
            for part in parts
            if part.share >= smallest or (part.share_if_removed or 0) >= max(smallest, NOTABLE_SHARE)
        ),
        key=lambda part: -part.share,
    )
    return Loss(parts, slow, table, since <= 1)


def _slow_ranks(
    indexed: IndexedJob, replay: _Replay, late: Collection[int], least: float
) -> dict[int, SlowRank]:
    """For now each one's share is its extra work. Whether that holds up the job is yet to be seen."""
    found = {}
    table = replay.table
    for ranks in table.stages.values():
        peers = tuple(rank for rank in ranks if rank not in late)
        if not 0 < len(peers) < len(ranks):
            continue

        def measures(rank: int) -> list[float]:
            steps = table.steps[rank]
            columns = replay.work[rank].total, replay.input[rank], replay.opening[rank]
            loading = _loading(indexed, rank) * replay.step_us
            return [*map(fmean, (*columns, table.column(rank, steps.host_us))), loading]

        usual = medians(map(measures, peers))
        for rank in (rank for rank in ranks if rank in late):
            extra = minus(measures(rank), usual)
            # Ranks that never wait for each other may differ at no cost.
            waited_us = median(fmean(table.column(peer, table.steps[peer].waited_us)) for peer in peers[:16])
            if min(extra[0], 2 * waited_us) >= least * replay.step_us:
                found[rank] = SlowRank(extra[0] / replay.step_us, _place(table.basis, extra, usual), peers)
    return found


def _place(basis: Basis, extra: Column, usual: Column) -> Place | None:
    work, in_loader, opening, on_host, seen_loading = extra
    # Where the peers do next to nothing before their first op, that stretch holds no forward pass.
    before_any_work = basis is not Basis.MARKS and opening > 0.75 * work and usual[2] < 0.1 * usual[0]
    if in_loader > work / 2 or seen_loading > max(work / 3, 2 * usual[4]) or before_any_work:
        return Place.INPUT
    if basis is Basis.MARKS:
        return Place.HOST if on_host > 0.6 * work else Place.GPU
    return Place.HOST if basis is Basis.HOST else None


def _like_their_peers(replay: _Replay, slow: Mapping[int, SlowRank]) -> Iterator[tuple[int, Work]]:
    for peers in {one.peers for one in slow.values()}:
        work = Work(
            *(medians(columns) for columns in zip(*(replay.work[peer] for peer in peers), strict=True))
        )
        loading = medians(replay.input[peer] for peer in peers)
        for rank in (rank for rank, one in slow.items() if one.peers == peers):
            replay.input[rank] = loading
            yield rank, work


def _slow_stages(replay: _Replay, least: float) -> Part:
    table = replay.table
    # The work if the slow stages' extra work is spread over all stages, and if it is gone.
    evened: dict[int, Work] = {}
    removed: dict[int, Work] = {}
    for length in {length for length, _ in table.stages if length > 1}:
        stages = [ranks for (its_length, _), ranks in table.stages.items() if its_length == length]
        columns = [means(minus(*replay.work[rank]) for rank in ranks) for ranks in stages]
        levels, middle = [fmean(column) for column in columns], means(columns)
        bar = min(levels) + max(least * replay.step_us, (max(levels) - min(levels)) / 2)
        excesses = ([own - usual for own, usual in zip(column, middle, strict=True)] for column in columns)
        slow = [
            level >= bar and beyond_chance(excess, _STAGE_SIGMAS)
            for level, excess in zip(levels, excesses, strict=True)
        ]
        usual = fmean(level for level, is_slow in zip(levels, slow, strict=True) if not is_slow)
        for ranks, level, is_slow in zip(stages, levels, slow, strict=True) if any(slow) else ():
            evened |= {rank: _plus(replay.work[rank], fmean(levels) - level) for rank in ranks}
            removed |= {rank: _plus(replay.work[rank], usual - level) for rank in ranks if is_slow}
    if_removed = replay.would_gain(removed)
    # With one microbatch the stages take turns, so moving work between them gains nothing.
    overlaps = any(table.steps[rank].microbatches > 1 for rank in removed)
    return Part(
        LossCause.SLOW_STAGE, tuple(sorted(removed)), replay.gain(evened if overlaps else removed), if_removed
    )


def _plus(work: Work, extra_us: float) -> Work:
    return Work([max(0.0, total + extra_us) for total in work.total], work.at_start)


def _steady_part(gains: Column) -> float:
    """The part of their sum that is left if the largest eighth, and two at least, count as the next does."""
    limit = sorted(gains, reverse=True)[min(max(2, len(gains) // 8), len(gains) - 1)]
    return sum(min(gain, limit) for gain in gains) / (sum(gains) or 1.0)


def _uneven_work(replay: _Replay) -> Part:
    table = replay.table
    work: dict[int, Work] = {}
    beyond: dict[int, float] = {}
    for ranks in table.stages.values():
        even = Work(*(means(columns) for columns in zip(*(replay.work[rank] for rank in ranks), strict=True)))
        beyond |= {rank: sum(minus(replay.work[rank].total, even.total)) for rank in ranks}
        work |= dict.fromkeys(ranks, even)
    waited_us = fmean(fmean(table.column(rank, steps.waited_us)) for rank, steps in table.steps.items())
    # Microbatches that differ make ranks wait within a step, which the steps' totals do not show. That is
    # the time which neither work nor transfers explain, as far as the differences can account for it.
    jitter_us = median(steps.jitter_us for steps in table.steps.values())
    unexplained_us = replay.step_us - replay.first_us - replay.transfers_us
    within_us = max(0.0, min(unexplained_us, _COST_OF_JITTER * jitter_us))
    steady = _steady_part(minus(table.critical_path(replay.work), table.critical_path(work)))
    between = steady * replay.gain(work)
    share = min(between + within_us / replay.step_us, waited_us / replay.step_us)
    ranks = _leading(beyond) if 2 * between > share else tuple(table.steps)
    return Part(LossCause.UNEVEN_WORK, ranks, share)
