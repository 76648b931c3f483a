"""The real agent on a fake clock, with no thread, socket or file of its own, for simulations and replays."""

import contextlib
import heapq
import itertools
import math
import os
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from prometheus_client import CollectorRegistry, generate_latest

from fr_otel import stderr
from fr_otel.agent import node
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.hello import read_hello
from fr_otel.agent.shutdown import Phase
from fr_otel.export.metrics.scrape import Collector
from fr_otel.model.verdict import Verdict
from tests.harness.crowd import MemoryStore

_BACKGROUND_S = 0.01
NO_FOLDER = "/dev/null/runs"


class Clock:
    """Holds the time, and the calls that are due later."""

    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def at(self, moment, call):
        if moment < math.inf:
            heapq.heappush(self._due, (moment, next(self._order), call))

    def run(self, until, is_over=lambda: False):
        while self._due and self._due[0][0] <= until and not is_over():
            moment, _, call = heapq.heappop(self._due)
            self.now = max(self.now, moment)
            call()
        self.now = self.now if is_over() else max(self.now, until)


class Told(NamedTuple):
    """A message in the job's log."""

    at: float
    verdict: Verdict
    lines: tuple[str, ...]

    @property
    def word(self):
        return self.lines[0].split()[0]


class Unanswered(Exception):
    """Background work that raises this gets no result, as if it had failed."""


class FakeProcess:
    queued_s = 0.0
    born_at = None

    def __init__(self, pid, is_stopped):
        self.pid, self.death, self.lacked_memory, self._is_stopped = pid, None, False, is_stopped

    stopped = property(lambda self: self._is_stopped())
    gone = property(lambda self: self.death is not None)


class _NoEvidence(node.EvidenceWriter):
    def _run(self):
        pass

    def update(self, update):
        pass


class Agent(Outside):
    """One node's agent, and its loop and outside too. It keeps what the agent says, shows and kills.

    `answer(function, *args)` stands for the host. The agent's clocks read `zero_at` and `zero_ns` at time 0.
    """

    # The one whose background work is running.
    _working = None

    def __init__(self, clock, settings, answer, zero_at, zero_ns, ticks_itself=True):
        self._ticks_itself = ticks_itself
        self.clock, self.failures, self.outside = clock, Failures(), self
        self.node, self.trackers = None, {}
        self.lines, self.told, self.killed = [], [], {}
        # The verdict in its metrics at each tick, with the time.
        self.shown = []
        # Its node's ranks as it saw them at its last tick.
        self.job = None
        # For how long the background work that is running has blocked.
        self.blocked_s = 0.0
        self._settings, self._answer, self._zero_at, self._zero_ns = settings, answer, zero_at, zero_ns
        self._collector, self._said, self._publish = Collector(), {}, lambda: None
        self._tick_at, self._stopped = math.inf, False

    def now(self):
        return self._zero_at + self.clock.now + self.blocked_s

    def now_ns(self):
        return self._zero_ns + int((self.clock.now + self.blocked_s) * 1e9)

    def call(self, function, /, *args, **kwargs):
        if function.__name__ == "kill":
            self.killed.setdefault(args[0], self.clock.now)
        elif function.__name__ == "learned_limits":
            # It finds no earlier attempt.
            return function(*args)
        elif function.__name__ not in ("remove_socket", "avoid"):
            return self._answer(function, *args, **kwargs)

    @property
    def is_in_background(self):
        return Agent._working is self

    @classmethod
    def block(cls, seconds):
        """The background work that is running waits for this long."""
        cls._working.blocked_s += seconds

    def call_soon(self, call):
        self.clock.at(self.clock.now, lambda: self._act(call))

    def suspensions(self, since, now):
        return []

    def in_background(self, work, then):
        result, Agent._working = None, self
        with self.failures.guard("other"), contextlib.suppress(Unanswered):
            result = work()
        took_s, self.blocked_s, Agent._working = _BACKGROUND_S + self.blocked_s, 0.0, None
        self.clock.at(self.clock.now + took_s, lambda: self._act(lambda: then(result)))

    @property
    def is_over(self):
        return self._stopped or (self.node is not None and self.node.shutdown.phase > Phase.AWAITING_STATUS)

    def stop(self):
        """The agent is killed, or its node is gone."""
        self._stopped = True

    def join(self, message, send, process):
        def join():
            hello = read_hello(message)
            self.node = self.node or self._make_node(hello)
            self.trackers[hello.rank] = self.node.join(hello, send, process)

        self._act(join)

    def receive(self, rank, message, blob=b""):
        self._act(lambda: self.node.receive(self.trackers[rank], message, blob))

    def disconnect(self, rank, last_op=b""):
        self._act(lambda: self.trackers[rank].disconnect(last_op))
        self.notice_deaths()

    def tick(self):
        self._act(lambda: self.node.tick(self.now()))

    def tick_on_if_ending(self):
        """Once its ranks have left it needs nothing more from them, so it can go on beyond a recording."""
        self._ticks_itself = bool(self.node and self.node.ranks.all_left)
        self._act(lambda: None)

    def notice_deaths(self):
        self._act(lambda: self.node and self.node.ranks.take_deaths(self.now()))

    def exposition(self):
        """The text of /metrics. Building the samples is most of a tick's cost, so it waits until now."""
        self._publish()
        registry = CollectorRegistry()
        registry.register(self._collector)
        return generate_latest(registry).decode()

    def _make_node(self, hello):
        agent = self

        class Telemetry(node.Telemetry):
            def log(self, verdict, lines, *more):
                agent.told.append(Told(agent.clock.now, verdict, tuple(lines)))

            def publish_metrics(self, job, verdict, more, *rest):
                agent.job = job
                agent.shown.append((agent.clock.now, verdict))
                publish, more = super().publish_metrics, list(more)
                agent._publish = lambda: publish(job, verdict, more, *rest)

        def no_inspector(*_):
            return SimpleNamespace(announce=lambda *_: None, withdraw=lambda: None)

        parts = {"EvidenceWriter": _NoEvidence, "Inspector": no_inspector, "Telemetry": Telemetry}
        plain = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        with mock.patch.multiple(node, **parts), mock.patch.dict(os.environ, plain, clear=True):
            return node.Node(self, Hosting(self._settings, collector=self._collector), hello, self.now())

    @contextlib.contextmanager
    def _own_log(self):
        before = stderr._write, stderr._said, stderr._waiting
        stderr._write = lambda data: self.lines.extend(data.decode().splitlines())
        stderr._said, stderr._waiting = self._said, None
        try:
            yield
        finally:
            stderr._write, stderr._said, stderr._waiting = before

    def _act(self, call):
        if self.is_over:
            return
        with self._own_log():
            call()
        # The agent's guards would hide what a test must show.
        assert not any(self.failures.counts.values()), self.failures.log()
        if not (self.node and self._ticks_itself):
            return
        if (due_at := max(self.node.due_at - self._zero_at, self.clock.now)) < self._tick_at:
            self._tick_at = due_at
            self.clock.at(due_at, lambda: self._tick(due_at))

    def _tick(self, due_at):
        if due_at == self._tick_at:
            self._tick_at = math.inf
            self.tick()


class Agents:
    """Holds a job's agents, their clock, and the store in which they meet. They share no folder."""

    def __init__(self):
        self.clock, self.store, self.agents = Clock(), MemoryStore(Agent.block), []

    @property
    def told(self):
        """All nodes' messages, in order."""
        return sorted((told for agent in self.agents for told in agent.told), key=lambda told: told.at)

    @property
    def shown(self):
        """The verdict in each node's metrics at each of its ticks, with the time."""
        return sorted((pair for agent in self.agents for pair in agent.shown), key=lambda pair: pair[0])

    @property
    def killed_at(self):
        return min((at for agent in self.agents for at in agent.killed.values()), default=None)

    def log(self):
        return "\n".join(f"node {n}: {line}" for n, agent in enumerate(self.agents) for line in agent.lines)

    def with_store(self, node, answer):
        def with_store(function, *args):
            if function.__name__ == "TcpStore":
                return self.store.connect(*args, is_on_this_host=node == 0)
            if function.__name__ in ("FolderBoard", "folders_of_worlds"):
                raise OSError("the nodes share no folder")
            return answer(function, *args)

        return with_store
