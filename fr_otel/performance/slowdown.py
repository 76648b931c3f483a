"""Watches whether a job's steps have become longer than they were, and what its usual step is."""

from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from fr_otel.model.snapshot import Job
from fr_otel.model.step_time import Change, Slowdown, StepPart, StepTime
from fr_otel.performance.step_times import changes, usual_of
from fr_otel.recorder.step_log import rarity

# A slowdown must last for this many stall thresholds, and for so many stretches of so many steps.
LASTS_THRESHOLDS = 2
_STRETCHES, _STRETCH_STEPS = 5, 5
# It begins below a quarter, so that noise does not hide a rise of a quarter.
_BEGINS, _ENDS = 1.2, 1.1
_FEWEST_EARLIER = 2
_MOST_KEPT = 64
# With marks only some steps are timed. After this many that are not, the timing has stopped.
_MOST_UNTIMED = 50


class _Stretch(NamedTuple):
    first_step: int
    lasted_s: float
    usual: StepTime


class _Sample:
    """Holds a bounded, even sample of all that it was given."""

    def __init__(self) -> None:
        self.kept: dict[int, StepTime] = {}
        self.count = self._level = 0

    def add(self, step: StepTime) -> bool:
        """Offers a step to the sample, and returns whether it was taken."""
        self.count += 1
        if rarity(self.count) < self._level:
            return False
        self.kept[self.count] = step
        if len(self.kept) > _MOST_KEPT:
            self._level += 1
            self.kept = {n: one for n, one in self.kept.items() if rarity(n) >= self._level}
        return True


class StepWatch:
    """Holds samples of one rank's steps, and its slowdown. The rank's StepLog gives it each step."""

    def __init__(self, stall_s: float) -> None:
        self._stretch_s = LASTS_THRESHOLDS * stall_s / _STRETCHES
        self._start_over(timed=False, inferred=False)

    def _start_over(self, timed: bool, inferred: bool) -> None:
        self.slowdown: Slowdown | None = None
        self._timed, self._inferred, self._untimed = timed, inferred, 0
        self._all, self._earlier = _Sample(), _Sample()
        self._usual: StepTime | None = None
        self._latest: deque[_Stretch] = deque()
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._stretch, self._first_step, self._steps, self._lasted_s = _Sample(), 0, 0, 0.0

    @property
    def usual(self) -> StepTime | None:
        """The usual step of the whole attempt."""
        if self._usual is None and self._all.kept:
            self._usual = usual_of(self._all.kept.values())
        return self._usual

    def add(self, number: int, inferred: bool, step: StepTime) -> None:
        """Takes a step. Timed steps are kept apart, since a host that runs ahead has other times."""
        timed = step.input_s is not None
        self._untimed = 0 if timed else self._untimed + 1
        if inferred != self._inferred or (timed != self._timed and not 0 < self._untimed <= _MOST_UNTIMED):
            self._start_over(timed, inferred)
        self._first_step = self._first_step if self._steps else number
        self._steps += 1
        self._lasted_s += step.seconds
        if timed != self._timed:
            return
        if self._all.add(step):
            self._usual = None
        self._stretch.add(step)
        if self._steps >= _STRETCH_STEPS and self._lasted_s >= self._stretch_s:
            usual = usual_of(self._stretch.kept.values())
            self._latest.append(_Stretch(self._first_step, self._lasted_s, usual))
            self._begin_stretch()
            self._judge()

    def _judge(self) -> None:
        latest = self._latest
        if len(latest) > _STRETCHES:
            oldest = latest.popleft()
            # Slow steps never become the norm.
            if not self.slowdown:
                self._earlier.add(oldest.usual)
        if self._earlier.count < _FEWEST_EARLIER:
            return
        before = usual_of(self._earlier.kept.values())
        ratios = [stretch.usual.seconds / before.seconds for stretch in latest]
        if self.slowdown:
            self.slowdown = self.slowdown if median(ratios) >= _ENDS else None
        elif min(ratios) >= _ENDS and median(ratios) >= _BEGINS:
            after = usual_of(stretch.usual for stretch in latest)
            if _does_more_work(before, after):
                self._earlier = _Sample()
            # Without an optimizer, a loop with other ops may as well be an evaluation.
            elif not self._inferred or (self._timed and _kinds(before) == _kinds(after)):
                unknown = Change(StepPart.UNKNOWN, before.seconds, after.seconds)
                halfway_s = (before.seconds + after.seconds) / 2
                first = next(stretch for stretch in latest if stretch.usual.seconds >= halfway_s)
                self.slowdown = Slowdown(
                    before.seconds,
                    after.seconds,
                    None if self._inferred else first.first_step,
                    sum(stretch.lasted_s for stretch in latest),
                    max(changes(before, after), key=lambda change: change.growth_s, default=unknown),
                )


def _does_more_work(before: StepTime, after: StepTime) -> bool:
    """Returns whether the step has grown as with a larger batch: in its compute and in its traffic."""
    if not (before.compute_s and after.compute_s and before.traffic_bytes):
        return False
    computes_more = _ENDS * after.compute_s / before.compute_s >= after.seconds / before.seconds
    return computes_more and after.traffic_bytes >= _ENDS * before.traffic_bytes


def _kinds(step: StepTime) -> set[tuple[str, ...]]:
    return {(op.group, op.op, op.line) for op in step.ops}


def slowdowns_in(job: Job) -> list[Slowdown | None]:
    """Returns the slowdown, or None, of each rank that is seen to take steps."""
    return [r.pace.slowdown for r in job.ranks if r.pace and (r.pace.steps or r.pace.step_s)]


def at_its_source(slowdowns: Iterable[Slowdown]) -> Slowdown:
    """Chooses the slowdown to name. Longer work comes before the collectives that wait for it."""

    def weight(one: Slowdown) -> tuple[bool, float]:
        return one.grew.part in (StepPart.COMPUTE, StepPart.INPUT), one.grew.growth_s

    return max(slowdowns, key=weight)
