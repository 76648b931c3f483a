"""Records what simulated agents serve, and delivers that to a real Prometheus or to promtool's own clock."""

import contextlib
import json
import re
import subprocess
from dataclasses import dataclass, replace
from typing import NamedTuple

import yaml

from tests.harness.prometheus import ALERTS, http_server
from tests.harness.servers import program
from tests.harness.sim.engine import START_NS

EPOCH_S = START_NS // 10**9
# Agents are read this often, so scrapes and pushes fall on its multiples.
GRID_S = 5
EVALUATION_S = 15
_INSTANTS = re.compile(r"fr_job_state\{|\w+_time_seconds\{")


def _shifted(reading, by_s):
    return {one: value + by_s if value and _INSTANTS.match(one) else value for one, value in reading.items()}


class Node(NamedTuple):
    # {moment: {series, as Prometheus writes it: value}}
    readings: dict
    # Its last reading is a final state, which it serves until a scrape. Otherwise it was killed, or runs on.
    finished: bool


@dataclass(frozen=True)
class Recording:
    """One attempt: each node's metrics over time, and the messages in its log."""

    nodes: tuple[Node, ...]
    told: tuple
    run: str = "sim"
    attempt: str = "0-00000000"
    begins_s: int = 0

    def reading(self, index, at_s):
        """What the node's agent serves at that moment, or None. A final state stays."""
        readings, finished = self.nodes[index]
        at_s = int(at_s - self.begins_s) // GRID_S * GRID_S
        found = readings.get(min(at_s, max(readings)) if finished else at_s)
        names = f'attempt="{self.attempt}"', f"run={json.dumps(self.run, ensure_ascii=False)}"
        return found and {
            series.replace('attempt="0-00000000"', names[0]).replace('run="sim"', names[1]): value
            for series, value in _shifted(found, self.begins_s).items()
        }

    def is_over(self, index, at_s):
        readings, finished = self.nodes[index]
        return finished and at_s - self.begins_s >= max(readings)

    def later(self, number, begins_s):
        """The same job as another attempt of its run."""
        return replace(self, attempt=f"{number}{self.attempt[1:]}", begins_s=begins_s)


def record(live, until_s, lost=None):
    """Runs a `sim.live.Live`. `lost` is {node: the moment at which its agent is killed}.

    The simulator sets the nodes' clocks up to a minute apart. The recording has them agree, as NTP does.
    """
    readings, over = [{} for _ in live.agents], set()
    for at_s in range(GRID_S, until_s + 1, GRID_S):
        live.run(at_s)
        for index, agent in enumerate(live.agents):
            if at_s >= (lost or {}).get(index, until_s + 1):
                agent.stop()
            elif index not in over:
                lines = (line.rpartition(" ") for line in agent.exposition().splitlines() if line[0] != "#")
                ahead_s = agent.now_ns() / 1e9 - EPOCH_S - live.clock.now
                readings[index][at_s] = _shifted({one: float(value) for one, _, value in lines}, -ahead_s)
                over |= {index} if agent.is_over else set()
    nodes = tuple(Node(own, index in over) for index, own in enumerate(readings))
    return Recording(
        nodes, tuple(sorted((one for a in live.agents for one in a.told), key=lambda one: one.at))
    )


def _of_a_pod(index):
    return f',namespace="team",owner="ada",pod="pod-{index}"'


@dataclass(frozen=True)
class Scraped:
    """Each node at its own moments. A series that vanishes goes stale; the final state is served once."""

    every_s: int
    # Scrapes in the interval from each of these moments fail.
    failures: tuple = ()
    # As a PodMonitor does it, with the pod's labels.
    pods: bool = False

    def deliver(self, job, end_s):
        for index in range(len(job.nodes)):
            target = f'job="any",instance="{job.attempt}-node-{index}"'
            target += _of_a_pod(index) * self.pods
            before, served_final = {}, False
            for at_s in range(index * GRID_S % self.every_s, end_s + 1, self.every_s):
                fails = any(0 <= at_s - when < self.every_s for when in self.failures)
                now = {} if served_final or fails else job.reading(index, at_s) or {}
                served_final |= bool(now) and job.is_over(index, at_s)
                for series, value in (dict.fromkeys(before, "vanished" if now else "stale") | now).items():
                    yield f"{series[:-1]},{target}}}", at_s, value
                before = now


@dataclass(frozen=True)
class Pushed:
    """A series that vanishes is sent as 0 three times, and then lingers. The final state goes out at once."""

    every_s: int = 10
    # As an agent in a pod does it.
    pods: bool = False

    def deliver(self, job, end_s):
        for index in range(len(job.nodes)):
            zeros, target = {}, 'job="pushed"' + _of_a_pod(index) * self.pods
            for at_s in range(0, end_s + 1, GRID_S):
                now, over = job.reading(index, at_s), job.is_over(index, at_s)
                if now and (over or at_s % self.every_s == index * GRID_S % self.every_s):
                    zeros = {series: left - 1 for series, left in zeros.items() if left} | dict.fromkeys(
                        now, 3
                    )
                    yield from ((f"{one[:-1]},{target}}}", at_s, now.get(one, 0)) for one in zeros)
                if over:
                    break


class Seen(NamedTuple):
    labels: dict
    first_s: float
    last_s: float
    # It fired at every evaluation in between.
    unbroken: bool


def _values(points):
    parts, cursor = [], 0
    for step, value in sorted((at_s // GRID_S, value) for at_s, value in points.items()):
        parts += [f"_x{step - cursor}"] if step > cursor else []
        parts.append("stale" if isinstance(value, str) else f"{value:.3f}")
        cursor = step + 1
    return " ".join(parts)


def _deliver(deliveries, end_s):
    series = {}
    for job, transport in deliveries:
        for name, at_s, value in transport.deliver(job, end_s):
            series.setdefault(name, {})[at_s] = value
    return series


def named(alert):
    return alert.labels["alertname"], int(alert.labels["rank"]) if "rank" in alert.labels else None


def alerts_by_run(tmp_path, deliveries, end_s, rules=(ALERTS,), also=None):
    """Plays every (recording, transport) in one Prometheus. For each run: the alerts that ever fired.

    `also` has more series, as {series: {moment: value}}.
    """
    read = set(re.findall(r"\w+", "".join(path.read_text() for path in rules)))
    series = _deliver(deliveries, end_s) | (also or {})
    series = {name: points for name, points in series.items() if name.partition("{")[0] in read}
    groups = [group["name"] for path in rules for group in yaml.safe_load(path.read_text())["groups"]]
    firing = f'timestamp(ALERTS{{alertstate="firing"}})[{end_s}s:{EVALUATION_S}s]'
    queries = [f"{edge}_over_time({firing})" for edge in ("min", "max", "count")]
    test = {
        "interval": f"{GRID_S}s",
        "input_series": [{"series": name, "values": _values(points)} for name, points in series.items()],
        # promtool prints a result only where it is not the expected one, so expect what cannot be.
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{end_s}s", "exp_samples": [{"labels": "nothing", "value": 0}]}
            for query in queries
        ],
    }
    path = tmp_path / "replay.json"
    path.write_text(
        json.dumps(
            {
                "rule_files": list(map(str, rules)),
                "group_eval_order": groups,
                "evaluation_interval": f"{EVALUATION_S}s",
                "tests": [test],
            }
        )
    )
    done = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True, text=True)
    results = list(map(_parse, re.findall(r"^\s+got: ?(.*)$", done.stdout + done.stderr, re.M)))
    assert len(results) == len(queries), (done.stdout + done.stderr)[-3000:]
    firsts, lasts, counts = results
    found = {job.run: [] for job, _ in deliveries}
    for key, first_s in firsts.items():
        labels = {name: value for name, value in key if name != "alertstate"}
        unbroken = counts[key] > (lasts[key] - first_s) / EVALUATION_S
        found[labels["run"]].append(Seen(labels, first_s, lasts[key], unbroken))
    return found


def _parse(line):
    label = r'(\w+)=("(?:[^"\\]|\\.)*")'
    return {
        tuple((name, json.loads(text)) for name, text in re.findall(label, match["labels"])): float(
            match["value"]
        )
        for match in re.finditer(rf"\{{(?P<labels>(?:{label}(?:, )?)*)\}} (?P<value>[-+.\dE]+)", line)
    }


def history(path, deliveries, end_s):
    """Writes what was delivered as an OpenMetrics file for `prometheus(history=...)`, from `EPOCH_S` on.

    Such a file cannot mark a series stale, so one that vanishes from a live agent becomes 0.
    """
    lines = (
        f"{name} {0 if value == 'vanished' else value} {EPOCH_S + at_s}\n"
        for name, points in _deliver(deliveries, end_s).items()
        for at_s, value in sorted(points.items())
        if value != "stale"
    )
    path.write_text("".join(lines) + "# EOF\n")
    return path


@contextlib.contextmanager
def serving(jobs, at_s):
    """Serves the recordings as one /metrics, as they are at that moment."""

    def answer(method, path, body):
        readings = (job.reading(index, at_s) or {} for job in jobs for index in range(len(job.nodes)))
        text = "".join(f"{series} {value}\n" for reading in readings for series, value in reading.items())
        return 200, {"Content-Type": "text/plain; version=0.0.4"}, text.encode()

    with http_server(answer) as url:
        yield url


def hasty_rules(tmp_path):
    """The default alerts, evaluated every second, and firing without waiting."""
    text = re.sub(r"(?m)^( +interval): \w+$", r"\1: 1s", ALERTS.read_text())
    (tmp_path / ALERTS.name).write_text(re.sub(r"(?m)^( +for): \w+$", r"\1: 0s", text))
    return (tmp_path / ALERTS.name,)
