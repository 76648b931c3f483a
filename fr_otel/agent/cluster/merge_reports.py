"""Joins all nodes' reports into the whole job, and diagnoses it as often as its size allows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.cluster.node_liveness import NodeLiveness, Sighting
from fr_otel.agent.cluster.posts import Periods
from fr_otel.agent.cluster.publisher import Update, longest_wait_s
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, RankSnapshot
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder.peers import as_seen, shows_sharing

_CALM_EVERY_S = 2.0
_LONGEST_BACKLOG_S = 15.0


class Merged(NamedTuple):
    job: Job
    # Only the leader has one.
    verdict: Verdict | None
    sightings: Sequence[Sighting]
    # The ranks that no report has and that are taken for lost.
    lost: tuple[RankSnapshot, ...]
    # A live node's report has yet to come.
    awaited: bool
    # Every report is new, and has its ranks' stacks.
    has_stacks: bool


class ReportMerger:
    """Holds the latest merge, and what it cost."""

    def __init__(self, liveness: NodeLiveness, clock: Callable[[], float]) -> None:
        self.liveness = liveness
        self._clock = clock
        self._latest: Merged | None = None
        self._ended_at = self._took_s = self._threshold_at = 0.0

    def is_troubled(self, update: Update) -> bool:
        return update.troubled or any(beat.troubled and not beat.left for beat in self.liveness.beats)

    def merge(
        self,
        update: Update,
        periods: Periods,
        lost: tuple[RankSnapshot, ...],
        *,
        leading: bool,
        reaches_all: bool,
        at_once: bool,
    ) -> Merged:
        """`reaches_all`: every node can post on this board, so one that has not is missing."""
        began, troubled, latest = self._clock(), self.is_troubled(update), self._latest
        if latest and not at_once and (latest.verdict is not None) == leading:
            undecided = latest.awaited or (latest.verdict and latest.verdict.kind is VerdictKind.HEALTHY)
            pause_s = (
                4 * self._took_s * (not undecided) if troubled else max(_CALM_EVERY_S, 20 * self._took_s)
            )
            was_calm = not (latest.awaited or (latest.verdict and latest.verdict.stalls))
            if began - self._ended_at < (pause_s if troubled or was_calm else 0.0):
                return latest
            # A large job's merge takes seconds, and must not delay the reports or the one at the threshold.
            if troubled and self.liveness.has_backlog and began - self._ended_at < _LONGEST_BACKLOG_S:
                return latest._replace(awaited=True)
            if troubled and began < self._threshold_at < began + 1.5 * self._took_s:
                return latest
        own, beats = update.report.job, self.liveness.beats
        sightings, awaited = self.liveness.look(own, troubled, periods, began)
        ranks = {rank.rank: rank for rank in lost}
        for peer, report, _ in sorted(sightings, key=lambda sighting: not sighting.peer.lost):
            ranks |= {rank.rank: rank for rank in as_seen(report, peer)}
        ranks |= {rank.rank: rank for rank in own.ranks}
        reports = [update.report, *(sighting.report for sighting in sightings)]
        # After an op has finished, a node that never posted must be running without fr-otel.
        hidden = any(r.status is Status.DONE and r.seq for rank in own.ranks for r in rank.records)
        hidden |= len(sightings) < len(beats) or any(report.incomplete for report in reports)
        partial = len(ranks) < (own.world_size or 0) and (
            hidden or not (reaches_all or shows_sharing(reports))
        )
        job = replace(own, ranks=tuple(ranks[number] for number in sorted(ranks)), partial=partial)
        verdict = diagnose(job, stragglers=not troubled) if leading else None
        # Where ranks have just moved, a report that seems to hold may be a moment behind.
        if verdict and verdict.stalls and verdict.kind is not VerdictKind.CRASHED:
            awaited |= self.liveness.may_be_behind(own, began)
        # A launcher takes its store along when one of its ranks fails, and that node may yet post here.
        awaited |= any(ranks[rank.rank] is rank for rank in lost) and any(rank.ending for rank in own.ranks)
        has_stacks = all(beat.left or (beat.stacks and beat.age_s < 3) for beat in beats)
        has_stacks &= not (awaited or self.liveness.has_backlog)
        self._latest = Merged(job, verdict, sightings, lost, awaited, has_stacks)
        self._threshold_at = began + own.limits.stall_s - longest_wait_s(job) if troubled else 0.0
        self._ended_at = self._clock()
        self._took_s = self._ended_at - began
        return self._latest
