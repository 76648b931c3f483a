"""A node's samples as they are pushed, with zeros for the gauges that have vanished."""

from collections.abc import Sequence
from typing import NamedTuple

from fr_otel.catalog.metric import Metric, Sample

# A pushed series gets no staleness marker, and would keep its last value for minutes.
_ZEROS_FOR_A_VANISHED_GAUGE = 3


class Reading(NamedTuple):
    """All of a node's samples at one moment."""

    run: str
    attempt: str
    samples: Sequence[Sample]
    start_ns: int
    time_ns: int
    owner: str = ""

    @property
    def labels(self) -> dict[str, str]:
        """Returns the labels of every sample. A job with no owner has no such label."""
        return {"run": self.run, "attempt": self.attempt} | ({"owner": self.owner} if self.owner else {})


class Vanished:
    """Holds the gauges that a receiver may have, each with the number of zeros that it is still owed."""

    def __init__(self) -> None:
        self._left: dict[tuple[Metric, tuple[str, ...]], int] = {}

    def fill(self, reading: Reading) -> Reading:
        """Adds a zero for each of them that this reading lacks."""
        present = _gauges(reading)
        zeros = (Sample(*key, 0) for key in self._left if key not in present)
        return reading._replace(samples=[*reading.samples, *zeros])

    def note(self, reading: Reading, delivered: bool) -> None:
        """Notes a push that may have arrived. Only one that surely did uses up a zero."""
        if delivered:
            self._left = {key: left - 1 for key, left in self._left.items() if left > 1}
        self._left |= dict.fromkeys(_gauges(reading), _ZEROS_FOR_A_VANISHED_GAUGE)


def _gauges(reading: Reading) -> set[tuple[Metric, tuple[str, ...]]]:
    return {(s.metric, s.labels) for s in reading.samples if s.metric.kind == "gauge"}
