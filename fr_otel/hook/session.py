"""One rank's part in one attempt: the hook's thread, from `init_process_group` until the rank leaves."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from fr_otel.config import Settings
from fr_otel.hook import graphs, ptracer, sites
from fr_otel.hook.answers import Answers
from fr_otel.hook.calls import Calls
from fr_otel.hook.groups import Groups
from fr_otel.hook.guard import swallow
from fr_otel.hook.link import Connector, Link
from fr_otel.hook.reporter import Reporter
from fr_otel.hook.spawn import AgentUnavailable, Spawner
from fr_otel.hook.store import Agreement, Identity, Proposal, propose
from fr_otel.hook.torch import intercepts
from fr_otel.hook.torch.probe import kernels
from fr_otel.hook.torch.probe.last_op import LastOp
from fr_otel.hook.unrecorded import Unrecorded
from fr_otel.wire import Message

# How long the thread stays for the agent's ack, where the process itself stays.
_ACK_S = 15.0
_AGREEMENT_S = 1.0
_REPORT_NOW_S = 0.2


class Session:
    def __init__(self, connector: Connector, hello: Message, proposal: Proposal, settings: Settings) -> None:
        self.link = Link(connector)
        self.groups = Groups()
        self.sites = sites.Sites()
        self.calls = Calls(self.sites if settings.call_sites else None)
        self.calls.samples_all = settings.sample_ratio is not None or settings.step_traces
        self.graphs = graphs.Graphs(self.calls)
        self.unrecorded = Unrecorded(self.groups, self.calls, self.graphs)
        self.reporter = Reporter(self.link, self.groups, self.sites, self.calls, self.unrecorded, settings)
        self._agreement: Agreement | None = None
        self.answers = Answers(self)
        self.last_op: LastOp | None = None
        if isinstance(connector, Spawner):
            with contextlib.suppress(OSError):
                self.last_op = LastOp()
        self.proposal = proposal
        self.hello = hello
        self._connector = connector
        self._own_identity: Identity | None = None
        self._identity_sent: Identity | None = None
        self._byes: list[Message] = []
        self._acked = False
        self._watched = isinstance(connector, Spawner)
        # The thread has ended or is about to: nothing that the training thread notes would be collected.
        self.over = False
        self._commands: dict[str, Callable[[Message], None]] = {
            "refresh": lambda _: self._refresh(),
            "stacks": lambda _: self._send_stacks(),
            "ptracer": lambda message: ptracer.allow(message["pid"]),
            "ask": self.answers.ask,
            "ack": lambda _: setattr(self, "_acked", True),
        }
        self._due_at = 0.0
        self._introduced = threading.Event()
        self._flushed = threading.Event()
        # Clear while the training thread wants a report.
        self._reported = threading.Event()
        self._reported.set()
        self._thread = threading.Thread(target=self._run, name="fr-otel-hook", daemon=True)

    @property
    def identity(self) -> Identity | None:
        return (
            self._agreement.identity if self._agreement and self._agreement.identity else self._own_identity
        )

    @property
    def was_skipped(self) -> bool:
        """No agent has heard of it, because those of earlier attempts are still at work."""
        return isinstance(self._connector, Spawner) and self._connector.waits_for_slot

    def start(self) -> None:
        """Returns once the agent's socket knows the rank, which may hold the GIL from then on."""
        self._thread.start()
        self._introduced.wait(1.0)

    def initialized(self, store: Any, identity: Identity | None) -> None:
        """`identity` is that of an earlier session of the same attempt."""
        if identity or self.proposal.world_size == 1:
            self._own_identity = identity or propose(self.proposal)
        elif store is not None:
            self._agreement = Agreement(store, self.proposal, self.link.wake)
            # A client serves one call at a time, and the job's next may wait there for as long as it hangs.
            self._agreement.settled.wait(_AGREEMENT_S)
        self.reporter.initialized_at = time.monotonic()
        self._due_at = 0.0
        self.link.wake()
        if self.over:
            self._stop_collecting()

    def report_now(self) -> None:
        """Before a call that keeps the GIL. It does not wait again for a hook that has yet to answer."""
        if self._reported.is_set():
            self._reported.clear()
            self.link.wake()
            self._reported.wait(_REPORT_NOW_S)

    def close_descriptors(self) -> None:
        self.link.close()
        if isinstance(self._connector, Spawner):
            self._connector.let_go()

    def end_watch(self) -> None:
        """The process is not on its way out after all."""
        self._watched = False
        if self._acked:
            self._thread.join(1.0)
            self.close_descriptors()

    def _stop_collecting(self) -> None:
        self.over = True
        self.unrecorded.backlog.close()
        if self._agreement:
            self._agreement.close()
        if intercepts.watching is self.calls:
            intercepts.watching = graphs.watching = None
        if probe := self.reporter.probe:
            if kernels.active is probe:
                kernels.active = None
            probe.stop()

    def leave(self, bye: Message) -> None:
        self.unrecorded.backlog.close()
        self._byes.append(bye)
        self.link.wake()

    def wait_until_flushed(self, timeout_s: float) -> None:
        self._flushed.wait(timeout_s)

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._agreement:
            self._agreement.join(max(0.0, deadline - time.monotonic()))

    @property
    def finished(self) -> bool:
        return not self._thread.is_alive()

    def _refresh(self) -> None:
        self.reporter.refresh()
        self._due_at = 0.0

    def _send_stacks(self) -> None:
        """After a report that is due, which matters more where the launcher is about to end the rank."""
        if not self._byes:
            if not self._due_at:
                self.reporter.tick()
            self.reporter.send_stacks()

    def _run(self) -> None:
        try:
            while not self._byes:
                self._turn()
            self._send_last_report()
        except AgentUnavailable:
            pass
        except Exception as error:
            swallow("the hook", error)
        finally:
            self._stop_collecting()
            # While it is open, the agent watches the process for a hang on its way out.
            if not (self._acked and self._watched):
                self.close_descriptors()
            if self.last_op:
                self.last_op.close()
            self._introduced.set()
            self._flushed.set()

    def _turn(self) -> None:
        # Even while no agent takes reports, since an op that is not let go of keeps its tensors alive.
        if self.reporter.probe and (self.link.backed_up or not self.link.connected):
            self.reporter.probe.sweep()
        if not self._connect():
            self._take_commands(0.02 if not self._introduced.is_set() else 0.25)
            return
        self._send_answers()
        if self.link.backed_up:
            self._take_commands(0.25)
            return
        wanted = not self._reported.is_set()
        if wanted or time.monotonic() >= self._due_at:
            self.reporter.tick()
            if wanted:
                self._reported.set()
            self._due_at = time.monotonic() + self.reporter.next_tick_s()
            if isinstance(self._connector, Spawner):
                self._connector.reap()
        self._take_commands(self._due_at - time.monotonic())

    def _connect(self) -> bool:
        if self.link.connected:
            return True
        if not self.link.connect():
            if self.was_skipped:
                self._introduced.set()
            return False
        if self.last_op:
            self.link.attach(self.last_op.fileno())
        self.link.send({**self.hello, "type": "hello", "sent_until_ns": self.reporter.sent_until_ns})
        self._identity_sent = None
        self.reporter.restart()
        self._introduced.set()
        return True

    def _send_answers(self) -> None:
        identity = self.identity
        if identity and identity != self._identity_sent:
            self._identity_sent = identity
            self.link.send({"type": "identity", **identity._asdict()})
        while self.answers.ready:
            self.link.send(*self.answers.ready.popleft())

    def _take_commands(self, timeout_s: float) -> None:
        for message in self.link.wait(timeout_s):
            self._commands[message["type"]](message)

    def _send_last_report(self) -> None:
        if isinstance(self._connector, Spawner):
            self._connector.let_go()
        if self._agreement:
            self._agreement.settled.wait(_AGREEMENT_S)
            self._agreement.close()
        if self.reporter.probe:
            self.reporter.probe.stop()
        if not self.link.connected:
            return
        self._send_answers()
        raised = "exception" in self._byes[0]
        self.reporter.last_tick(clean=not raised)
        if raised and self.calls.sites:
            # The launcher may end this rank at any moment, and its exception matters more.
            self.link.send({**self._byes.pop(0), "type": "bye"})
            self.reporter.send_stacks()
        deadline = time.monotonic() + _ACK_S
        while self.link.connected and not self._acked and time.monotonic() < deadline:
            while self._byes:
                self.link.send({**self._byes.pop(0), "type": "bye"})
            if not self.link.backed_up:
                self._flushed.set()
            self._take_commands(deadline - time.monotonic())
