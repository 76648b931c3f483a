"""The metrics of what the log was told: the open incident, and how many there have been."""

from collections import Counter
from collections.abc import Iterator

from fr_otel.agent.cluster.posts import Told
from fr_otel.catalog import activity, state
from fr_otel.catalog.metric import Sample
from fr_otel.export.metrics.open_ops import label
from fr_otel.model.verdict import Cause, Verdict


def _labels(verdict: Verdict) -> tuple[str, str, str]:
    cause = verdict.cause or Cause()
    return verdict.kind.value, label(cause.name), cause.domain.value


class IncidentMetrics:
    """Holds this agent's count of incidents."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._counts: Counter[tuple[str, str, str]] = Counter()

    def count(self, verdict: Verdict) -> None:
        self._counts[_labels(verdict)] += 1

    def samples(self, told: Told | None, whole: bool) -> Iterator[Sample]:
        agent, verdict = self._agent, told.message.verdict if told and not told.cleared else None
        yield Sample(state.WHOLE_JOB, (agent,), int(whole))
        yield from (Sample(activity.INCIDENTS, (agent, *labels), n) for labels, n in self._counts.items())
        if told and verdict:
            yield Sample(state.CAUSE, (agent, *_labels(verdict), (verdict.cause or Cause()).advice[:300]), 1)
            for rank, *words in {culprit.rank: culprit for culprit in told.culprits[:4]}.values():
                yield Sample(state.CULPRIT_INFO, (agent, str(rank), *map(label, words)), 1)
