"""Finds the usual step among many, and what differs between two steps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from fr_otel.model.step_time import Change, OpTime, StepPart, StepTime

# The ops beyond these, which take the least time, are added up under OTHER.
_MOST_OPS = 16
OTHER = "_other"


def mean_of(steps: Sequence[StepTime]) -> StepTime:
    """Returns the mean step, which has parts only if all the steps do."""
    seconds = fmean(step.seconds for step in steps)
    inputs = [step.input_s for step in steps if step.input_s is not None]
    if len(inputs) < len(steps):
        return StepTime(seconds)
    totals: defaultdict[tuple[str, str, str], float] = defaultdict(float)
    for step in steps:
        for op in step.ops:
            totals[op.group, op.op, op.line] += op.seconds / len(steps)
    rest_s = totals.pop((OTHER, OTHER, ""), 0.0)
    ops = sorted((OpTime(*key, took_s) for key, took_s in totals.items()), key=lambda op: -op.seconds)
    rest_s += sum(op.seconds for op in ops[_MOST_OPS:])
    rest = [OpTime(OTHER, OTHER, "", rest_s)] if rest_s else []
    traffic_bytes = fmean(step.traffic_bytes for step in steps)
    return StepTime(seconds, fmean(inputs), (*ops[:_MOST_OPS], *rest), traffic_bytes)


def usual_of(steps: Iterable[StepTime]) -> StepTime:
    """Returns the mean of the middle half, which leaves out checkpoints, evaluations and hiccups."""
    ordered = sorted(steps, key=lambda step: step.seconds)
    cut = (len(ordered) + 1) // 4
    return mean_of(ordered[cut : len(ordered) - cut])


def changes(before: StepTime, after: StepTime) -> list[Change]:
    """Lists each part's change, the largest first, up or down. Empty unless both steps have parts."""
    if before.compute_s is None or after.compute_s is None:
        return []
    found = [
        Change(StepPart.COMPUTE, before.compute_s, after.compute_s),
        Change(StepPart.INPUT, before.input_s or 0.0, after.input_s or 0.0),
    ]
    kinds: defaultdict[tuple[str, str], tuple[dict[str, float], ...]] = defaultdict(lambda: ({}, {}))
    for side, step in enumerate((before, after)):
        for op in step.ops:
            kinds[op.group, op.op][side][op.line] = op.seconds
    for kind, (old, new) in kinds.items():
        for line in sorted(old.keys() & new.keys()):
            found.append(Change(StepPart.COLLECTIVE, old.pop(line), new.pop(line), *kind, line))
        # An edit of the script moves lines, so those that only one side has are taken together.
        if old or new:
            first, *others = new or old
            line = "" if others else first
            found.append(Change(StepPart.COLLECTIVE, sum(old.values()), sum(new.values()), *kind, line))
    return sorted(found, key=lambda change: -abs(change.growth_s))
