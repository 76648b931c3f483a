"""A node's usual step as gauges, so that runs can be compared in Prometheus."""

from collections.abc import Iterator

from fr_otel.catalog import timing
from fr_otel.catalog.metric import Sample
from fr_otel.model.step_time import StepPart, StepTime

_MOST_SERIES = 64


class UsualStepGauges:
    """Holds the ops that have had a series. One that drops out reads 0, or its last value would stand."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._ops: dict[tuple[str, str, str], None] = {}

    def samples(self, step: StepTime | None) -> Iterator[Sample]:
        if step is None:
            return
        yield Sample(timing.USUAL_STEP, (self._agent,), step.seconds)
        if step.input_s is None or step.compute_s is None:
            return
        now = {(op.group, op.op, op.line): op.seconds for op in step.ops}
        self._ops = dict.fromkeys([*now, *(key for key in self._ops if key not in now)][:_MOST_SERIES])
        parts = [(StepPart.COMPUTE, ("",) * 3, step.compute_s), (StepPart.INPUT, ("",) * 3, step.input_s)]
        parts += [(StepPart.COLLECTIVE, key, now.get(key, 0.0)) for key in self._ops]
        for part, key, seconds in parts:
            yield Sample(timing.USUAL_STEP_PART, (self._agent, part.value, *key), seconds)
