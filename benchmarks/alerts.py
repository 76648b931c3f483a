"""What the default alerts and the dashboard of all runs cost a real Prometheus.

    python -m benchmarks.alerts [--ranks 16384] [--runs 200] [--server prometheus3]

Real agents watch a simulated job of two nodes. Their last metrics are copied to more nodes or more runs, and
loaded as half an hour of history, so that the server does nothing but evaluate.
Exits with 1 if the wrong rank is named, an evaluation of the alerts takes 1 s of CPU, or the
dashboard's queries take 2 s.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from dashboards import queries
from tests.harness.delivery import EPOCH_S, GRID_S, record
from tests.harness.prometheus import ALERTS, prometheus
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout
from tests.harness.sim.training import Fault, training
from tests.harness.waiting import wait_until

SCRAPE_S, PAST_S = 15, 1800
PER_NODE, CULPRIT = 8, 5
EVALUATIONS = 3
MOST_ALERTS_CPU_S, MOST_DASHBOARD_CPU_S = 1, 2
# The history runs ahead of the clock by as long as loading and measuring may take.
AHEAD_S = 420
FAULTS = {"healthy": (), "hung": (Fault("sleep", CULPRIT, 0.1),), "crashed": (Fault("raise", CULPRIT, 0.1),)}


@cache
def last_metrics(case):
    """For each of two nodes, {series: value} a minute into the job."""
    trace = play(training(Layout(dp=2 * PER_NODE, steps=100), *FAULTS[case], step_s=1), launcher_s=2)
    recording = record(Live(trace, PER_NODE), 12 * GRID_S)
    return [readings[max(readings)] for readings, _ in recording.nodes]


def copied(case, nodes, run, names):
    """(series, value) of a job of that many nodes, for the metrics in `names`. Node 1 is repeated."""
    for node in range(nodes):
        shift = max(node - 1, 0) * PER_NODE
        for series, value in last_metrics(case)[min(node, 1)].items():
            if (name := series.partition("{")[0]) in names:
                if name.startswith("fr_rank_") or "agent=" not in series:
                    series = re.sub(r'\brank="(\d+)"', lambda m, by=shift: f'rank="{int(m[1]) + by}"', series)
                series = series.replace("node-1", f"node-{node}").replace('run="sim"', f'run="run-{run}"')
                yield series.replace("0-00000000", f"0-{run:08x}"), value


def write_history(path, every_series, ahead_s):
    now_s = int(time.time())
    with open(path, "w") as out:
        for series, value in every_series:
            is_beat = series.startswith("fr_agent_heartbeat")
            value += (now_s - PAST_S - EPOCH_S) * (value > EPOCH_S / 2)
            for moment in range(now_s - PAST_S, now_s + ahead_s, SCRAPE_S):
                out.write(f"{series} {moment if is_beat else value} {moment}\n")
        out.write("# EOF\n")
    return now_s


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_alerts(case, ranks, server_name):
    names = set(re.findall(r"\bfr_\w+", ALERTS.read_text()))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history")
        write_history(path, copied(case, ranks // PER_NODE, 0, names), AHEAD_S)
        with prometheus(Path(folder), history=path, name=server_name) as server:

            def evaluated():
                before = server.rule_groups()[0]["lastEvaluation"]
                wait_until(
                    lambda: time.sleep(1) or server.rule_groups()[0]["lastEvaluation"] != before, "rules", 300
                )
                return cpu_s(server.process)

            wait_until(server.rule_groups, "the rules")
            readings = [evaluated() for _ in range(EVALUATIONS + 1)]
            named = sorted(int(labels.get("rank", -1)) for labels in server.firing())
    each_s = (readings[-1] - readings[0]) / EVALUATIONS
    print(f"  {case}: {each_s:.2f} s of CPU an evaluation; the alerts name {named}", flush=True)
    return named == [CULPRIT] * len(FAULTS[case]) and each_s < MOST_ALERTS_CPU_S


def measure_dashboard(runs, server_name):
    """One run in ten hangs, and one in ten has crashed."""
    names = set(re.findall(r"\bfr_\w+", (queries.FOLDER / "runs.json").read_text()))
    cases = [{0: "hung", 1: "crashed"}.get(run % 10, "healthy") for run in range(runs)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history")
        at_s = write_history(
            path, (s for run, case in enumerate(cases) for s in copied(case, 2, run, names)), 1
        )
        with prometheus(Path(folder), rules=(), history=path, name=server_name) as server:
            took, found = {}, {}
            for query in queries.interpolated("runs", range_s=PAST_S, scrape_s=SCRAPE_S):
                before_s = cpu_s(server.process)
                found[query.panel] = server.send(query, at_s, PAST_S)
                took[query.panel] = took.get(query.panel, 0) + cpu_s(server.process) - before_s
    troubled = [value for _, value in found["Stuck or crashed"]]
    dearest = ", ".join(f"{name} {took[name]:.2f}" for name in sorted(took, key=took.get)[::-1][:3])
    print(f"  {sum(took.values()):.2f} s of CPU for all queries; the dearest: {dearest}")
    return troubled == [runs - cases.count("healthy")] and sum(took.values()) < MOST_DASHBOARD_CPU_S


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=16384, help="of the alerts' one job; 0 leaves them out")
    parser.add_argument("--runs", type=int, default=200, help="of 16 ranks each; 0 leaves the dashboard out")
    parser.add_argument("--server", choices=("prometheus", "prometheus3"), default="prometheus")
    args, results = parser.parse_args(), []
    if args.ranks:
        print(f"the default alerts, on {args.ranks} ranks")
        results += (measure_alerts(case, args.ranks, args.server) for case in FAULTS)
    if args.runs:
        print(f"the dashboard of all runs, on {args.runs} runs")
        results.append(measure_dashboard(args.runs, args.server))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
