"""What one tick has found: this node's own verdict, weighed against the other nodes' and what was told."""

from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.cluster.exchange import View
from fr_otel.agent.cluster.other_nodes import OtherNodes
from fr_otel.agent.failures import Failures
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.recurrence import with_recurrence
from fr_otel.model.lost_time import LostTime
from fr_otel.model.record import Kind, Status
from fr_otel.model.recurrence import FailedAttempt
from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind

UNDIAGNOSED = Verdict(VerdictKind.UNKNOWN, Confidence.INFERRED, reason="fr-otel's own diagnosis has failed")


class Findings(NamedTuple):
    # The verdict on this node's ranks alone.
    local: Verdict
    # As much of the job as this agent sees, and the best verdict that it knows.
    job: Job
    verdict: Verdict
    # This agent is the one to tell the job's log.
    speaks: bool
    # A report that may change the verdict is about to come.
    awaited: bool = False
    # The verdict is that of a leader that sees the whole job.
    heard: bool = False
    # The verdict is the one that was told, since what shows now says less.
    remembered: bool = False
    # How long the verdict took to make. A large job's is not made again within that time.
    took_s: float = 0.0

    @property
    def covers_the_job(self) -> bool:
        return self.heard or not self.job.partial


class Finder:
    """Holds what the last healthy verdict rested on, and the earlier failures, which the node sets."""

    def __init__(self, others: OtherNodes, failures: Failures) -> None:
        self.history: tuple[FailedAttempt, ...] = ()
        self._others = others
        self._failures = failures
        self._found_healthy: object = None
        self._lost_time: LostTime | None = None

    def find(self, job: Job, told: Verdict | None, now: float, now_ns: int = 0) -> Findings:
        local = UNDIAGNOSED
        with self._failures.guard("diagnose"):
            # Most of a healthy job's diagnosis is about stragglers, and the paces change only with a dump.
            basis = [(rank.state, rank.excuse, rank.pace) for rank in job.ranks]
            local = diagnose(job, stragglers=basis != self._found_healthy)
            if basis == self._found_healthy and local.kind is VerdictKind.HEALTHY:
                local = replace(local, lost_time=self._lost_time)
            local = with_recurrence(job, local, self.history, now_ns)
            self._lost_time = local.lost_time
            self._found_healthy = basis if local.kind is VerdictKind.HEALTHY else None
        found = Findings(local, job, local, True)
        with self._failures.guard("diagnose"):
            # Once its last post is made, a node has only its own ranks' exits to judge.
            exits = self._others.over and any(rank.exiting for rank in job.ranks)
            if job.partial and self._others.is_in_reach(now) and not exits:
                found = _with_other_nodes(job, local, self._others.view)
                if found.speaks:
                    found = found._replace(
                        verdict=with_recurrence(found.job, found.verdict, self.history, now_ns)
                    )
                # The others' reports may be from before the last steps. If they do hang, they will say so.
                if not told and found.verdict.hangs and _has_ended_well(job) and found.verdict.stalls:
                    found = Findings(local, job, local, False)
            if told and told.is_incident and not told.lags and _says_less(found, job, told):
                found = found._replace(verdict=told, remembered=True)
        return found


def has_gone_on(job: Job, told: Verdict) -> bool:
    """Whether the ranks that a told stall was waiting for have since finished its collective."""
    if not (told.hangs and told.stalls and told.stalls[0].record.kind is Kind.COLLECTIVE):
        return False
    stall = told.stalls[0]
    absent = set(stall.absent)
    arrived = [
        any(
            r.group == stall.record.group and r.seq >= stall.record.seq > 0 and r.status is Status.DONE
            for r in rank.records
        )
        for rank in job.ranks
        if rank.rank in absent
    ]
    return bool(arrived) and all(arrived)


def _has_ended_well(job: Job) -> bool:
    return all(rank.state is RankState.ENDED for rank in job.ranks)


def _with_other_nodes(job: Job, local: Verdict, view: View | None) -> Findings:
    merged = view and view.merged
    if view and merged and merged.verdict and view.leading:
        # The merged job lags a moment behind this node.
        seen = {rank.rank: (rank.state, rank.ending) for rank in merged.job.ranks if rank.ending}
        behind = any(seen.get(rank.rank) != (rank.state, rank.ending) for rank in job.ranks if rank.ending)
        return Findings(
            local, merged.job, merged.verdict, True, merged.awaited or behind, took_s=merged.took_s
        )
    theirs = view and view.leader_state.verdict
    # The leader's verdict lags, which matters only for a rank's end. Of a wait it knows more.
    knows_more = theirs and view and view.leader_state.whole and theirs.stalls and local.hangs
    if (
        view
        and theirs
        and (theirs.culprits or knows_more or not local.culprits)
        and not (theirs.hangs and _has_ended_well(job))
    ):
        return Findings(local, merged.job if merged else job, theirs, False, heard=view.leader_state.whole)
    return Findings(local, job, local, False)


def _says_less(found: Findings, own: Job, told: Verdict) -> bool:
    """Whether the new findings only know less than what was told.

    A hang does not clear, or change its culprit, because the job is killed or ranks go out of sight.
    """
    verdict = found.verdict
    if (verdict.is_incident and verdict.culprits and not (told.culprits or told.outsiders)) or has_gone_on(
        found.job, told
    ):
        return False
    if told.hangs and told.culprits and verdict.kind is VerdictKind.UNKNOWN and verdict.stalls:
        return True
    ranks = {rank.rank: rank for rank in (*found.job.ranks, *own.ranks)}
    endings = [rank.ending for rank in ranks.values() if rank.ending and rank.state is not RankState.ENDED]
    named = [ranks[number] for number in told.culprits if number in ranks]
    # A rank that was killed on its way out has no exit status.
    killed_at_exit = any(r.ending and r.ending.exit_code is None and not r.exiting for r in named)
    if told.hangs and (endings or (killed_at_exit and not told.stalls)):
        raised = verdict.kind is VerdictKind.CRASHED and any(r.ending and r.ending.exception for r in named)
        return not (raised and verdict.culprits == told.culprits)
    moves = any(not rank.ending and (rank.quiet_s or 0) < own.limits.stall_s / 2 for rank in own.ranks)
    return found.speaks and found.job.partial and not (moves or _has_ended_well(own))
