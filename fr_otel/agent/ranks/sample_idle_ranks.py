"""Looks closely at ranks that stand still: the kernel's counts, their children, their source."""

from collections.abc import Collection
from typing import NamedTuple

from fr_otel.agent.loop import Loop
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.silent_ranks import spy_on
from fr_otel.agent.ranks.source_blocks import blocks_around
from fr_otel.agent.ranks.standstill import Surroundings
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.diagnosis.stacks import waits_for_a_child
from fr_otel.diagnosis.walks import reach
from fr_otel.host import processes
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Child

_USAGE_EVERY_S = 1.0
_MOST_CHILDREN = 8
_LONGEST_DELAY_S = 6.0


class _Subject(NamedTuple):
    pid: int
    thread: int
    stack: tuple[Frame, ...]
    children: list[int]
    earlier: tuple[Child, ...]
    since_s: float


def _child(pid: int, subject: _Subject, outside: Outside) -> Child:
    found = outside.call(spy_on, pid)
    stack = () if isinstance(found, str) else found
    same = next((child for child in subject.earlier if child.pid == pid and child.stack == stack), None)
    unchanged_s = (same.stack_unchanged_s or 0.0) + subject.since_s if same else 0.0
    return Child(
        pid,
        outside.call(processes.name_of, pid),
        stack,
        unchanged_s,
        outside.call(processes.kernel_view, pid, pid),
    )


def _surroundings(subject: _Subject, outside: Outside) -> Surroundings:
    # The newest come first: a loader's workers are made anew for each epoch.
    pids = sorted(subject.children, reverse=True)[:_MOST_CHILDREN] if waits_for_a_child(subject.stack) else []
    children = tuple(_child(pid, subject, outside) for pid in pids)
    kernel = outside.call(processes.kernel_view, subject.pid, subject.thread)
    return Surroundings(subject.stack, outside.call(blocks_around, subject.stack), kernel, children)


class CloseLook:
    """Holds when each look is next due. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, stall_s: float) -> None:
        self._loop = loop
        self._outside = loop.outside
        self._after_s = max(1.0, stall_s / 3)
        self._every_s = min(10.0, max(1.0, stall_s / 4))
        self._stall_s = stall_s
        self._counted_at = 0.0
        # By rank: when the last look ended, or None while one is under way.
        self._looked_at: dict[int, float | None] = {}
        # When the last look that has ended began.
        self._seen_at: dict[int, float] = {}

    def look(self, trackers: Collection[RankTracker], now: float) -> None:
        if now - self._counted_at < _USAGE_EVERY_S:
            return
        self._counted_at = now
        still = [t for t in trackers if t.process and now - t.progress_at >= _USAGE_EVERY_S]
        children = self._outside.call(processes.children_by_parent) if still else {}
        for tracker in trackers:
            pid = tracker.hello.pid
            own = children.get(pid, [])
            # A shell does nothing itself while its command works.
            below = list(reach(children, own))
            tracker.standstill.activity.see_usage(
                self._outside.call(processes.usage, pid, tracker.standstill.thread, below)
                if tracker in still
                else None,
                tracker.latest_stack,
                now,
            )
            looked_at = self._looked_at.get(tracker.rank, 0.0)
            since_s = 0.0 if looked_at is None else now - looked_at
            if tracker in still and now - tracker.progress_at >= self._after_s and since_s >= self._every_s:
                self._look_at(tracker, own, since_s)

    def is_behind(self, trackers: Collection[RankTracker], now: float) -> bool:
        """Whether a rank at the threshold has yet to be looked at, as with a short one or on a busy host."""
        return any(
            0 < now - tracker.progress_at - self._stall_s + 0.5 < _LONGEST_DELAY_S
            and (
                self._seen_at.get(tracker.rank, 0.0) < tracker.progress_at
                or not tracker.standstill.activity.is_known
            )
            for tracker in trackers
            if tracker.process
        )

    def _look_at(self, tracker: RankTracker, children: list[int], since_s: float) -> None:
        def keep(found: Surroundings | None) -> None:
            self._looked_at[tracker.rank] = self._outside.now()
            self._seen_at[tracker.rank] = began_at if subject.stack else 0.0
            tracker.standstill.surroundings = found or tracker.standstill.surroundings

        earlier, began_at = tracker.standstill.surroundings.children, self._outside.now()
        subject = _Subject(
            tracker.hello.pid, tracker.standstill.thread, tracker.latest_stack, children, earlier, since_s
        )
        self._looked_at[tracker.rank] = None
        self._loop.in_background(lambda: _surroundings(subject, self._outside), keep)
