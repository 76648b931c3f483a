"""The hook's thread. It belongs to the process, and reports to the agent of whichever attempt that is in."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from fr_otel.hook import graphs, ptracer, sites, spawn
from fr_otel.hook.answers import Answers
from fr_otel.hook.attempt import Attempt
from fr_otel.hook.calls import Calls
from fr_otel.hook.groups import Groups
from fr_otel.hook.guard import swallow
from fr_otel.hook.link import Link
from fr_otel.hook.reporter import Reporter
from fr_otel.hook.store import Identity
from fr_otel.hook.torch import intercepts
from fr_otel.hook.torch.probe import kernels
from fr_otel.hook.torch.probe.last_op import LastOp
from fr_otel.hook.unrecorded import Unrecorded
from fr_otel.wire import EXIT_BUDGET_S, WITHDRAW, Message

# How long the thread stays for the agent's ack, where the process itself stays.
_ACK_S = 15.0
_JOIN_S = 1.0
_STOP_S = 2.9
# On a crowded host the thread may need this long. Without its report the rank would be blamed for the GIL.
_REPORT_NOW_S = 2.0
# Before init_process_group, the pause between two looks at what the process seems to be.
_LOOK_S = 0.5


class Session:
    """Holds what follows the rank's ops, and the attempt that is reported. Other threads give it orders."""

    def __init__(self, has_agent: bool) -> None:
        self.link = Link()
        self.groups = Groups()
        self.sites = sites.Sites()
        self.calls = Calls(None)
        self.graphs = graphs.Graphs(self.calls)
        self.unrecorded = Unrecorded(self.groups, self.calls, self.graphs)
        self.reporter = Reporter(self.link, self.groups, self.sites, self.calls, self.unrecorded)
        self.answers = Answers(self)
        self.last_op: LastOp | None = None
        if has_agent:
            with contextlib.suppress(OSError):
                self.last_op = LastOp()
        # Before init_process_group: gives the attempt that the process now seems to be in.
        self.foresee: Callable[[], Attempt | None] | None = None
        # Called at each turn.
        self.on_turn: Callable[[], None] = lambda: None
        # The thread has ended or is about to: nothing that the training thread notes would be collected.
        self.over = False
        self._attempt: Attempt | None = None
        self._identity_sent: Identity | None = None
        self._has_left = self._acked = self._ending = self._stays_watched = False
        self._commands: dict[str, Callable[[Message], None]] = {
            "refresh": lambda _: self._refresh(),
            "stacks": lambda _: self._send_stacks(),
            "ptracer": lambda message: ptracer.allow(message["pid"]),
            "ask": self.answers.ask,
            "named": self._take_name,
            "dismissed": lambda _: self._be_dismissed(),
        }
        self._orders: deque[tuple[Callable[[], None], threading.Event]] = deque()
        self._due_at = 0.0
        self._look_at = time.monotonic() + _LOOK_S
        self._thread = threading.Thread(target=self._run, name="fr-otel-hook", daemon=True)
        self._thread.start()

    def _order(self, work: Callable[[], None], timeout_s: float) -> None:
        """Has the hook's thread do it, and waits for that."""
        self._orders.append((work, done := threading.Event()))
        self.link.wake()
        if not self.over and threading.current_thread() is not self._thread:
            done.wait(timeout_s)

    def enter(self, attempt: Attempt, renames_groups: bool) -> None:
        """Returns once the agent's socket knows the rank, which may hold the GIL from then on.

        With `renames_groups` the attempt begins in a world that the earlier one has seen made.
        """

        # The agent gives its names again, but perhaps not before the ranks have agreed.
        early = self._attempt if self._attempt and not self._attempt.world.inits else None
        if (
            early
            and early.hello["node_key"] == attempt.hello["node_key"]
            and early.changes == attempt.changes
        ):
            attempt.proposal = attempt.proposal._replace(in_use=early.proposal.in_use)

        def move() -> None:
            self.foresee = None
            if self._attempt and self._attempt.world.inits and not self._has_left:
                self._leave({"reason": "destroy", "at_ns": time.time_ns()})
            if not self.link.connected:
                self.reporter.drop_unsent()
            self.groups.begin_attempt(renames_groups)
            self._move_to(attempt)
            deadline = time.monotonic() + _JOIN_S
            while not (self._connect() or attempt.is_skipped) and time.monotonic() < deadline:
                self._take_commands(0.02)

        self._order(move, _JOIN_S)

    def trains_on(self, thread: int) -> None:
        self.reporter.first_thread = self.unrecorded.training_thread = thread

    def report_soon(self) -> None:
        self._due_at = 0.0
        self.link.wake()

    def report_now(self) -> None:
        """Has a report sent before a call that keeps the GIL.

        It does not wait again for a hook that has yet to answer.
        """
        if not self._orders:
            self._order(lambda: self._report(self.reporter.tick), _REPORT_NOW_S)

    def flush(self, waits: bool) -> None:
        """Sends all that there is after a destroy, since the process may now end without a word."""
        self._order(lambda: self._report(lambda: self.reporter.last_tick(True)), EXIT_BUDGET_S * waits)

    def leave(self, bye: Message) -> None:
        """The attempt is over for this rank. The process may begin another."""
        self._order(lambda: self._leave(bye), EXIT_BUDGET_S)

    def end(self, bye: Message) -> None:
        """Ends the session.

        At an exit the connection stays open, and the agent looks out for a hang on the way out.
        """
        exits = bye["reason"] == "exit"

        def finish() -> None:
            self._ending, self._stays_watched = True, exits
            spawn.let_go()
            if self.foresee and "exception" in bye:
                self._follow_start()
                self._connect()
            self._leave(bye)
            has_begun = "exception" in bye or (self._attempt and self._attempt.world.inits)
            deadline = time.monotonic() + _ACK_S
            while has_begun and self.link.connected and not self._acked and time.monotonic() < deadline:
                self._take_commands(deadline - time.monotonic())

        self.unrecorded.backlog.close()
        self.over = True
        self._order(finish, 0.0)
        # Whoever calls stop() wants the data, and a pipeline in this process has it only with the ack.
        self._thread.join(EXIT_BUDGET_S if exits else _STOP_S)

    def close_descriptors(self) -> None:
        self.link.close()
        spawn.let_go()

    @property
    def finished(self) -> bool:
        return not self._thread.is_alive()

    def stop_collecting(self) -> None:
        self.over = True
        self.unrecorded.backlog.close()
        if intercepts.watching is self.calls:
            intercepts.watching = graphs.watching = None
        if probe := self.reporter.probe:
            if kernels.active is probe:
                kernels.active = None
            probe.stop()

    def _run(self) -> None:
        try:
            while not self._ending:
                if self._orders:
                    work, done = self._orders[0]
                    work()
                    self._orders.popleft()
                    done.set()
                else:
                    self._turn()
        except spawn.AgentUnavailable:
            pass
        except Exception as error:
            swallow("the hook", error)
        finally:
            self.stop_collecting()
            if not self._stays_watched:
                self.close_descriptors()
            if self.last_op:
                self.last_op.close()
            while self._orders:
                self._orders.popleft()[1].set()

    def _turn(self) -> None:
        if self.foresee and time.monotonic() >= self._look_at:
            self._follow_start()
        self.on_turn()
        # Even while no agent takes reports, since an op that is not let go of keeps its tensors alive.
        if self.reporter.probe and (self.link.backed_up or not self.link.connected or self._has_left):
            self.reporter.probe.sweep()
        if self._has_left or not self._connect():
            self._take_commands(_LOOK_S / 2)
            return
        self._send_answers()
        if not self.link.backed_up and time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _LOOK_S
            self.reporter.tick()
            self._due_at = self._due_at and time.monotonic() + self.reporter.next_tick_s()
            spawn.reap()
        self._take_commands(0.25 if self.link.backed_up else self._due_at - time.monotonic())

    def _report(self, tick: Callable[[], None]) -> None:
        if self.link.connected and not (self.link.backed_up or self._has_left):
            self._send_answers()
            tick()

    def _follow_start(self) -> None:
        """Reports a start to the agent that it would have now.

        Until init_process_group the script may change its settings, or turn out to be a launcher.
        """
        self._look_at = time.monotonic() + _LOOK_S
        attempt = self.foresee() if self.foresee else None
        spawner = attempt and attempt.spawner
        if attempt is not self._attempt or (spawner and spawner.has_other_agent(self.link.agent)):
            self._move_to(attempt)

    def _move_to(self, attempt: Attempt | None) -> None:
        was_early = self._attempt is not None and not self._attempt.world.inits
        self.link.set_aside(
            {"type": "bye", "reason": WITHDRAW, "at_ns": time.time_ns()} if was_early else None
        )
        self._attempt, self._has_left, self._acked = attempt, False, False
        if attempt:
            self.reporter.begin(attempt.world, attempt.settings)
        else:
            self.link.take(None)

    def _be_dismissed(self) -> None:
        """An agent that was started before init_process_group has turned out not to be the node's."""
        self.link.disconnect()
        if self._attempt and (spawner := self._attempt.spawner):
            spawner.may_start = not spawner.is_early

    def _take_name(self, message: Message) -> None:
        if attempt := self._attempt:
            name = Identity(message["run"], message["attempt"])
            attempt.proposal = attempt.proposal._replace(in_use=name)

    def _connect(self) -> bool:
        if self.link.connected or self._attempt is None:
            return self.link.connected
        if (connection := self._attempt.connector()) is None:
            return False
        self.link.take(connection)
        if self.last_op:
            self.link.attach(self.last_op.fileno())
        self.link.send({**self._attempt.hello, "type": "hello", "sent_until_ns": self.reporter.sent_until_ns})
        self._identity_sent, self._due_at = None, 0.0
        self.reporter.restart()
        return True

    def _send_answers(self) -> None:
        identity = self._attempt and self._attempt.identity
        if identity and identity != self._identity_sent:
            self._identity_sent = identity
            self.link.send({"type": "identity", **identity._asdict()})
        while self.answers.ready:
            self.link.send(*self.answers.ready.popleft())

    def _take_commands(self, timeout_s: float) -> None:
        for message in self.link.wait(timeout_s):
            if message["type"] == "ack":
                self._acked = True
            elif not self._has_left:
                self._commands[message["type"]](message)

    def _refresh(self) -> None:
        self.reporter.refresh()
        self._due_at = 0.0

    def _send_stacks(self) -> None:
        """Sends the ring's stacks.

        A report that is due goes first, since the launcher may be about to end the rank.
        """
        if not self._orders:
            if not self._due_at:
                self.reporter.tick()
            self.reporter.send_stacks()

    def _leave(self, bye: Message) -> None:
        """The first call sends the last report. A second tells whether an exception has ended the process."""
        is_first, self._has_left, raised = not self._has_left, True, "exception" in bye
        if self.reporter.probe:
            self.reporter.probe.let_go()
        if not self.link.connected:
            return
        if is_first:
            self._send_answers()
            self.reporter.last_tick(clean=not raised)
        self.link.send({**bye, "type": "bye"})
        # Only now: the launcher may end this rank at any moment, and its exception matters more.
        if is_first and raised and self.calls.sites:
            self.reporter.send_stacks()
        deadline = time.monotonic() + EXIT_BUDGET_S
        while self.link.backed_up and time.monotonic() < deadline:
            self._take_commands(deadline - time.monotonic())
