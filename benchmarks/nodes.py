"""What a large job's agents ask of its store, and how soon their leader has the verdict.

python -m benchmarks.nodes [--nodes 2048] [--calm-seconds 30] [--fault sleep|link]

The store is torch's own, in a process of its own. The leader runs its real code here. One more process plays
all the other nodes, each on its own connection: it sends what their real code sent in a rehearsal, at the
times at which they would. The figure runs from the moment at which the waits pass the threshold until the
leader's state machine has decided to tell, and the message is worded.
"""

import argparse
import gc
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from fr_otel.agent.cluster import posts
from fr_otel.agent.cluster.boards import StoreBoard
from fr_otel.agent.cluster.publisher import Publisher, Update
from fr_otel.agent.cluster.tcp_store import TcpStore
from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.incident.state import Effect, State, step
from fr_otel.messages.verdict_words import explain
from fr_otel.model.network import PROVING_TRIES, Address, Network, Route
from fr_otel.runfolder.layout import NodeReport
from fr_otel.runfolder.peers import aged
from tests.harness.crowd import PER_NODE, Node, store_process, with_marks
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

CULPRIT, STALL_S, TICK_S = 13, 30.0, 0.25


class Rehearsal(dict):
    put = dict.__setitem__

    def enrol(self, _):
        pass


def with_links(job, waited_s=None, dead=None):
    """Each node talks to eight others, the most that it reports. `dead` is a node that none can reach."""
    count = len(job.ranks) // PER_NODE

    def ip(node):
        return f"10.{node // 256}.{node % 256}.{random.Random(node).randrange(256)}"

    def route(node, peer):
        if waited_s is None:
            return Route(
                ip(node),
                ip(peer),
                busy=round(random.uniform(0.1, 0.2), 4),
                bytes_per_s=random.randrange(10**9),
            )
        at = round(123456.7 - waited_s + random.random() / 2, 1)
        return Route(ip(node), ip(peer), *((41000, PROVING_TRIES) if dead in (node, peer) else (0, 0)), at)

    def network(node):
        routes = tuple(route(node, (node + step) % count) for step in (1, -1, 2, -2, 16, -16, 64, -64))
        return Network((Address(ip(node), "eth1", ports=(32901, 60877)),), routes, 123456.7 * bool(waited_s))

    ranks = (r if r.rank % PER_NODE else replace(r, network=network(r.rank // PER_NODE)) for r in job.ranks)
    return replace(job, ranks=tuple(ranks))


def rehearse(job, node):
    """The report and the beat that the node's real code posts."""
    board, own = Rehearsal(), replace(job, ranks=job.ranks[node : node + PER_NODE], partial=True)
    periods = posts.periods_of(own, StoreBoard.least_periods_s)
    update = Update(NodeReport(f"node-{node}", f"node-{node}", own, time.time_ns()), {})
    Publisher(board, node, False).post(update, None, periods, periods.calm_s, False, 100.0)
    return board[posts.report_key(node)], posts.unpack(board[posts.beat_key(node)], posts.Beat), periods


def play_others(port, scripts, ready, hang_at):
    boards = {node: StoreBoard(TcpStore("127.0.0.1", port, 600), "1-abc") for node in scripts}
    for node, board in boards.items():
        board.put(posts.report_key(node), scripts[node][0][0])
        board.enrol(node)
    periods = next(iter(scripts.values()))[0][2]
    due = {node: time.time() + random.random() * periods.calm_s for node in boards}
    reported = set()
    ready.set()
    while True:
        now = time.time()
        waited_s = now - hang_at.value - STALL_S / 2
        # The culprit's node beats at its first tick after its rank has been still for the threshold.
        if waited_s > STALL_S / 2 + TICK_S / 2 and "urgent" not in reported:
            reported.add("urgent")
            due[CULPRIT // PER_NODE * PER_NODE] = now
        for node in [node for node, at in due.items() if at <= now]:
            report, beat, _ = scripts[node][waited_s > 0]
            boards[node].get([posts.HEAD])
            if waited_s > 0 and node not in reported:
                reported.add(node)
                boards[node].put(posts.report_key(node), report)
            period_s = max(0.5, periods.alert_s if waited_s > 0 else periods.calm_s)
            age_s = waited_s if waited_s > 0 else now % 1000
            boards[node].put(posts.beat_key(node), posts.pack(replace(beat, age_s=age_s, period_s=period_s)))
            # It takes its turn at the first tick after seven tenths of the period.
            due[node] = now + 0.7 * period_s + TICK_S / 2
        time.sleep(0.02)


def tell(leader, hung, hang_at):
    """Ticks as the agent does, until the verdict is worded. Also returns its CPU time since the threshold."""
    state, effects = State(), []
    used_s = 0.0
    while Effect.TELL not in effects:
        began, cpu_began = time.time(), time.process_time()
        leader.turn_with(hung, [aged(rank, began - hang_at - STALL_S / 2) for rank in hung.ranks])
        merged = leader.exchange.view.merged
        found = Findings(
            merged.verdict, merged.job, merged.verdict, True, merged.awaited, took_s=merged.took_s
        )
        state, effects = step(state, found, time.monotonic(), False)
        if effects:
            explain(merged.job, merged.verdict)
        used_s += (time.process_time() - cpu_began) * (time.time() > hang_at + STALL_S)
        time.sleep(0 if effects else 0.05 if state.candidate else max(0, began + TICK_S - time.time()))
    return merged.verdict, used_s


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def call_us(client):
    began = time.perf_counter()
    client.add("torch's own", 1)
    return (time.perf_counter() - began) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--calm-seconds", type=float, default=30)
    parser.add_argument("--fault", choices=("sleep", "link"), default="sleep")
    options = parser.parse_args()
    count = options.nodes
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    is_link, its_node = options.fault == "link", CULPRIT // PER_NODE
    culprits = tuple(range(its_node * PER_NODE, (its_node + 1) * PER_NODE)) if is_link else (CULPRIT,)
    fault = Fault("network" if is_link else "sleep", CULPRIT, at=0.65 if is_link else 0.5)
    cluster = Simulated(Layout(PER_NODE, 4, count // 4), (fault,), "nccl")
    calm, hung = cluster.job(age_s=0.1), with_marks(cluster.job(age_s=STALL_S / 2))
    calm, hung = with_links(calm), with_links(hung, STALL_S / 2, its_node if is_link else None)
    scripts = {n: (rehearse(calm, n), rehearse(hung, n)) for n in range(PER_NODE, count * PER_NODE, PER_NODE)}
    sizes = [statistics.mean(len(script[phase][0]) for script in scripts.values()) for phase in (0, 1)]
    print(f"{count} nodes; a report has {sizes[0]:.0f} bytes when calm and {sizes[1]:.0f} in a hang")
    calm, hung = (replace(job, ranks=job.ranks[:PER_NODE]) for job in (calm, hung))
    del cluster

    server, port = store_process()
    ready, hang_at = multiprocessing.Event(), multiprocessing.Value("d", 1e18)
    idle_server, idle_port = store_process()
    others = multiprocessing.Process(target=play_others, args=(port, scripts, ready, hang_at), daemon=True)
    others.start()
    from torch.distributed import TCPStore

    clients = TCPStore("127.0.0.1", port), TCPStore("127.0.0.1", idle_port)
    ready.wait()
    # As the agent does.
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    with tempfile.TemporaryDirectory() as folder:
        leader = Node(0, Path(folder), port)
        while not leader.turn_with(calm, calm.ranks) or leader.exchange.view.merged.job.partial:
            time.sleep(0.25)
        began, used, own, calls = time.time(), cpu_s(server.pid), time.process_time(), ([], [])
        while time.time() < began + options.calm_seconds:
            leader.turn_with(calm, calm.ranks)
            for _ in range(5):
                for times, client in zip(calls, clients, strict=True):
                    time.sleep(0.05)
                    times.append(call_us(client))
        print(
            f"calm: the store takes {(cpu_s(server.pid) - used) / (time.time() - began):.1%} of a core, ",
            end="",
        )
        print(f"and the leader {(time.process_time() - own) / (time.time() - began):.1%}")
        for name, times in zip(("this store", "an idle one"), calls, strict=True):
            median, high = statistics.median(times), statistics.quantiles(times, n=100)[94]
            print(f"  torch's own call to {name}: median {median:.0f} µs, 95% within {high:.0f} µs")

        hang_at.value = time.time() - STALL_S / 2
        verdict, used_s = tell(leader, hung, hang_at.value)
        late_s = time.time() - hang_at.value - STALL_S
        print(f"hang: {verdict.kind.value} {verdict.culprits}, told {late_s:.1f} s after the threshold")
        print(f"  the leader took {used_s:.1f} s of CPU in that time")
    others.kill()
    for process in (server, idle_server):
        process.stdin.close()
    raise SystemExit(verdict.culprits != culprits)


if __name__ == "__main__":
    main()
