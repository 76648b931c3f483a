"""Everything that the agent knows of one rank."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fr_otel.agent.outside import REAL, Outside
from fr_otel.agent.ranks.counters import Counters
from fr_otel.agent.ranks.endings import Departure
from fr_otel.agent.ranks.excuses import Excuses
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.pauses import Pauses
from fr_otel.agent.ranks.standstill import STILL_S, Standstill
from fr_otel.config import Settings
from fr_otel.host.processes import Process
from fr_otel.model.pace import Pace
from fr_otel.model.record import SPLIT, Frame, Record
from fr_otel.model.snapshot import (
    MOST_SITES,
    Ending,
    GroupView,
    RankSnapshot,
    RankState,
)
from fr_otel.recorder import untrusted
from fr_otel.recorder.context import frames
from fr_otel.recorder.counts import Statuses
from fr_otel.recorder.groups import Group
from fr_otel.recorder.in_order import InOrder
from fr_otel.recorder.op_log import OpLog
from fr_otel.recorder.pace_tracker import PaceTracker
from fr_otel.text import printable
from fr_otel.wire import GRAPH_LANE, IN_AN_OP, TORCHCOMMS, Message

# After its recorder has been fetched, a silent rank's records count as current for this long.
_FETCH_HOLDS_S = 5.0
# No rank may say nothing for longer without being called silent.
_OLD_S = 3.0

# A hook that has dropped its connection for this long, in a process that lives on, has given up.
_GAVE_UP_S = 5.0
# An exit takes up to about this long.
_EXIT_S = 3.0


class LastDump(NamedTuple):
    data: bytes
    statuses: Statuses
    # The worker server's request for this recorder, and whether that gives its ring or only its status.
    server_request: str | None
    server_gives_ring: bool
    fetched_at: float = 0.0


class RankTracker:
    """Holds one rank's records, stack, counters and ending. Only its own methods change them."""

    def __init__(
        self,
        hello: Hello,
        settings: Settings,
        send: Callable[[Message], None],
        process: Process | None,
        now: float,
        outside: Outside = REAL,
    ) -> None:
        self._outside = outside
        self.hello = hello
        self.rank = hello.rank
        self.send = send
        # None once its death has been handled, and for a pipeline inside the rank.
        self.process = process
        self.op_log = OpLog(settings.idle_groups, hello.since_ns, hello.sent_until_ns)
        self.counters = Counters()
        self.excuses = Excuses(hello.rank, settings)
        self.standstill = Standstill(settings, hello.pid, now)
        self.gpu: str | None = None
        self._settings = settings
        self._step_is_counted = False
        self._in_order = InOrder()
        self._pace = PaceTracker(self.op_log.gpu.reached_ns)
        self.dumps: dict[str, LastDump] = {}
        # What has happened since `take_news` was last called.
        self._new_steps: list[tuple[int, int, float]] = []
        self._ended: list[tuple[Record, Group]] = []
        self._pauses = Pauses()
        self._stopped_at = -math.inf
        self._reports_at: deque[float] = deque(maxlen=64)
        self.departure: Departure | None = None
        # What its torch cannot tell, and why its stack could not be read.
        self.notes = hello.notes
        self._stack_note: str | None = None
        self.connected = True
        # What its probe had noted when its connection closed.
        self._last_op = b""
        self._died_in_an_op: bool | None = None
        # It has been told that it may go.
        self.released = False
        # fr-otel is ending the job, so however the rank ends is no crash of its own.
        self.is_aborted = False
        self.heard_at = self.progress_at = now
        # When the agent came back from being held up. Silence before then may not be the rank's.
        self._listening_since = now
        self.reported_at = 0.0
        self.unread = 0
        self.open: list[tuple[Record, Group]] = []
        self._silent_s = self._least_silent_s = min(2.0, max(1.25, settings.stall_seconds / 2))
        self._initialized = self._current = self._hides_p2p = False
        # It has said that it is about to wait in a call that keeps the GIL, so its silence is no news.
        self._keeps_gil = False
        self._unrecorded: tuple[str, ...] | None = None
        self._state = RankState.INITIALIZING
        self._stack: tuple[Frame, ...] = ()
        self._stack_source = "hook"
        self._stack_since = now
        self._stack_before: tuple[tuple[Frame, ...], float] = ((), now)
        self._hook_stack: tuple[Frame, ...] = ()
        self._latest_pace: tuple[Pace | None, float] = None, 0.0

    def receive(self, message: Message, blob: bytes, now: float) -> None:
        # Not by its state: a tick can fall between SIGCONT and its first message, and call it silent.
        if self._stopped_at > self.heard_at:
            self._pauses.add(self.heard_at, min(now, self._stopped_at + _OLD_S))
        self.heard_at = now
        kind = message["type"]
        if kind == "news":
            self._news(message, blob)
        elif kind == "report":
            self._report(message, now)
        elif kind == "dump":
            recorder, server_request = str(message["recorder"])[:40], message.get("server_request")
            self.op_log.probing |= bool(message.get("probe"))
            top, _ = self._absorb(recorder, blob, float(message["taken_at"]), int(message["taken_ns"]))
            whole = bool(message.get("server_gives_ring"))
            statuses = untrusted.statuses(top) if server_request and not whole else {}
            self.dumps[recorder] = LastDump(
                blob, statuses, str(server_request) if server_request else None, whole
            )
        elif kind == "bye":
            # The last report shows the rank on its way out, which says nothing.
            if self.departure is None and now - self._stack_since < 0.5:
                self._stack, self._stack_since = self._stack_before
            self.leave(RankState.ENDED, now, min(int(message["at_ns"]), self._outside.now_ns())).hear_bye(
                message
            )

    def _absorb(
        self, recorder: str, blob: bytes, taken_at: float, taken_ns: int
    ) -> tuple[dict[str, Any], bool]:
        """The dump's top level, and whether it showed anything new."""
        top, entries = self.op_log.decode(recorder, blob)
        for name, (backend, text) in untrusted.groups(top).items() if recorder == TORCHCOMMS else ():
            if self.rank in (ranks := untrusted.parse_ranks(text)):
                self.op_log.groups.learn(name, backend, ranks)
        return top, self.op_log.absorb(recorder, entries, taken_at, taken_ns)

    def _news(self, news: Message, calls: bytes) -> None:
        op_log = self.op_log
        op_log.context.sites += frames(news.get("sites", ()))
        for event in news.get("groups", ()):
            op_log.groups.apply(event)
        for number, start_ns, began_at in news.get("steps", ()):
            op_log.context.add_step(int(number), int(start_ns))
            self._new_steps.append((int(number), int(start_ns), float(began_at)))
            self.standstill.activity.see_step(float(began_at))
        for at_ns, site in news.get("backwards", ()):
            op_log.context.add_backward(int(at_ns), int(site))
        op_log.context.add_calls(calls)
        for from_ns, until_ns in news.get("captures", ()):
            op_log.context.add_capture(int(from_ns), int(until_ns))
        for before_ns, after_ns, at_ns, error in news.get("failures", ()):
            op_log.failures.append((int(before_ns), int(after_ns), int(at_ns), printable(error)))
        op_log.gpu.add_timed(news.get("timed_ops", ()))
        self._pace.steps.add_timed_steps(news.get("timed_steps", ()))
        self._pace.steps.add_pauses(news.get("pauses", ()))
        if "stamps" in news:
            op_log.probing = True
            op_log.add_stamps(news["stamps"])
        op_log.add_own_ops(news.get("ops", ()))

    def _report(self, report: Message, now: float) -> None:
        op_log = self.op_log
        self.reported_at = min(now, float(report["at"]))
        self._reports_at.append(self.reported_at)
        self.progress_at = min(now, float(report["progress_at"]))
        self.standstill.activity.see_progress(self.progress_at)
        self.unread = int(report["unread"])
        self._initialized = bool(report.get("initialized", self._initialized))
        self._state = RankState.RUNNING if self._initialized else RankState.INITIALIZING
        self._current = bool(report.get("current", self._current))
        self._hides_p2p = bool(report.get("hides_p2p", self._hides_p2p))
        self._keeps_gil = bool(report.get("keeps_gil", self._keeps_gil))
        if "every_s" in report:
            self._silent_s = max(self._least_silent_s, min(_OLD_S, 2 * float(report["every_s"]) + 0.05))
        if "unrecorded" in report and self.hello.ring_size:
            self._unrecorded = tuple(map(str, report["unrecorded"]))
        if "notes" in report:
            self.notes = (*self.hello.notes, *(printable(note, 300) for note in report["notes"][:8]))
        if "counts" in report:
            op_log.set_counts(report["counts"], self.reported_at, self._outside.now_ns())
        op_log.probing = bool(report.get("probe", op_log.probing))
        op_log.context.sites += frames(report.get("sites", ()))
        if "open_ops" in report:
            op_log.set_own_open(report["open_ops"], self.reported_at)
        op_log.set_lanes(report.get("lanes", ()))
        op_log.set_errors(report.get("errors", {}))
        op_log.gpu.timed = bool(report.get("timed", op_log.gpu.timed))
        if "marks" in report:
            op_log.gpu.set_marks(report["marks"])
        if replayed := report.get("replayed"):
            op_log.gpu.finished(int(replayed[0]), min(now, float(replayed[1])))
        if "expected" in report:
            self.excuses.set_blocks(report["expected"])
        if "stack" in report:
            self._hook_stack = frames(report["stack"])
        self.see_stack(self._hook_stack, "hook", now)
        self.standstill.take_report(report, self._stack, now, self._outside.now_ns())
        self.gpu = printable(report["gpu"], 60) if report.get("gpu") else self.gpu
        self._step_is_counted = bool(report.get("step_is_counted", self._step_is_counted))
        if self._latest_pace[0] and self.reported_at - self.progress_at < STILL_S:
            self._pace.loading.see(self._hook_stack, now)
        if "counters" in report:
            self.counters.update(report["counters"], now)
        if self._current:
            op_log.confirm(self.reported_at)

    def see_stack(self, stack: tuple[Frame, ...], source: str, now: float) -> None:
        self._stack_source = source
        if stack != self._stack:
            self._stack_before = self._stack, self._stack_since
            self._stack, self._stack_since = stack, now
            self.excuses.see_stack(stack, now)
            self.standstill.activity.see_change(stack, now)

    def take_from_server(self, recorder: str, blob: bytes, taken_at: float, taken_ns: int) -> None:
        """A dump, or a status, that torch's worker server has given while the hook was silent."""
        last = self.dumps[recorder]
        moved_at = min(taken_at, self.heard_at + self._silent_s)
        if last.server_gives_ring:
            _, moved = self._absorb(recorder, blob, taken_at, taken_ns)
            self.dumps[recorder] = last._replace(data=blob, fetched_at=taken_at)
        else:
            statuses = untrusted.statuses(untrusted.decode(blob))
            moved = statuses != last.statuses
            if self.op_log.absorb_status(
                recorder, last.statuses, statuses, self.heard_at, taken_at, taken_ns
            ):
                self.dumps[recorder] = last._replace(statuses=statuses, fetched_at=taken_at)
        if moved:
            self.progress_at = max(self.progress_at, moved_at)

    def leave(self, state: RankState, now: float, at_ns: int) -> Departure:
        if self.departure is None:
            self.departure = Departure(state, Ending(at_ns, state_before=self._state), now)
        return self.departure

    def see_stack_from_outside(self, found: tuple[Frame, ...] | str, now: float) -> None:
        """What py-spy has found: a stack, or why there is none."""
        self._stack_note = found if isinstance(found, str) else None
        if not isinstance(found, str):
            self.see_stack(found, "py-spy", now)

    def disconnect(self, last_op: bytes) -> None:
        self.connected, self._last_op = False, last_op

    def release(self) -> None:
        self.released = True
        self.send({"type": "ack"})

    def take_death(self, now: float) -> bool:
        """Returns whether its process has newly been found dead."""
        death = self.process.death if self.process else None
        # What it sent before it died is read first.
        if death is None or (self.connected and now - max(death.at, self.heard_at) < 0.5):
            return False
        process, self.process = self.process, None
        if self.departure is None:
            self.op_log.lost += self.unread
            if state := next(iter(self._last_op), 0):
                self._died_in_an_op = state == IN_AN_OP
                self.op_log.add_last_op(
                    self._last_op, self._outside.now_ns() - int(self._outside.now() * 1e9), death.at
                )
        # With no status and no last message nothing says that it failed, unless the others outlive it.
        departure = self.leave(RankState.CANCELLED, death.at, death.at_ns)
        departure.hear_status(death.status, death.at)
        if process and departure.ending.signal == "SIGKILL":
            departure.ending = replace(departure.ending, out_of_memory=process.lacked_memory)
        return True

    def notice_giving_up(self, now: float) -> None:
        """For a rank whose process lives."""
        if not (self.connected or self.departure) and now - self.heard_at > _GAVE_UP_S:
            self.leave(RankState.ENDED, now, self._outside.now_ns()).reason = "stop"

    def fail_alone(self) -> None:
        """It died with an unknown exit status, and the other ranks have outlived it."""
        if self.departure:
            self.departure.state = RankState.CRASHED

    def take_over_from(self, earlier: "RankTracker") -> None:
        self.op_log.lost = earlier.op_log.lost

    def note_pause(self, since: float, until: float) -> bool:
        """The agent has stood still meanwhile. Returns whether the rank has too, and so was suspended."""
        # Only once for a silence, or a busy agent would take a rank that holds the GIL for one that runs.
        if not self.unheard and self._listening_since <= self.heard_at <= since:
            self._listening_since = until
        if until - since < 3 or any(since + 1 < at < until - 1 for at in self._reports_at):
            return False
        self._pauses.add(since, until)
        return True

    def is_overdue(self, now: float) -> bool:
        """Its last report is old, and it is too early to call it silent: the agent has been held up."""
        return bool(self.process) and not (self.departure or self.unheard) and now - self.reported_at > _OLD_S

    def observe(self, now: float) -> RankState:
        if self.departure:
            return self.departure.state
        silence_s = now - max(self.heard_at, self._listening_since)
        if self.process and silence_s > 0.75 and self.process.stopped:
            self._state, self._stopped_at = RankState.STOPPED, now
        elif self.process and self._keeps_gil:
            self._state, self.reported_at = RankState.RUNNING, now
        elif self.process and silence_s > self._silent_s:
            self._state = RankState.SILENT
        else:
            self._state = RankState.RUNNING if self._initialized else RankState.INITIALIZING
        if not self.unheard:
            self._stack_note = None
        return self._state

    def collect(self, now: float) -> None:
        """Bring the ended and the open ops up to date."""
        ended = self.op_log.release(now, final=self.departure is not None)
        self._ended += ended
        until_ns = math.inf if self.departure else self.op_log.released_until_ns
        for record, group in self._in_order.take(ended, until_ns):
            self._pace.add(record, len(group.ranks or ()))
        found = self.op_log.open_records(self.reported_at)
        if self._keeps_gil:
            # Its earlier ops go on, and their ends cannot be reported.
            found = [pair for pair in found if pair[0].op == SPLIT]
        # What a destroyed or aborted group left unfinished never ends, and holds up no rank that goes on.
        self.open = [
            (self._without_pauses(r), group) for r, group in found if self.departure or not group.destroyed
        ]

    def _without_pauses(self, record: Record) -> Record:
        paused_s = self._pauses.within_s(record.age_s or 0.0, self.heard_at)
        if not paused_s or record.age_s is None:
            return record
        # torch's timeout does count that time.
        timeout_s = record.timeout_s and max(record.timeout_s - paused_s, 0.001)
        return record._replace(age_s=record.age_s - paused_s, timeout_s=timeout_s)

    def take_news(self) -> tuple[list[tuple[int, int, float]], list[tuple[Record, Group]]]:
        """The steps that have begun and the ops that have ended since the last call."""
        news = self._new_steps, self._ended
        self._new_steps, self._ended = [], []
        return news

    def see_counters(self, text: str, at: float) -> None:
        self.counters.update(text, at)

    @property
    def state(self) -> RankState:
        if self.departure is None:
            return self._state
        return RankState.CANCELLED if self.is_aborted else self.departure.state

    @property
    def latest_stack(self) -> tuple[Frame, ...]:
        return self._stack

    @property
    def exiting(self) -> bool:
        """It has left, but its process lives, and has not become the rank of another attempt."""
        left = self.departure
        return bool(left and left.reason in ("exit", "destroy") and self.process and self.connected)

    @property
    def unheard(self) -> bool:
        return self._state in (RankState.SILENT, RankState.STOPPED)

    def _records_current(self, now: float) -> bool:
        if self.departure and self.departure.reason:
            return True
        if self.unheard:
            fetches = [dump.fetched_at for dump in self.dumps.values()]
            fresh = bool(fetches) and min(fetches) > max(self.heard_at, now - _FETCH_HOLDS_S)
            # The status does not count replays.
            replays = any(GRAPH_LANE in group.lanes for group in self.op_log.groups.recent.values())
            return fresh and self._state is RankState.SILENT and not replays
        if self.departure:
            # It may have entered another op, and been aborted in it, since its last report.
            still = self._current and self.reported_at - self.progress_at >= STILL_S
            return still and (bool(self.open) or self.state is RankState.CANCELLED)
        return True

    def _sees_p2p(self, groups: Iterable[GroupView]) -> bool:
        """A job with a device's back end is taken to send and receive on that one."""
        if self._hides_p2p:
            return False
        on_gloo = "gloo" in self.dumps and all(group.backend in ("gloo", "") for group in groups)
        return not on_gloo or self.hello.records_p2p or self.op_log.probing

    def snapshot(self, host: str, agent: str, now: float) -> RankSnapshot:
        op_log, departure = self.op_log, self.departure
        until = departure.at if departure else now
        groups, records = op_log.view(self.open, self._unrecorded)
        quiet_s = max(0.0, until - self.progress_at)
        quiet_s -= self._pauses.within_s(quiet_s, until)
        waited_s = (self.open[0][0].age_s or 0.0) if self.open else 0.0
        # What the hook saw before it fell silent is not where the rank is now.
        shows_stack = max(quiet_s, waited_s) >= STILL_S and self.unheard == (self._stack_source != "hook")
        if now - self._latest_pace[1] >= 1 and not (departure and self._latest_pace[1] > departure.at):
            self._latest_pace = self._pace.pace(self._outside.now_ns()), now
        stack = self._stack if shows_stack else ()
        unchanged_s = max(0.0, until - self._stack_since)
        unchanged_s -= self._pauses.within_s(unchanged_s, until)
        snapshot = RankSnapshot(
            self.rank,
            self.state,
            host,
            self.hello.pid,
            agent,
            groups,
            records,
            self._records_current(until),
            self._sees_p2p(groups),
            quiet_s,
            max(0.0, until - self.heard_at),
            stack,
            self._stack_source if stack else None,
            unchanged_s if stack else None,
            None,
            departure.ending if departure else None,
            self.counters.at(until),
            op_log.context.step,
            self._latest_pace[0],
            (*self.notes, self._stack_note)
            if self._stack_note and (self.unheard or self.exiting)
            else self.notes,
            self._hides_p2p,
            in_distributed=self._died_in_an_op,
            gpu=self.gpu,
            sites=tuple(op_log.context.sites[:MOST_SITES]) if self._settings.call_sites else None,
            step_is_counted=self._step_is_counted,
        )
        if quiet_s >= self._settings.stall_seconds and not self.open:
            self.standstill.activity.see_standing(stack, quiet_s, now)
        if departure and self.exiting and now - departure.at >= _EXIT_S:
            return self.standstill.added_to(
                self._as_exiting(snapshot, now - departure.at), now - departure.at, now
            )
        if departure or max(quiet_s, waited_s) >= STILL_S:
            snapshot = self.standstill.added_to(snapshot, quiet_s, until)
        excuse = (
            None
            if departure
            else self.excuses.current(
                self.counters, self.progress_at, now, self.standstill.hangs(snapshot, waited_s)
            )
        )
        return replace(snapshot, excuse=excuse) if excuse else snapshot

    def _as_exiting(self, snapshot: RankSnapshot, for_s: float) -> RankSnapshot:
        """Its hook has ended, so only py-spy has its stack."""
        stack = self._stack if self._stack_source == "py-spy" else ()
        return replace(
            snapshot,
            exiting=True,
            stack=stack,
            stack_source="py-spy" if stack else None,
            stack_unchanged_s=min(for_s, self._outside.now() - self._stack_since) if stack else None,
        )
