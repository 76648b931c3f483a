"""Samples the ranks that show no progress: what they use, their children, and their source."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from fr_otel.agent.loop import Loop
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.movement import Movement, Signs, sample_after_s, sample_every_s
from fr_otel.agent.ranks.source_blocks import blocks_around
from fr_otel.agent.ranks.standstill import Surroundings
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.diagnosis.stacks import waits_for_a_child
from fr_otel.host import processes
from fr_otel.host.ports import listening_threads
from fr_otel.host.usage import ENDED, Usage, usage
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Child, Listening
from fr_otel.sources.stacks.spy import spy_on

_MOST_CHILDREN = 8
_LONGEST_DELAY_S = 6.0


class _Subject(NamedTuple):
    pid: int
    thread: int
    stack: tuple[Frame, ...]
    children: list[int]
    earlier: tuple[Child, ...]
    since_s: float
    # Empty once the rank has taken a step, since it is then no server.
    python_threads: tuple[int, ...]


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
    blocks = outside.call(blocks_around, subject.stack)
    return Surroundings(subject.stack, blocks, kernel, children, _listening(subject, outside))


def _listening(subject: _Subject, outside: Outside) -> Listening | None:
    found = subject.python_threads and outside.call(listening_threads, subject.pid, subject.python_threads)
    if not found:
        return None
    return Listening.TRAINING_THREAD if subject.thread in found else Listening.ANOTHER_THREAD


def _signs(tracker: RankTracker, now: float) -> Signs:
    signs = tracker.standstill.signs._replace(op_at=tracker.progress_at)
    if tracker.process is None:
        # The agent runs inside the rank, where its own short-lived threads read /proc.
        signs = signs._replace(own_threads=(*signs.own_threads, ENDED))
    if tracker.unheard:
        # What its hook last said is not where it is now, nor what its GPU does.
        stack = tracker.stack_from_outside
        signs = signs._replace(stack=stack, gpu_behind_since=None)
        if not tracker.records_current(now):
            return signs
    # An unfinished op on a GPU holds up that GPU, also where the hook cannot ask it.
    ages = [r.age_s or 0.0 for r, group in tracker.open if not group.idle and r.backend not in ("gloo", "")]
    if ages and signs.gpu_behind_since is None:
        return signs._replace(gpu_behind_since=tracker.reported_at - max(ages))
    return signs


class IdleSampler:
    """Holds when each process is next sampled and looked at. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, stall_s: float) -> None:
        self._loop = loop
        self._outside = loop.outside
        self._after_s = max(1.0, stall_s / 3)
        self._every_s = min(10.0, max(1.0, stall_s / 4))
        self._stall_s = stall_s
        # By pid; infinite while a sample is being taken.
        self._due_at: dict[int, float] = {}
        # By rank: when the last look ended, or None while one is under way.
        self._looked_at: dict[int, float | None] = {}
        # When the last look that has ended began.
        self._seen_at: dict[int, float] = {}

    def look(self, trackers: Collection[RankTracker], now: float) -> None:
        for tracker in trackers:
            standstill = tracker.standstill
            # Another thread may issue ops while the training thread is stuck.
            quiet_s = now - min(tracker.progress_at, standstill.stack_changed_at)
            if max(quiet_s, tracker.waited_s) < sample_after_s(self._stall_s):
                standstill.movement.see_training(tracker.progress_at)
                continue
            self.sample(tracker.hello.pid, standstill.movement, partial(_signs, tracker, now), now)
            looked_at = self._looked_at.get(tracker.rank, 0.0)
            since_s = 0.0 if looked_at is None else now - looked_at
            still_s = now - min(tracker.progress_at, standstill.movement.moved_at)
            if still_s >= self._after_s and since_s >= self._every_s:
                self._look_at(tracker, standstill.movement.children, since_s)

    def sample(self, pid: int, movement: Movement, signs: Callable[[], Signs], now: float) -> None:
        def read() -> tuple[Usage | None, float]:
            return self._outside.call(usage, pid, thread), self._outside.now()

        def keep(found: tuple[Usage | None, float] | None) -> None:
            # Ticks come a little early or late.
            self._due_at[pid] = now + 0.9 * sample_every_s(self._stall_s)
            if found:
                movement.see(found[0], signs(), found[1])

        if now >= self._due_at.get(pid, 0.0):
            thread, self._due_at[pid] = signs().thread, math.inf
            self._loop.in_background(read, keep)

    def is_behind(self, trackers: Collection[RankTracker], now: float) -> bool:
        """Whether a rank at the threshold has yet to be looked at, as with a short one or on a busy host."""
        return any(
            0 < now - tracker.progress_at - self._stall_s + 0.5 < _LONGEST_DELAY_S
            and (
                self._seen_at.get(tracker.rank, 0.0) < tracker.progress_at
                or tracker.standstill.movement.thread_state is None
            )
            for tracker in trackers
            if tracker.process
        )

    def _look_at(self, tracker: RankTracker, children: list[int], since_s: float) -> None:
        def keep(found: Surroundings | None) -> None:
            self._looked_at[tracker.rank] = self._outside.now()
            self._seen_at[tracker.rank] = began_at if subject.stack and not lacks_children else 0.0
            tracker.standstill.surroundings = found or tracker.standstill.surroundings

        earlier, began_at = tracker.standstill.surroundings.children, self._outside.now()
        subject = _Subject(
            tracker.hello.pid,
            tracker.standstill.signs.thread,
            tracker.latest_stack,
            children,
            earlier,
            since_s,
            tracker.standstill.signs.python_threads if tracker.op_log.context.step is None else (),
        )
        # Only a sample shows its children, and on a crowded host the first can take seconds.
        lacks_children = waits_for_a_child(subject.stack) and not tracker.standstill.movement.is_sampled
        self._looked_at[tracker.rank] = None
        self._loop.in_background(lambda: _surroundings(subject, self._outside), keep)
