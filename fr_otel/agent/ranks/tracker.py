"""Joins all that the agent knows of one rank into its snapshot."""

from collections.abc import Callable
from dataclasses import replace

from fr_otel.agent.outside import REAL, Outside
from fr_otel.agent.ranks.call_paths import CallPaths
from fr_otel.agent.ranks.counters import Counters
from fr_otel.agent.ranks.endings import Departure
from fr_otel.agent.ranks.excuses import Excuses
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.movement import Movement, sample_after_s
from fr_otel.agent.ranks.presence import Presence
from fr_otel.agent.ranks.rank_records import RankRecords
from fr_otel.agent.ranks.standstill import STILL_S, Standstill
from fr_otel.config import Settings
from fr_otel.diagnosis.roles import serves
from fr_otel.host.processes import Process
from fr_otel.model.record import SPLIT, Frame, Record
from fr_otel.model.snapshot import (
    Ending,
    RankSnapshot,
    RankState,
)
from fr_otel.recorder.context import frames
from fr_otel.recorder.groups import Group
from fr_otel.recorder.probed import splits_in
from fr_otel.scrub import scrubbed
from fr_otel.text import printable
from fr_otel.wire import DESTROYED, IN_AN_OP, Message

# A hook that has dropped its connection for this long, in a process that lives on, has given up.
_GAVE_UP_S = 5.0
# An exit takes up to about this long.
_EXIT_S = 3.0


class RankTracker:
    """Holds one rank's stack, counters and ending, and passes its hook's messages on to its other parts."""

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
        self.records = RankRecords(hello, settings)
        self.op_log = self.records.op_log
        self.presence = Presence(settings.stall_seconds, now, hello.before_init)
        self.counters = Counters()
        self.call_paths = CallPaths(hello.rank, settings.stall_seconds)
        self.excuses = Excuses(hello.rank, settings)
        began_at = now - max(0.0, (outside.now_ns() - hello.since_ns) / 1e9) if hello.since_ns else now
        movement = Movement(
            settings.stall_seconds, hello.store_port, began_at, self.op_log.groups.store_ports
        )
        # Where the ranks of its latest world meet.
        self.point = hello.point
        self.standstill = Standstill(hello.pid, movement)
        self.gpu: str | None = None
        self._settings = settings
        self.departure: Departure | None = None
        # What its torch cannot tell, and why its stack could not be read.
        self.notes = hello.notes
        self._stack_note: str | None = None
        self.connected = True
        # Its script has ended before init_process_group, with no exception.
        self._is_done = False
        # What its probe had noted when its connection closed.
        self._last_op = b""
        self._died_in_an_op: bool | None = None
        # It has been told that it may go.
        self.released = False
        # fr-otel is ending the job, so however the rank ends is no crash of its own.
        self.is_aborted = False
        self.progress_at = now
        self.open: list[tuple[Record, Group]] = []
        self._stack: tuple[Frame, ...] = ()
        self._stack_source = "hook"
        self._has_served = False
        self._stack_since = now
        self._stack_before: tuple[tuple[Frame, ...], float] = ((), now)
        self._hook_stack: tuple[Frame, ...] = ()

    def receive(self, message: Message, blob: bytes, now: float) -> None:
        self.presence.hear(now)
        kind = message["type"]
        if kind == "news":
            self.records.hear_news(message, blob)
            for _, _, began_at in message.get("steps", ()):
                self.standstill.see_step(float(began_at))
        elif kind == "report":
            self._hear_report(message, now)
        elif kind == "dump":
            self.records.hear_dump(message, blob)
        elif kind == "stacks":
            self.call_paths.take(message, blob, self._stack, now)
        elif kind == "bye" and not (self.presence.inits or "exception" in message):
            # Its exit status will say whether a start has failed, or a script that was no rank is done.
            self._is_done = True
        elif kind == "bye":
            # The last report shows the rank on its way out, which says nothing.
            if self.departure is None and now - self._stack_since < 0.5:
                self._stack, self._stack_since = self._stack_before
            self.leave(RankState.ENDED, now, min(int(message["at_ns"]), self._outside.now_ns())).hear_bye(
                message
            )

    def _hear_report(self, report: Message, now: float) -> None:
        self.presence.hear_report(report, now)
        self.progress_at = min(now, float(report["progress_at"]))
        self.records.hear_report(report, self.reported_at, now, self._outside.now_ns())
        if "point" in report:
            self.point = str(report["point"])
            self.standstill.movement.store_port = replace(self.hello, point=self.point).store_port
        if "notes" in report:
            self.notes = (*self.hello.notes, *(scrubbed(note, 300) for note in report["notes"][:8]))
        if "expected" in report:
            self.excuses.set_blocks(report["expected"])
        if "stack" in report:
            self._hook_stack = frames(report["stack"])
        self.see_stack(self._hook_stack, "hook", now)
        self.standstill.take_report(report, self._stack, now, self._outside.now_ns())
        self.gpu = printable(report["gpu"], 60) if report.get("gpu") else self.gpu
        if self.reported_at - self.progress_at < STILL_S:
            self.records.see_running(self._hook_stack, now)
        if "counters" in report:
            self.counters.update(report["counters"], now)

    def see_stack(self, stack: tuple[Frame, ...], source: str, now: float) -> None:
        self._stack_source = source
        if stack != self._stack:
            self._stack_before = self._stack, self._stack_since
            self._stack, self._stack_since = stack, now
            self.excuses.see_stack(stack, now)

    def take_from_server(self, recorder: str, blob: bytes, taken_at: float, taken_ns: int) -> None:
        """Takes in a dump or a status that torch's worker server has given while the hook was silent."""
        if self.records.take_from_server(recorder, blob, self.heard_at, taken_at, taken_ns):
            self.progress_at = max(self.progress_at, min(taken_at, self.heard_at + self.presence.silent_s))

    def leave(self, state: RankState, now: float, at_ns: int) -> Departure:
        if self.departure is None:
            self.departure = Departure(state, Ending(at_ns, state_before=self.presence.shown_state), now)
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

    @property
    def was_no_rank(self) -> bool:
        """Whether it has ended well, or gone on as another program, without reaching init_process_group."""
        left = self.departure
        if left is None or self.presence.inits or left.ending.exception:
            return False
        return left.state is RankState.ENDED or (self._is_done and not left.status_known)

    def take_death(self, now: float, inits: int = 0) -> bool:
        """Returns whether its process has newly been found dead. `inits` is the most of any rank here."""
        death = self.process.death if self.process else None
        # What it sent before it died is read first.
        if death is None or (self.connected and now - max(death.at, self.heard_at) < 0.5):
            return False
        process, self.process = self.process, None
        if self.departure is None:
            self.op_log.lost += self.records.unread
            state = next(iter(self._last_op), 0)
            # Launchers kill ranks that have finished. It had not, if another has begun the next world.
            if (
                state == DESTROYED if self._last_op else self.presence.destroyed_ns
            ) and self.presence.inits >= inits:
                self.leave(RankState.ENDED, death.at, death.at_ns).reason = "destroy"
            elif state:
                self._died_in_an_op = state == IN_AN_OP
                self.op_log.own.add_last_op(
                    self._last_op, self._outside.now_ns() - int(self._outside.now() * 1e9), death.at
                )
                self.call_paths.see_death((r for r, _ in self.op_log.open_records(now)), now)
        # With no status and no last message nothing says that it failed, unless the others outlive it.
        departure = self.leave(RankState.CANCELLED, death.at, death.at_ns)
        departure.hear_status(death.status, death.at)
        if process and departure.ending.signal == "SIGKILL":
            departure.ending = replace(departure.ending, out_of_memory=process.lacked_memory)
        return True

    def notice_giving_up(self, now: float) -> None:
        """Lets a rank go whose process lives on, but whose hook has dropped its connection."""
        if not (self.connected or self.departure) and now - self.heard_at > _GAVE_UP_S:
            self.leave(RankState.ENDED, now, self._outside.now_ns()).reason = "stop"

    def fail_alone(self) -> None:
        """Counts a death with an unknown exit status as a crash, since the other ranks have outlived it."""
        if self.departure:
            self.departure.state = RankState.CRASHED

    def take_over_from(self, earlier: "RankTracker") -> None:
        self.op_log.lost = earlier.op_log.lost

    def is_overdue(self, now: float) -> bool:
        return bool(self.process) and not self.departure and self.presence.is_overdue(now)

    def observe(self, now: float) -> RankState:
        if self.departure:
            return self.departure.state
        process = self.process
        self.presence.observe(now, (lambda: process.stopped) if process else None)
        if not self.unheard:
            self._stack_note = None
        return self.presence.state

    def collect(self, now: float) -> None:
        """Brings the ended and the open ops up to date."""
        self.records.collect(now, final=self.departure is not None)
        found, waited_s = self.op_log.open_records(self.reported_at), self.waited_s
        if self.presence.keeps_gil:
            # Its earlier ops go on, and their ends cannot be reported.
            found = [pair for pair in found if pair[0].op == SPLIT]
        # What a destroyed or aborted group left unfinished never ends, and holds up no rank that goes on.
        self.open = [
            (self.call_paths.with_site(self._without_pauses(record)), group)
            for record, group in found
            if not group.destroyed or (self.departure and group.world == self.op_log.groups.world)
        ]
        # The end of its own long wait is movement, and must count before the next sample shows it.
        if self.waited_s < sample_after_s(self._settings.stall_seconds) <= waited_s and not self.departure:
            self.standstill.movement.see_training(max(self.progress_at, self.heard_at))
        began_at = (self.progress_at, *(self.reported_at - (r.age_s or 0.0) for r, _ in self.open))
        if self.state is RankState.RUNNING and self.call_paths.is_due(began_at, self.reported_at):
            self.ask_for_stacks()

    def ask_for_stacks(self) -> None:
        if self._settings.call_sites:
            self.send({"type": "stacks"})

    def _without_pauses(self, record: Record) -> Record:
        paused_s = self.presence.pauses.within_s(record.age_s or 0.0, self.heard_at)
        if not paused_s or record.age_s is None:
            return record
        # torch's timeout does count that time.
        timeout_s = record.timeout_s and max(record.timeout_s - paused_s, 0.001)
        return record._replace(age_s=record.age_s - paused_s, timeout_s=timeout_s)

    @property
    def state(self) -> RankState:
        if self.departure is None:
            return self.presence.shown_state
        return RankState.CANCELLED if self.is_aborted else self.departure.state

    @property
    def waited_s(self) -> float:
        """The age of its oldest open op, in a group that does not wait by design."""
        return max((record.age_s or 0.0 for record, group in self.open if not group.idle), default=0.0)

    @property
    def heard_at(self) -> float:
        return self.presence.heard_at

    @property
    def reported_at(self) -> float:
        return self.presence.reported_at

    @property
    def latest_stack(self) -> tuple[Frame, ...]:
        return self._stack

    @property
    def stack_from_outside(self) -> tuple[Frame, ...]:
        return self._stack if self._stack_source == "py-spy" else ()

    @property
    def exiting(self) -> bool:
        """Whether it has left, but its process lives and has not become the rank of another attempt."""
        left = self.departure
        return bool(left and left.reason in ("exit", "destroy") and self.process and self.connected)

    @property
    def unheard(self) -> bool:
        return self.presence.unheard

    def records_current(self, now: float) -> bool:
        if self.departure and self.departure.reason:
            return True
        if self.unheard:
            return self.presence.state is RankState.SILENT and self.records.were_fetched(self.heard_at, now)
        if self.departure:
            # It may have entered another op, and been aborted in it, since its last report.
            still = self.records.current and self.reported_at - self.progress_at >= STILL_S
            return still and (bool(self.open) or self.state is RankState.CANCELLED)
        return True

    def snapshot(self, host: str, agent: str, now: float, goes_on: bool = False) -> RankSnapshot:
        """Returns all that is known of the rank now.

        `goes_on` says that a rank which has destroyed its default group is expected to make another.
        """
        op_log, departure = self.op_log, self.departure
        until = departure.at if departure else now
        groups, records = op_log.view(self.open, self.records.unrecorded)
        quiet_s = max(0.0, until - self.progress_at)
        quiet_s -= self.presence.pauses.within_s(quiet_s, until)
        waited_s = (self.open[0][0].age_s or 0.0) if self.open else 0.0
        idle_s = self.standstill.movement.still_s(until)
        idle_s -= self.presence.pauses.within_s(idle_s, until)
        stands = max(quiet_s, waited_s, idle_s) >= STILL_S
        # What the hook saw before it fell silent is not where the rank is now.
        shows_stack = stands and self.unheard == (self._stack_source != "hook")
        if not (departure and self.records.paced_at > departure.at):
            self.records.measure_pace(now, self._outside.now_ns(), self.process)
        stack = self._stack if shows_stack else ()
        unchanged_s = max(0.0, until - self._stack_since)
        unchanged_s -= self.presence.pauses.within_s(unchanged_s, until)
        snapshot = RankSnapshot(
            self.rank,
            self.state,
            host,
            self.hello.pid,
            agent,
            groups,
            records,
            self.records_current(until),
            self.records.sees_p2p(groups),
            quiet_s,
            max(0.0, until - self.heard_at),
            stack,
            self._stack_source if stack else None,
            unchanged_s if stack else None,
            None,
            departure.ending if departure else None,
            self.counters.at(until),
            op_log.context.step,
            self.records.pace,
            (*self.notes, self._stack_note)
            if self._stack_note and (self.unheard or self.exiting)
            else self.notes,
            self.records.hides_p2p,
            in_distributed=self._died_in_an_op,
            gpu=self.gpu,
            step_is_counted=self.records.step_is_counted,
            handling=departure.in_hand if departure and departure.state is RankState.ENDED else None,
            splits=splits_in(self._last_op) if departure else None,
            samples=self.records.lines.samples,
            has_served=self._has_served,
            inits=self.presence.inits,
            init_timeout_s=self.presence.init_timeout_s,
        )
        if departure and self.exiting and now - departure.at >= _EXIT_S:
            exiting = self._as_exiting(snapshot, now - departure.at, now)
            return self.call_paths.added_to(self.standstill.added_to(exiting), op_log.history)
        snapshot = self.standstill.movement.added_to(snapshot, idle_s)
        if departure or stands:
            snapshot = self.call_paths.added_to(self.standstill.added_to(snapshot), op_log.history)
            self._has_served |= serves(snapshot)
        excuse = (
            None
            if departure
            else self.excuses.current(self.counters, snapshot, self.progress_at, waited_s, now)
        )
        if self.presence.destroyed_ns and not (departure or goes_on):
            ending = Ending(self.presence.destroyed_ns)
            snapshot = replace(snapshot, state=RankState.ENDED, ending=ending, exiting=True)
        return replace(snapshot, excuse=excuse) if excuse else snapshot

    def _as_exiting(self, snapshot: RankSnapshot, for_s: float, now: float) -> RankSnapshot:
        """Returns the snapshot of a rank on its way out. Its hook has ended, so only py-spy has its stack."""
        stack = self.stack_from_outside
        movement = self.standstill.movement
        return replace(
            movement.added_to(snapshot, min(for_s, movement.still_s(now))),
            exiting=True,
            stack=stack,
            stack_source="py-spy" if stack else None,
            stack_unchanged_s=min(for_s, now - self._stack_since) if stack else None,
        )
