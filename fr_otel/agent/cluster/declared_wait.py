"""A wait that a rank has declared runs to its limit, also if that rank goes out of sight."""

from dataclasses import replace

from fr_otel.agent.cluster.merge_reports import Merged
from fr_otel.agent.cluster.posts import LeaderState
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict


class DeclaredWait:
    """Holds the latest verdict on the whole job if it was a declared wait, and when that was first heard.

    Only a view of the whole job renews it, so it cannot feed on itself.
    """

    def __init__(self) -> None:
        self._verdict: Verdict | None = None
        self._heard_at = 0.0

    def hear(self, state: LeaderState, now: float) -> None:
        if state.whole and state.verdict and state.verdict is not self._verdict:
            self._verdict, self._heard_at = state.verdict if state.verdict.excuse else None, now

    def kept_in(self, merged: Merged, own: Job, now: float) -> Merged:
        """Adds the declared wait to the findings, if only a part of the job is seen and it still waits."""
        held, found, passed_s = self._verdict, merged.verdict, now - self._heard_at
        if not (held and held.excuse and found and merged.job.partial) or found.culprits or not found.stalls:
            return merged
        ages = [record.age_s or 0.0 for rank in own.ranks for record in rank.records]
        if passed_s >= held.excuse.remaining_s or passed_s > max(ages, default=0.0):
            return merged
        excuse = replace(held.excuse, remaining_s=held.excuse.remaining_s - passed_s)
        return merged._replace(verdict=replace(held, excuse=excuse, waited_s=found.waited_s))
