"""The metrics of what the log was told: the open incident, and what incidents have cost."""

from collections import Counter
from collections.abc import Iterator

from fr_otel.agent.cluster.posts import Told
from fr_otel.catalog import activity, state
from fr_otel.catalog.metric import Sample
from fr_otel.export.metrics.open_ops import label
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Cause, Verdict


def _labels(verdict: Verdict) -> tuple[str, str, str]:
    cause = verdict.cause or Cause()
    return verdict.kind.value, label(cause.name), cause.domain.value


class IncidentMetrics:
    """Holds this agent's count of incidents, and how long its ranks have hung."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._earlier_s = self._current_s = 0.0

    def count(self, verdict: Verdict) -> None:
        self._counts[_labels(verdict)] += 1

    def samples(self, own: Job, told: Told | None, whole: bool) -> Iterator[Sample]:
        agent, verdict = self._agent, told.message.verdict if told and not told.cleared else None
        if verdict and verdict.hangs:
            still_s = min(((r.idle_s if r.exiting else r.quiet_s) or 0.0 for r in own.ranks), default=0.0)
            self._current_s = max(self._current_s, still_s * len(own.ranks))
        else:
            self._earlier_s, self._current_s = self._earlier_s + self._current_s, 0.0
        yield Sample(state.WHOLE_JOB, (agent,), int(whole))
        yield Sample(activity.HUNG, (agent,), self._earlier_s + self._current_s)
        yield from (Sample(activity.INCIDENTS, (agent, *labels), n) for labels, n in self._counts.items())
        if told and verdict:
            yield Sample(state.CAUSE, (agent, *_labels(verdict), (verdict.cause or Cause()).advice[:300]), 1)
            for rank, *words in {culprit.rank: culprit for culprit in told.culprits[:4]}.values():
                yield Sample(state.CULPRIT_INFO, (agent, str(rank), *map(label, words)), 1)
