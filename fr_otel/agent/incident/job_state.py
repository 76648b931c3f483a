"""The job's state as one gauge, which the alerts, the dashboards and `--prometheus` only pass on.

The state follows the job's log: a hang, a crash or a straggler shows once it has been told, and until it
has cleared.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fr_otel.agent.cluster.posts import Culprit, Told, located
from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Sample
from fr_otel.catalog.state import JobState
from fr_otel.diagnosis.indexed_job import DEAD, is_starting
from fr_otel.export.metrics.open_ops import label
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import OutOfStep, Verdict, VerdictKind
from fr_otel.text import rank_ranges

_WAITS = (JobState.PAUSED, JobState.STALLED, JobState.KILLED)
# An incident that is found is told within this time. Until then the last state stands.
_TELLING_S = 15.0
# A series that no longer holds is served as 0 for as long as an alert looks back for it.
_ZERO_S = 600.0
_MOST_ZEROS = 64
# Mimir refuses label values beyond 2,048 bytes.
_LONGEST_RANKS = 1000


class _Standing(NamedTuple):
    state: JobState
    verdict: Verdict = Verdict(VerdictKind.HEALTHY)
    step: int | None = None
    culprits: tuple[Culprit, ...] = ()


class JobStateGauges:
    """Holds the job's last state, since when it has held, and the series of the states before it."""

    def __init__(self, agent: str, trace_of: Callable[[Verdict], int | None]) -> None:
        self._agent = agent
        self._trace_of = trace_of
        self._standing = _Standing(JobState.STARTING)
        self._since_s = self._settled_s = 0.0
        # As it was first seen. The ops since then stay wrong, so it holds for the rest of the attempt.
        self._out_of_step: OutOfStep | None = None
        # When each series last held, the latest last.
        self._held_s: dict[tuple[str, ...], float] = {}

    def follow(self, own: Job, verdict: Verdict, told: Told | None, now_s: float) -> None:
        """Updates the state at each tick.

        `own` has this node's ranks, and `now_s` is the node's wall clock.
        """
        before = self._standing.state
        standing = _standing(own, verdict, None if told is None or told.cleared else told, before)
        self._out_of_step = self._out_of_step or verdict.out_of_step
        if self._out_of_step and standing and standing.state in (JobState.RUNNING, JobState.SLOW):
            standing = _Standing(JobState.OUT_OF_STEP)
        if standing is None and now_s - self._settled_s < _TELLING_S:
            return
        self._settled_s = now_s if standing else self._settled_s
        self._standing = standing = standing or _Standing(JobState.UNKNOWN, Verdict(VerdictKind.UNKNOWN))
        if standing.state in _WAITS and before not in _WAITS:
            quiet_s = min((rank.quiet_s or 0.0 for rank in own.ranks), default=0.0)
            self._since_s = now_s - (standing.verdict.waited_s or quiet_s)
        elif not self._since_s or (standing.state is not before and standing.state not in _WAITS):
            self._since_s = now_s

    def samples(self, own: Job, now_s: float) -> Iterator[Sample]:
        holding = list(self._labels())
        earlier = [pair for pair in self._held_s.items() if pair[0] not in holding]
        earlier = [pair for pair in earlier[-_MOST_ZEROS:] if now_s - pair[1] < _ZERO_S]
        self._held_s = dict(earlier) | dict.fromkeys(holding, now_s)
        for labels in self._held_s:
            yield Sample(gauges.JOB_STATE, labels, self._since_s if labels in holding else 0)
        yield from self._ranks(own)
        if ends := [rank.ending.at_ns for rank in own.ranks if rank.ending]:
            yield Sample(gauges.ATTEMPT_END, (self._agent,), min(ends) / 1e9)

    def _labels(self) -> Iterator[tuple[str, ...]]:
        state, verdict, step, culprits = self._standing
        cause, trace_id = verdict.cause, self._trace_of(verdict) if state in _WAITS else None
        about = (
            self._agent,
            state.value,
            verdict.severity.value if verdict.severity and state in _WAITS else "",
            verdict.kind.value,
            *((label(cause.name), cause.domain.value, cause.advice[:300]) if cause else ("", "", "")),
            label(step),
            label(len(verdict.waiting) or None) if state in _WAITS else "",
            f"{trace_id:032x}" if trace_id else "",
        )
        for culprit in culprits[:4] or [(None,) * len(Culprit._fields)]:
            yield (*about, *map(label, culprit))

    def _ranks(self, own: Job) -> Iterator[Sample]:
        verdict = self._standing.verdict
        roles = {role: getattr(verdict, role) for role in gauges.ROLES}
        roles[JobState.OUT_OF_STEP.value] = self._out_of_step and self._out_of_step.ranks
        for role, ranks in roles.items():
            if ranks:
                text = rank_ranges(ranks)
                text = text if len(text) <= _LONGEST_RANKS else text[:_LONGEST_RANKS].rpartition(",")[0]
                yield Sample(gauges.JOB_RANKS, (self._agent, role, text), len(ranks))
        for rank, host, _, place in located(own, verdict.awaited):
            yield Sample(gauges.AWAITED, (str(rank), label(host), label(place)), 1)


def _is_gone(rank: RankSnapshot) -> bool:
    return rank.state in DEAD and not rank.exiting


def _standing(own: Job, verdict: Verdict, told: Told | None, before: JobState) -> _Standing | None:
    """Returns the job's state, or None for a hang or a crash that has yet to be told."""
    if told and told.message.verdict.is_hang_or_crash:
        return _Standing(_of_incident(own, told, before), told.message.verdict, told.step, told.culprits)
    if verdict.is_hang_or_crash:
        return None
    if own.ranks and all(map(_is_gone, own.ranks)):
        well = all(rank.state is RankState.ENDED for rank in own.ranks)
        return _Standing(JobState.ENDED if well else JobState.CANCELLED)
    if any(map(is_starting, own.ranks)) and not verdict.severity:
        return _Standing(JobState.STARTING, verdict)
    if verdict.kind is VerdictKind.PAUSED:
        step = min((rank.step for rank in own.ranks if rank.step is not None), default=None)
        return _Standing(JobState.PAUSED, verdict, step)
    if verdict.kind is VerdictKind.UNKNOWN:
        return _Standing(JobState.UNKNOWN, verdict)
    if told and told.message.verdict.kind is VerdictKind.STRAGGLER:
        return _Standing(JobState.SLOW, told.message.verdict, culprits=told.culprits)
    return _Standing(JobState.RUNNING)


def _of_incident(own: Job, told: Told, before: JobState) -> JobState:
    verdict = told.message.verdict
    # A job that died before any hang was told has crashed, whatever it died of.
    if not verdict.hangs or (told.failed and before not in (JobState.STALLED, JobState.KILLED)):
        return JobState.CRASHED
    stopped = any(rank.state in (RankState.CANCELLED, RankState.CRASHED) for rank in own.ranks)
    # A rank that hangs on its way out has ended already, so only its process is left to go.
    killed_at_exit = not verdict.stalls and all(map(_is_gone, own.ranks)) and told.names_any(own)
    return JobState.KILLED if stopped or killed_at_exit else JobState.STALLED
