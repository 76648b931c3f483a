"""Shows a trace to real agents, one for each node, which meet in a store in memory."""

import random
import signal
from functools import partial

from fr_otel.config import Settings
from fr_otel.host.processes import Death
from tests.harness.agents import NO_FOLDER, Agent, Agents, FakeProcess
from tests.harness.sim.engine import START_NS
from tests.harness.sim.hook import HEARTBEAT_S, Hook, pid_of
from tests.harness.sim.host import Host
from tests.harness.sim.network import Ring


class Live(Agents):
    """Holds the clock, the store and the agents. Other keywords are settings, such as `stall_seconds`.

    Each node's clocks are set differently. A hook's message is up to `late_s` late, and it misses a share
    `lost` of its heartbeats. `blind` is for `Host`.
    """

    def __init__(self, trace, per_node=8, *, late_s=0.0, lost=0.0, blind=(), seed=0, run="sim", **settings):
        super().__init__()
        self.trace = trace
        self._random, self._late_s, self._lost = random.Random(seed), late_s, lost
        self._delivered_at = dict.fromkeys(range(trace.size), 0.0)
        self.settings = Settings(dir=NO_FOLDER, **settings)
        nodes = [range(first, min(first + per_node, trace.size)) for first in range(0, trace.size, per_node)]
        ring = Ring(trace, nodes)
        for node, ranks in enumerate(nodes):
            zero_at = self._random.uniform(1e3, 1e5)
            zero_ns = START_NS + int(self._random.uniform(-30e9, 30e9))
            hooks = [Hook(trace, rank, zero_at, zero_ns) for rank in ranks]
            host = Host(trace, hooks, self.clock, partial(ring.sockets, node), blind)
            self.agents.append(
                agent := Agent(
                    self.clock, self.settings, self.with_store(node, host.answer), zero_at, zero_ns
                )
            )
            for hook in hooks:
                self.clock.at(0.0, partial(self._start, agent, hook, host, *hook.hello(run, node, ranks)))

    def run(self, until_s):
        """Goes on until then, or until a rank is killed or all agents have ended."""
        self.clock.run(
            until_s, lambda: any(a.killed for a in self.agents) or all(a.is_over for a in self.agents)
        )
        return self

    def _start(self, agent, hook, host, hello, frames):
        rank = hook.own.rank
        process = FakeProcess(pid_of(rank), partial(host.is_stopped, pid_of(rank)))

        def hear(message):
            hook.must_dump |= message["type"] == "refresh"
            if message["type"] == "refresh":
                self.clock.at(self.clock.now + 0.01, partial(self._report, agent, hook))
            elif message["type"] == "stacks" and not hook.is_silent(self.clock.now):
                self._send(agent, rank, hook.stacks(self.clock.now))

        agent.join(hello, hear, process)
        self._send(agent, rank, frames)
        self.clock.at(self._random.uniform(0, 0.1), partial(self._beat, agent, hook))
        self.clock.at(hook.own.end.at, partial(self._end, agent, hook, process))

    def _beat(self, agent, hook):
        if self.clock.now < hook.own.end.at and not agent.is_over:
            self.clock.at(self.clock.now + HEARTBEAT_S, partial(self._beat, agent, hook))
            if self._random.random() >= self._lost:
                self._report(agent, hook)

    def _report(self, agent, hook):
        if self.clock.now < hook.own.end.at and not hook.is_silent(self.clock.now):
            self._send(agent, hook.own.rank, hook.tick(self.clock.now))

    def _send(self, agent, rank, frames):
        """A socket keeps the order."""
        at = max(self._delivered_at[rank], self.clock.now + self._random.uniform(0, self._late_s))
        self._delivered_at[rank] = at
        self.clock.at(at, lambda: [agent.receive(rank, *frame) for frame in frames])

    def _end(self, agent, hook, process):
        end, rank = hook.own.end, hook.own.rank

        def die():
            status = signal.Signals[end.signal] if end.signal else end.exit_code << 8
            process.death = Death(status, agent.now(), agent.now_ns())
            agent.notice_deaths()

        self._send(agent, rank, hook.bye())
        # Leaving takes a moment, and the hook waits for its agent.
        dies_at = self.clock.now if end.signal else self._delivered_at[rank] + 0.3
        self.clock.at(dies_at, die)
        self.clock.at(max(dies_at, self._delivered_at[rank]), partial(agent.disconnect, rank))
