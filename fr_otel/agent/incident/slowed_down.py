"""The one line, and the gauge, of a job that has become slower than it was."""

import math
from collections.abc import Iterator

from fr_otel import stderr
from fr_otel.agent.incident.findings import Findings
from fr_otel.catalog import timing
from fr_otel.catalog.metric import Sample
from fr_otel.messages import step_time_words
from fr_otel.messages.verdict_words import slower
from fr_otel.model.snapshot import Job
from fr_otel.performance.slowdown import LASTS_THRESHOLDS, at_its_source, slowdowns_in


class SlowedDown:
    """Holds the slowdown that was told last. Ticks update it, and only the node of rank 0 tells."""

    def __init__(self) -> None:
        self._labels: tuple[str, ...] = ()
        # When it began, in seconds since 1970; 0 once it is over.
        self._since_s = 0.0
        self._straggled_at = -math.inf

    def consider(self, own: Job, findings: Findings, now: float, wall_s: float) -> None:
        if not any(rank.rank == 0 for rank in own.ranks):
            return
        ranks = slowdowns_in(findings.job)
        found = [one for one in ranks if one]
        # A straggler has a message and an alert of its own, and its steps take a while to be forgotten.
        if findings.verdict.lags:
            self._straggled_at = now
        explained = now - self._straggled_at < LASTS_THRESHOLDS * own.limits.stall_s
        if not found:
            self._since_s = 0.0
        elif len(found) == len(ranks) and not (self._since_s or explained):
            slowdown = at_its_source(found)
            step = "" if slowdown.since_step is None else str(slowdown.since_step)
            words = step_time_words.what_grew(slowdown), step_time_words.advice(slowdown)
            self._labels = slowdown.grew.part.value, step, *words
            self._since_s = wall_s - slowdown.lasted_s
            stderr.say(*slower(own, slowdown).lines())

    def samples(self) -> Iterator[Sample]:
        if self._labels:
            yield Sample(timing.SLOWED_DOWN, self._labels, self._since_s)
