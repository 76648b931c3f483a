"""What the hook sends while the job runs: reports of what changed, and dumps when they are due."""

import os
import threading
import time
from collections import deque
from typing import Any

from fr_otel.config import Settings
from fr_otel.hook import expected, in_hand, sites, standstill, steps
from fr_otel.hook.attempt import World
from fr_otel.hook.calls import Calls
from fr_otel.hook.groups import Groups
from fr_otel.hook.guard import guarded
from fr_otel.hook.link import Link
from fr_otel.hook.sources import Sources
from fr_otel.hook.torch import control_plane, cuda, pauses, ring_stacks
from fr_otel.hook.torch.probe.ops import Probe
from fr_otel.hook.torch.random_use import RandomUse
from fr_otel.hook.unrecorded import Unrecorded
from fr_otel.wire import Message

# The agent calls a rank silent when it has missed two of these. One that is idle and in no op sends half.
_HEARTBEAT_S = 0.6
_BUSY_TICK_S = 0.2
_IDLE_AFTER_S = 3.0
_STILL_AFTER_S = 0.5
_COUNTERS_EVERY_S = 2.0
# Encoding holds the GIL, so a backlog goes out in pieces.
_ROWS_A_MESSAGE = 400
# The agent remembers only so many destroyed groups, so their entries must not wait for long.
_GROUPS_A_DUMP = 300
_MOST_THREADS = 256


def _take(rows: deque[Any]) -> list[Any]:
    return [rows.popleft() for _ in range(min(len(rows), _ROWS_A_MESSAGE))]


class Reporter:
    def __init__(
        self,
        link: Link,
        groups: Groups,
        call_sites: sites.Sites,
        calls: Calls,
        unrecorded: Unrecorded,
    ) -> None:
        self.probe: Probe | None = None
        self.world = World()
        # The thread that imported torch, and from then on the one that began the attempt.
        self.first_thread = threading.get_ident()
        # Entries from before this instant were sent to an earlier agent.
        self.sent_until_ns = 0
        self._link = link
        self._groups = groups
        self._sites = call_sites
        self._calls = calls
        self._unrecorded = unrecorded
        self._blocked: list[Message] = []
        self._read_counters = control_plane.counter_reader()
        self._sources = Sources(groups, calls)
        self._pollers = self._sources.pollers
        self._sent: Message = {}
        self._sites_sent = self._destroyed_at_dump = 0
        self._random = RandomUse()
        self._reported_at = self._counters_at = self._stack_at = self._progress_at = 0.0

    @property
    def has_counters(self) -> bool:
        return self._read_counters is not None

    def begin(self, world: World, settings: Settings) -> None:
        self.world, self._sources.settings = world, settings

    def drop_unsent(self) -> None:
        """What no agent has taken of one attempt must not be laid to the next one's ops."""
        if self.probe:
            self.probe.stamps.clear()
            self.probe.own_ops.clear()

    def restart(self) -> None:
        """A new agent knows nothing."""
        self._sent = {}
        self._sites_sent = 0
        self._groups.retell()
        if steps.latest and not steps.marks:
            steps.marks.append(steps.latest)
        self.refresh()

    def refresh(self) -> None:
        self._counters_at = self._stack_at = self._reported_at = 0.0
        for poller in self._pollers.values():
            poller.force()

    def last_tick(self, clean: bool) -> None:
        """An op retires a moment after its caller has gone on, and must not be left looking stuck."""
        self._sources.settle(patient=clean)
        self.refresh()
        self.tick()

    @guarded("reading the stacks of recent ops")
    def send_stacks(self) -> None:
        """The agent asks for them once in a wait that lasts."""
        for recorder in [poller.recorder for poller in self._pollers.values()]:
            taken_ns = time.time_ns()
            if dump := recorder.stacks and recorder.stacks():
                about = {
                    "recorder": recorder.name,
                    "taken_ns": taken_ns,
                    "modules": ring_stacks.sharded_modules(),
                }
                self._link.send({"type": "stacks", **about}, dump)

    def next_tick_s(self) -> float:
        busy = time.monotonic() - self._progress_at < _IDLE_AFTER_S
        longest_s = _BUSY_TICK_S if busy else _HEARTBEAT_S
        return min((poller.next_check_s(longest_s) for poller in self._pollers.values()), default=longest_s)

    def tick(self) -> None:
        now = time.monotonic()
        self._groups.scan()
        # While NCCL connects, the recorder gets an entry and its status does not change.
        blocked, self._blocked = self._blocked, self._unrecorded.blocked(now)
        if self._blocked != blocked or self._groups.destroyed - self._destroyed_at_dump > _GROUPS_A_DUMP:
            self.refresh()
        dumps = self._sources.read(now)
        # Not `taken_ns`: a dump also holds the ops that were issued while it was being taken.
        read_ns = time.time_ns()
        if self._calls.failures:
            self.refresh()
        # What explains a dump's entries is gathered after it and sent before it.
        if dumps:
            self._destroyed_at_dump = self._groups.destroyed
            self._groups.scan()
            # Only with a dump, which has just queried events too: CUDA may block a query in a hang.
            if (timed := self._calls.timed_marks) and timed.has_pending:
                cuda.safely(timed.read)
        self._send_news(now)
        for recorder, dump in dumps:
            about = {"recorder": recorder.name, "taken_at": dump.taken_at, "taken_ns": dump.taken_ns}
            server_request = {
                "server_request": recorder.server_request,
                "server_gives_ring": recorder.server_gives_ring,
            }
            self._link.send({"type": "dump", **about, **server_request, "probe": bool(self.probe)}, dump.data)
            self.sent_until_ns = read_ns
        self._send_state(now, bool(dumps))
        # Last, since CUDA may block a query for as long as the job hangs.
        if self._unrecorded.look_at_gpu(now, self._sources.nccl_busy, self._sources.changed_at):
            self._send_state(time.monotonic(), False)

    def _send_news(self, now: float) -> None:
        probe = self.probe
        queues: dict[str, deque[Any]] = {"steps": steps.marks, "calls": self._calls.packed}
        queues["backwards"] = self._sites.backwards
        queues |= {"captures": cuda.captures, "failures": self._calls.failures}
        pauses.gather()
        queues["pauses"] = pauses.rows
        if timed := self._calls.timed_marks:
            queues |= {"timed_ops": timed.ops, "timed_steps": timed.steps}
        if probe:
            probe.sweep()
            queues |= {"stamps": probe.stamps, "ops": probe.own_ops}
        while True:
            news: Message = {name: _take(rows) for name, rows in queues.items() if rows}
            if self._groups.has_news:
                news["groups"] = self._groups.news()
                self._progress_at = now
            if not news:
                return
            news["sites"] = self._sites.table[self._sites_sent :]
            self._sites_sent += len(news["sites"])
            more = self._groups.has_news or any(len(rows) >= _ROWS_A_MESSAGE for rows in news.values())
            calls = b"".join(news.pop("calls", ()))
            self._link.send({"type": "news", **news}, calls)
            if not more:
                return

    def _send_state(self, now: float, dumped: bool) -> None:
        pollers = self._pollers.values()
        probe, world = self.probe, self.world
        self._progress_at = max(
            self._progress_at,
            world.changed_at,
            probe.active_at / 1e9 if probe else 0.0,
            self._sources.changed_at,
            self._unrecorded.changed_at,
        )
        unrecorded = self._unrecorded.state(now, self._sources.nccl_busy)
        open_ops = [*(probe.open_own_ops() if probe else ()), *unrecorded["open_ops"]]
        idle = now - self._progress_at >= _IDLE_AFTER_S and not (open_ops or self._sources.busy)
        every_s = 2 * _HEARTBEAT_S if idle else _HEARTBEAT_S
        state: Message = {
            "every_s": every_s,
            "initialized": world.is_ready,
            "inits": world.inits,
            "destroyed_ns": world.destroyed_ns,
            "point": world.point,
            "init_timeout_s": world.timeout_s,
            **self._sources.state(),
            **unrecorded,
            "probe": probe is not None,
            "open_ops": open_ops,
            "expected": expected.current(),
            "step_is_counted": steps.is_counted,
            "gpu": self._calls.gpu,
        }
        changes = {name: value for name, value in state.items() if self._sent.get(name) != value}
        if not (changes or dumped or now - self._reported_at >= every_s * 0.9):
            return
        if state["keeps_gil"] or now - self._stack_at >= _HEARTBEAT_S * 0.9:
            self._stack_at = now
            state |= self._where(now)
        if self._read_counters and now - self._counters_at >= _COUNTERS_EVERY_S * 0.9:
            self._counters_at = now
            state["counters"] = self._read_counters()
        changes = {name: value for name, value in state.items() if self._sent.get(name) != value}
        self._sent |= changes
        self._reported_at = now
        if len(self._sites.table) > self._sites_sent:
            changes["sites"] = self._sites.table[self._sites_sent :]
            self._sites_sent += len(changes["sites"])
        unread = sum(poller.unread for poller in pollers)
        self._link.send(
            {"type": "report", "at": now, "progress_at": self._progress_at, "unread": unread, **changes}
        )

    def _where(self, now: float) -> Message:
        alive = {thread.ident: thread for thread in threading.enumerate()}
        issuers = [alive[one] for one in (self._sites.thread, *self._sites.threads) if one in alive]
        # Another thread may issue ops beside the one that trains, as a heartbeat or a saver does.
        issuers.sort(key=lambda thread: (thread.ident != steps.thread, thread.daemon))
        known = (*issuers, alive.get(self.first_thread))
        training = next(filter(None, known), threading.main_thread())
        still = now - self._progress_at >= _STILL_AFTER_S
        return {
            "stack": sites.stack_of(training.ident),
            # Before Python 3.12 a forked process has its parent's id there.
            "thread": os.getpid() if training is threading.main_thread() else training.native_id,
            "own_threads": [
                thread.native_id
                for thread in alive.values()
                if thread.name.startswith("fr-otel") and thread.native_id
            ],
            "python_threads": [
                os.getpid() if thread is threading.main_thread() else thread.native_id
                for thread in alive.values()
                if thread.native_id and not thread.name.startswith("fr-otel")
            ][:_MOST_THREADS],
            **({"random_at": self._random.changed_at(now)} if still else {}),
            "dead_thread": in_hand.dead_thread,
            "threads": standstill.other_threads(training.ident or 0),
            **(standstill.look(training.ident or 0, int(now * 10)) if still else standstill.NOTHING),
        }
