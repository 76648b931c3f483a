"""Pure: when one rank last moved, from samples of its process. In doubt, it moves."""

import math
from collections import deque
from collections.abc import Container
from dataclasses import replace
from itertools import chain
from operator import add, sub
from typing import NamedTuple

from fr_otel.agent.ranks.work import Recent, Used, awaited_work, transfers, work_of_helpers
from fr_otel.diagnosis.stacks import in_distributed, is_in_an_op, users_frames, waits_for_a_thread
from fr_otel.host.system_calls import LONG_TIMEOUT_S, Call
from fr_otel.host.usage import ENDED, Counts, Task, Usage
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankSnapshot, ThreadState

_MOST_PLACES = 256
# The hook notices an op up to this long after it was issued.
_OP_LAG_S = 1.0
# Bytes a second by which a thread must add to the process's memory. A loop that only polls leaks far less.
_LEAST_GROWTH = 32e3
# A sleep that has lasted this share of the stall threshold is no pause between two polls.
_LONG_SLEEP = 0.5
_UNREADABLE = "what it does cannot be read"


class Signs(NamedTuple):
    """What the rank's hook has shown by the time of a sample. Times are of the monotonic clock."""

    # The kernel's ids of its training thread, and of fr-otel's own threads.
    thread: int
    own_threads: tuple[int, ...] = ()
    # When any of its threads last issued or finished an op, took a step, and used torch's random generator.
    op_at: float = -math.inf
    step_at: float = -math.inf
    random_at: float = -math.inf
    # The training thread's stack, and when it was last seen to run Python code.
    stack: tuple[Frame, ...] = ()
    ran_python_at: float = -math.inf
    # Since when its GPU has had the same unfinished work.
    gpu_behind_since: float | None = None
    # When it was last heard that its GPU had finished that work and was busy with more.
    gpu_moved_at: float = -math.inf
    # The kernel's ids of the job's own Python threads, as opposed to those of gloo, NCCL or gRPC.
    python_threads: tuple[int, ...] = ()


class _Sample(NamedTuple):
    at: float
    usage: Usage
    signs: Signs
    trainer: Task


def sample_every_s(stall_s: float) -> float:
    return min(2.0, max(0.5, stall_s / 15))


def sample_after_s(stall_s: float) -> float:
    """Returns for how long a rank must show no progress before it is sampled."""
    return min(5.0, max(0.75, stall_s / 6))


class Movement:
    """Holds one rank's recent samples, and when it last moved. The sampler feeds it."""

    def __init__(
        self, stall_s: float, store_port: int | None, began_at: float, other_stores: Container[int] = ()
    ) -> None:
        self.moved_at = began_at
        # What has moved since it last trained, in words.
        self.work = ""
        self.thread_state: ThreadState | None = None
        self._stall_s = stall_s
        # NCCL's monitor asks the job's store something every second, whatever the rank does.
        self.store_port = store_port
        # The ports of the stores of shared groups. The agents talk through all these, which is no movement.
        self._other_stores = other_stores
        self._store_threads: set[int] = set()
        self._of_libraries: frozenset[str] = frozenset()
        self._began_at = began_at
        self._steps = False
        self._trained_share = 1.0
        self._last: _Sample | None = None
        self._thread_moved_at = self._woke_at = self._woke_before_at = self._old_until = -math.inf
        self._usual, self._trained_at = Used({}, {}), began_at
        self._waited_shares: dict[int, float] = {}
        # The start of each interval since it last moved, and what was used in it.
        self._intervals: deque[tuple[float, Used]] = deque()
        self._transferring: frozenset[int] = frozenset()
        self._places: set[tuple[Frame, ...]] = set()
        # The sample from which the growth of its memory is measured.
        self._before_growth: _Sample | None = None

    @property
    def is_sampled(self) -> bool:
        return self._last is not None

    @property
    def children(self) -> list[int]:
        return [task.id for task in self._last.usage.tasks if task.name is not None] if self._last else []

    def still_s(self, now: float) -> float:
        """Returns for how long the rank has not moved.

        Only time that samples cover counts, so that an agent that lags takes no rank for still.
        """
        known_until = self.moved_at + sample_after_s(self._stall_s)
        if self._last and self.thread_state:
            known_until = self._last.at
        return max(0.0, min(now, known_until + 2 * sample_every_s(self._stall_s)) - self.moved_at)

    def added_to(self, snapshot: RankSnapshot, still_s: float) -> RankSnapshot:
        """Adds what moves to a snapshot. `still_s` is without the time in which the rank was suspended."""
        trains = still_s < sample_after_s(self._stall_s) + sample_every_s(self._stall_s)
        working = still_s < self._stall_s if self.work else trains
        work = self.work or ("it takes steps" if self._steps else "it issues other ops")
        unwoken_s = self._last.at - self._woke_at if self._last else 0.0
        work = work if working else self._waits_in()
        return replace(
            snapshot,
            idle_s=still_s,
            working=working,
            work=work,
            thread_state=self.thread_state,
            sleeps_on=self.thread_state is ThreadState.SLEEPING and unwoken_s >= _LONG_SLEEP * self._stall_s,
            peer=self._peer(),
            waits_in_store=self._peer().endswith(f":{self.store_port}"),
        )

    def _peer(self) -> str:
        """The other end of the socket that the training thread waits on."""
        connections = (self._last and self._last.usage.connections) or {}
        names = self._last.trainer.waits_on if self._last else ()
        return next((connections[name].peer for name in names if name in connections), "")

    def _waits_in(self) -> str:
        """What the training thread of a rank that stands still is seen to do, in words."""
        if self._last is None or self.thread_state is None:
            return ""
        if peer := self._peer():
            return f"it waits for {peer}, and no byte moves"
        if self.thread_state is ThreadState.POLLING:
            return "it wakes again and again, but nothing moves"
        return {ThreadState.SLEEPING: "it sleeps", ThreadState.WAITS_FOR_GPU: "it waits for its GPU"}.get(
            self.thread_state, ""
        )

    def see_training(self, at: float) -> None:
        """The rank issues ops and its stack changes, so that it needs no sample."""
        self.moved_at, self.work = max(self.moved_at, at), ""
        self._last = self.thread_state = None

    def see(self, usage: Usage | None, signs: Signs, now: float) -> None:
        tasks = usage.tasks if usage else ()
        trainer = next((task for task in tasks if task.id == signs.thread), next(iter(tasks), None))
        if usage is None or trainer is None:
            # A process that could be read before has just ended.
            if self._last is None:
                self.moved_at, self.work = now, _UNREADABLE
            return
        last, self._last = self._last, _Sample(now, usage, signs, trainer)
        if last is None or now <= last.at:
            self.moved_at, self._woke_at = max(self.moved_at, signs.op_at, signs.step_at), now
            self._take_as_usual(self._last)
            return
        self._add_usual_tasks(self._last)
        used = self._used_between(last, self._last)
        woke = used.tasks.get(trainer.id, Counts()).ran_s > 0
        if woke:
            self._woke_before_at, self._woke_at = self._woke_at, now
        trained_at = max(signs.op_at, signs.step_at)
        # While the training thread does not run, the ops are those of another, such as a heartbeat's.
        if max(last.signs.op_at, last.signs.step_at) < trained_at <= self._woke_at + _OP_LAG_S:
            self.moved_at, self.work = max(self.moved_at, trained_at), ""
            self._steps = signs.step_at > last.signs.step_at
            self.thread_state = ThreadState.WORKING
            self._take_as_usual(self._last)
        else:
            self._weigh(last, self._last, used, woke)

    def _take_as_usual(self, sample: _Sample) -> None:
        """The kernel's totals give each one's average over its life, so training needs no samples."""
        life_s = max(1.0, sample.at - self._began_at)
        # A helper that began just before the last op, such as a saver, was not there while the job trained.
        self._old_until = self.moved_at - min(max(0.3, (self.moved_at - self._began_at) / 4), 300.0)
        self._trained_share = life_s / (life_s + 3 * (sample.at - self.moved_at))
        self._trained_at, self._waited_shares = self.moved_at, {}
        found = (sample.usage.connections or {}).items()
        self._usual = Used(
            {}, {name: (c.sent_bytes / life_s, c.received_bytes / life_s) for name, c in found}
        )
        self._add_usual_tasks(sample)
        self._intervals.clear()
        self._places.clear()
        self._before_growth = sample

    def _add_usual_tasks(self, sample: _Sample) -> None:
        """Notes each task's usual rates.

        An idle thread is missing from the first samples. What has ended can be below zero, by rounding.
        """
        tasks = {
            task.id: self._usual.tasks.get(task.id)
            or Counts(*(max(0.0, count) / task.age_s for count in task.counts))
            for task in sample.usage.tasks
            if sample.at - task.age_s < self._old_until or task.id == ENDED
        }
        self._usual = self._usual._replace(tasks=tasks)
        self._waited_shares = {
            task.id: self._waited_shares.get(task.id, min(0.9, (sample.at - self._trained_at) / task.age_s))
            for task in sample.usage.tasks
        }

    def _used_between(self, last: _Sample, sample: _Sample) -> Used:
        """Returns what was used between two samples.

        A task that is seen for the first time has yet to show that it lasts. A connection has not.
        """
        before = {task.id: task.counts for task in last.usage.tasks}
        tasks = {
            task.id: Counts(*map(sub, task.counts, before[task.id]))
            for task in sample.usage.tasks
            if task.id in before and task.counts != before[task.id]
        }
        connections = {}
        for name, now in (sample.usage.connections or {}).items():
            then = (last.usage.connections or {}).get(name) or now._replace(sent_bytes=0, received_bytes=0)
            # The kernel counts a connection's opening as one byte.
            moved = max(0, now.sent_bytes - max(1, then.sent_bytes)), now.received_bytes - then.received_bytes
            if any(moved) and not (self._is_a_store(now.peer_port) or self._is_a_store(now.local_port)):
                connections[name] = moved
        return Used(tasks, connections)

    def _is_a_store(self, port: int) -> bool:
        return port == self.store_port or port in self._other_stores

    def _note_who_serves(self, usage: Usage, signs: Signs) -> None:
        """Notes the threads that serve a store in this process, and the connections of libraries' threads.

        A thread that runs at this moment shows no connection, so what was seen before still holds.
        """
        threads = [task for task in usage.tasks if task.name is None and signs.python_threads]
        names = self._of_libraries.union(*(task.waits_on for task in threads))
        names = names.difference(*(task.waits_on for task in threads if task.id in signs.python_threads))
        self._of_libraries = names.intersection(usage.connections or ())
        served = {name for name, one in (usage.connections or {}).items() if self._is_a_store(one.local_port)}
        self._store_threads |= {task.id for task in usage.tasks if not served.isdisjoint(task.waits_on)}

    def _recent(self, last: _Sample, sample: _Sample, used: Used, woke: bool) -> Recent:
        self._intervals.append((last.at, used))
        while len(self._intervals) > 1 and self._intervals[0][0] < sample.at - self._stall_s:
            self._intervals.popleft()
        tasks: dict[int, Counts] = {}
        connections: dict[str, tuple[float, float]] = {}
        for _, part in self._intervals:
            for number, counts in part.tasks.items():
                tasks[number] = Counts(*map(add, counts, tasks.get(number, Counts())))
            for name, (sent, received) in part.connections.items():
                earlier = connections.get(name, (0.0, 0.0))
                connections[name] = earlier[0] + sent, earlier[1] + received
        before = self._transferring
        self._transferring = frozenset(
            n for n, c in used.tasks.items() if max(c.read_bytes, c.written_bytes) > 0
        )
        stack, call = sample.signs.stack, sample.trainer.call
        waits_for_helpers = (
            woke or call in (Call.UNKNOWN, Call.POLL, Call.LISTEN) or waits_for_a_thread(stack)
        )
        return Recent(
            sample.usage,
            Used(tasks, connections),
            sample.at - self._intervals[0][0],
            self._stall_s,
            self._usual,
            self._trained_share,
            self._waited_shares,
            sample.trainer,
            waits_for_helpers or in_distributed(stack),
            before & self._transferring,
            self._of_libraries,
        )

    def _weigh(self, last: _Sample, sample: _Sample, used: Used, woke: bool) -> None:
        self._note_who_serves(sample.usage, sample.signs)
        signs, recent = sample.signs, self._recent(last, sample, used, woke)
        # A thread that waits for its GPU, or for other ranks, spins. So does NCCL's proxy beside it.
        in_one_call = signs.ran_python_at <= last.at
        on_gpu = in_one_call and signs.gpu_behind_since is not None and signs.gpu_behind_since <= last.at
        in_an_op = in_one_call and is_in_an_op(signs.stack)
        own = awaited_work(sample.trainer, recent, counts_cpu=not (on_gpu or in_an_op))
        work = f"it {own}" if own else self._other_signs(last, sample, woke and not (on_gpu or in_an_op))
        if work:
            self._thread_moved_at = sample.at
        ours = (sample.trainer.id, *signs.own_threads, *self._store_threads)
        helpers = [task for task in sample.usage.tasks if task.id not in ours]
        of_helpers = () if on_gpu or own else work_of_helpers(helpers, recent)
        if work := next(chain(transfers(helpers, recent), of_helpers), None) or work:
            self.moved_at, self.work = sample.at, work
            self._intervals.clear()

        if on_gpu or in_an_op:
            self.thread_state = ThreadState.WAITS_FOR_GPU if on_gpu else ThreadState.BLOCKED
        elif woke:
            works = self._thread_moved_at > sample.at - self._stall_s / 2
            self.thread_state = ThreadState.WORKING if works else ThreadState.POLLING
        else:
            self.thread_state = (
                ThreadState.SLEEPING if sample.trainer.call is Call.SLEEP else ThreadState.BLOCKED
            )

    def _other_signs(self, last: _Sample, sample: _Sample, runs: bool) -> str | None:
        """Returns words for work that is too light for the kernel's counts to tell it from polling."""
        signs, calls = sample.signs, {last.trainer.call, sample.trainer.call}
        if signs.gpu_moved_at > last.signs.gpu_moved_at:
            return "its GPU computes"
        place = tuple(users_frames(signs.stack))
        # It has to stay, since a loop that polls is now and then seen at one of its other lines.
        if place and signs.stack == last.signs.stack and place not in self._places:
            has_left_one = 0 < len(self._places) < _MOST_PLACES
            self._places.add(place)
            if has_left_one:
                return "it has gone on to another line"
        if not runs:
            return None
        if signs.random_at > last.signs.random_at:
            return "it computes"
        if self._fills_memory(sample):
            return "it fills its memory"
        # A long timeout ends too, but not twice in such a short time.
        is_early = sample.at - self._woke_before_at < LONG_TIMEOUT_S - (sample.at - last.at)
        if calls == {Call.TRANSFER} or (calls == {Call.LISTEN} and is_early):
            return "its reads or writes keep returning"
        return "another of its threads keeps answering it" if calls == {Call.LOCK} else None

    def _fills_memory(self, sample: _Sample) -> bool:
        """Whether the training thread keeps new data, as from connections that are too short to be seen."""
        start = self._before_growth or sample
        now, then, seconds = sample.trainer, start.trainer, sample.at - start.at
        grown = min(now.faulted_bytes - then.faulted_bytes, now.resident_bytes - then.resident_bytes)
        is_enough = grown >= _LEAST_GROWTH * max(self._stall_s, seconds)
        if is_enough or seconds > self._stall_s:
            self._before_growth = sample
        return is_enough
