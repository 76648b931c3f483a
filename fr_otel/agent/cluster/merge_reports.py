"""Joins all nodes' reports into the whole job, and diagnoses it as often as its size allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.cluster.boards import Board
from fr_otel.agent.cluster.node_liveness import NodeLiveness, Sighting
from fr_otel.agent.cluster.posts import Periods
from fr_otel.agent.cluster.publisher import Update, may_be_awaited
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, RankSnapshot
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder.layout import NodeReport
from fr_otel.runfolder.peers import as_seen, shows_sharing

_CALM_EVERY_S = 2.0
_LONGEST_BACKLOG_S = 15.0
# From a rank's passing the threshold until its node's beat shows that.
_BEAT_LAG_S = 0.3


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
    took_s: float


class Reach(NamedTuple):
    """What the board in use can show of the other nodes."""

    # Every node can post on it, so one that has not is missing.
    all_nodes: bool = False
    # For how long they have been able to.
    trusted_s: float = math.inf
    # The ranks on the store's host, if the store has closed as the job stopped.
    lost: tuple[RankSnapshot, ...] = ()


def _until_the_threshold_s(job: Job, took_s: float) -> float:
    """When a wait, or the stillness of the ranks that are in no op, will next have lasted long enough."""
    waited_s, still_s, limit_s = 0.0, math.inf, job.limits.still_limit_s
    for rank in job.ranks:
        unheard_s = rank.data_age_s or 0.0
        if not may_be_awaited(rank):
            waited_s = max(waited_s, (rank.quiet_s or 0.0) + unheard_s)
        elif rank.idle_s is not None:
            # Until its node has confirmed it, the threshold is always just ahead.
            ahead_s = limit_s - 0.01 if rank.idle_s < limit_s else math.inf
            still_s = min(still_s, rank.idle_s + unheard_s, ahead_s)
    until_waited_s, until_still_s = job.limits.stall_s - waited_s, limit_s - still_s
    if until_waited_s <= 0 or until_still_s < until_waited_s + took_s + 1:
        return max(until_waited_s, until_still_s)
    return until_waited_s


class ReportMerger:
    """Holds the latest merge, what it cost, and when the next one must begin."""

    def __init__(self, liveness: NodeLiveness, clock: Callable[[], float]) -> None:
        self.liveness = liveness
        self._clock = clock
        self._latest: Merged | None = None
        self._read_at = self._ended_at = self._took_s = 0.0
        self._threshold_at = math.inf

    def is_troubled(self, update: Update) -> bool:
        return update.troubled or any(beat.troubled and not beat.left for beat in self.liveness.beats)

    def read(self, board: Board, own: Job, period_s: float) -> None:
        self._read_at = now = self._clock()
        if now >= self._threshold_at:
            self.liveness.due_at = now
        self.liveness.read(board, own, period_s, now)

    def merge(
        self, update: Update, periods: Periods, reach: Reach, *, leading: bool, at_once: bool
    ) -> Merged:
        began, troubled, latest = self._clock(), self.is_troubled(update), self._latest
        if latest and not at_once and (latest.verdict is not None) == leading:
            # A large job's merge takes a while, and must not delay the reports.
            if troubled and self.liveness.has_backlog and began - self._ended_at < _LONGEST_BACKLOG_S:
                return latest._replace(awaited=True)
            if not self._is_due(latest, troubled, began):
                return latest
        own, beats = update.report.job, self.liveness.beats
        sightings, awaited = self.liveness.look(own, troubled, periods, reach.trusted_s, began)
        job = _joined(update.report, sightings, reach, unread=len(sightings) < len(beats))
        verdict = diagnose(job, stragglers=not troubled) if leading else None
        # Where ranks have just moved, a report that seems to hold may be a moment behind.
        if verdict and verdict.stalls and verdict.kind is not VerdictKind.CRASHED:
            awaited |= self.liveness.may_be_behind(own, began)
        # A launcher takes its store along when one of its ranks fails, and that node may yet post here.
        awaited |= _is_inferred(job, reach) and any(rank.ending for rank in own.ranks)
        has_stacks = all(beat.left or (beat.stacks and beat.age_s < 3) for beat in beats)
        has_stacks &= not (awaited or self.liveness.has_backlog)
        until_s = _until_the_threshold_s(job, self._took_s) if troubled else 0.0
        at, earlier = began + until_s + _BEAT_LAG_S if until_s > 0 else math.inf, self._threshold_at
        # A beat is of unknown age when it is first read, so the earliest of like estimates is the best.
        self._threshold_at = earlier if began < earlier < at < earlier + 2 * periods.alert_s else at
        self._ended_at = self._clock()
        self._took_s = self._ended_at - began
        self._latest = Merged(job, verdict, sightings, reach.lost, awaited, has_stacks, self._took_s)
        return self._latest

    def _is_due(self, latest: Merged, troubled: bool, now: float) -> bool:
        rested_s = now - self._ended_at
        if not troubled:
            was_calm = not (latest.awaited or (latest.verdict and latest.verdict.stalls))
            return not was_calm or rested_s >= max(_CALM_EVERY_S, 20 * self._took_s)
        # None begins that would still run at the threshold.
        if now + 1.5 * self._took_s > self._threshold_at:
            return self._read_at >= self._threshold_at
        undecided = latest.awaited or (latest.verdict and latest.verdict.kind is VerdictKind.HEALTHY)
        return bool(undecided) or rested_s >= 4 * self._took_s


def _is_inferred(job: Job, reach: Reach) -> bool:
    """Whether the job has ranks that are only taken for lost, with no report of their node's."""
    lost = set(map(id, reach.lost))
    return bool(lost) and any(id(rank) in lost for rank in job.ranks)


def _joined(own: NodeReport, sightings: Sequence[Sighting], reach: Reach, unread: bool) -> Job:
    """Returns the job that the reports add up to.

    `unread` says that some node posts on the board, and yet has no report that can be used.
    """
    ranks = {rank.rank: rank for rank in reach.lost}
    for peer, report, _ in sorted(sightings, key=lambda sighting: not sighting.peer.lost):
        ranks |= {rank.rank: rank for rank in as_seen(report, peer)}
    ranks |= {rank.rank: rank for rank in own.job.ranks}
    job = replace(own.job, ranks=tuple(ranks[number] for number in sorted(ranks)))
    reports = [own, *(sighting.report for sighting in sightings)]
    # After an op has finished, a node that never posted must be running without fr-otel.
    hidden = any(r.status is Status.DONE and r.seq for rank in own.job.ranks for r in rank.records)
    hidden |= unread or reach.trusted_s < 0 or any(report.incomplete for report in reports)
    lacks_ranks = len(ranks) < (job.world_size or 0)
    out_of_sight = lacks_ranks and (hidden or not (reach.all_nodes or shows_sharing(reports)))
    return replace(job, partial=out_of_sight or _is_inferred(job, reach))
