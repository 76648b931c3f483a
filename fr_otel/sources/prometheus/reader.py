"""Reads a job, with its agents' verdict, from its metrics in Prometheus.

All samples of one scrape or push bear one timestamp. Each agent's last heartbeat therefore picks out one
coherent report, and series that have gone stale, or linger after a push, never mix into it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import RUN_LABELS
from fr_otel.model.errors import InputError, SeveralRunsError
from fr_otel.model.snapshot import Job, Limits
from fr_otel.sources import attempts
from fr_otel.sources.prometheus.api import CLOCKS_S, Labels, Points, Prometheus, quoted
from fr_otel.sources.prometheus.live_runs import LIVE
from fr_otel.sources.prometheus.ranks import METRICS, Report, Series, snapshots
from fr_otel.sources.prometheus.reported import aftermath, agents_verdict, notes, speaker
from fr_otel.text import MOST_RANKS, printable

_LOOK_BACK_H = 24
# Reports this close together are fetched by one query.
_BATCH_S = 20
_MOST_QUERIES = 32
_BY_NAME = {metric.name: metric for metric in METRICS}

# The labels that Prometheus added, which tell a node's scraped copy from its pushed one.
_Source = frozenset[tuple[str, str]]


class _Heard(NamedTuple):
    agent: str
    source: _Source
    # The report's timestamp, and the node's clock in it.
    at_s: float
    clock_s: float
    interval_s: float
    silent_s: float
    owner: str

    @property
    def overdue(self) -> bool:
        """Returns whether it has missed two reports, and 15 s more have passed."""
        return self.silent_s > 2 * self.interval_s + 15


def read_prometheus(
    url: str, *, run: str | None = None, attempt: str | None = None, now_s: float | None = None
) -> Job:
    """Reads `run`, or the one that is alive, or else the last to report. `now_s` overrides the clock."""
    server = Prometheus(url)
    now_s = server.now() if now_s is None else now_s
    run, chosen = _choose(server, now_s, run, attempt)
    try:
        jobs = [_read(server, now_s, run, name, clocks) for name, clocks in chosen.items()]
    except (ValueError, OverflowError) as error:
        raise InputError(f"{server.url} holds metrics that fr-otel did not write: {error}") from None
    job = attempts.most_telling(jobs)
    return replace(job, notes=(*job.notes, *_firing_alerts(server, job, now_s)))


def _firing_alerts(server: Prometheus, job: Job, now_s: float) -> list[str]:
    """Returns a note for each alert that fires. Some show what no one attempt does, as a crash loop."""
    expr = f'ALERTS{{alertstate="firing", alertname=~"Training.*", run={quoted(job.run or "")}}}'
    found = set()
    for labels, _ in server.vector(expr, now_s):
        attempt = labels.get("attempt", job.attempt)
        whose = "" if attempt == job.attempt else f" for attempt {attempt}"
        found.add(printable(f"the alert {labels.get('alertname')} is firing{whose}", 200))
    return sorted(found)


def _read(server: Prometheus, now_s: float, run: str, attempt: str, clocks: dict[str, float]) -> Job:
    scope = f"run={quoted(run)},attempt={quoted(attempt)}"
    heard = _last_heard(server, scope, clocks, now_s)
    series = _series(server, scope, heard)

    def largest(name: str, default: float) -> float:
        return max((s.value for own in series.values() for s in own if s.name == name), default=0) or default

    limits = Limits(
        largest(gauges.STALL_THRESHOLD.name, Limits().stall_s),
        largest(gauges.INIT_THRESHOLD.name, Limits().init_s),
    )
    reports = [
        Report(one.agent, series.get(one.agent, []), one.clock_s, one.silent_s if one.overdue else None)
        for one in heard
    ]
    if (report := speaker(reports)) is None:
        raise InputError(
            f"{server.url} has no {gauges.JOB_STATE.name} for run {printable(run, 100)}. "
            "Jobs export it from fr-otel 0.2.0 on; for an older job, give its run's folder"
        )
    ranks, reported = snapshots(reports, report), agents_verdict(report, reports)
    world_size = int(largest(gauges.WORLD_SIZE.name, 0))
    if not ranks or not all(0 <= n <= MOST_RANKS for n in (world_size, ranks[0].rank, ranks[-1].rank)):
        raise InputError(f"{server.url} has no usable {gauges.STATE.name} for run {printable(run, 100)}")
    named = (*reported.culprits, *reported.awaited, *reported.waiting, *reported.suspects)
    if max(named, default=0) >= max(world_size, ranks[-1].rank + 1):
        raise ValueError("the verdict names a rank beyond the world's size")
    unseen = ["some ranks have never reported; check that every node is scraped or pushes"]
    return Job(
        ranks,
        world_size or None,
        run,
        attempt or None,
        limits,
        location=server.url,
        notes=(*unseen * (world_size > len(ranks)), *notes(report, reports)),
        reported=reported,
        owner=printable(max(one.owner for one in heard), 100) or None,
        aftermath=aftermath(report, ranks),
    )


def _choose(
    server: Prometheus, now_s: float, run: str | None, attempt: str | None
) -> tuple[str, dict[str, dict[str, float]]]:
    """Returns the run, and each agent's last heartbeat in its newest attempt and its live ones."""

    def last(name: str) -> list[tuple[Labels, float]]:
        expr = f"max by (run, attempt, agent) (last_over_time({name}[{_LOOK_BACK_H}h]))"
        return server.vector(expr, now_s + CLOCKS_S)

    runs: dict[str, dict[str, dict[str, float]]] = {}
    for labels, clock_s in last(gauges.HEARTBEAT.name):
        of_run = runs.setdefault(labels.get("run", ""), {})
        of_run.setdefault(labels.get("attempt", ""), {})[labels.get("agent", "")] = clock_s
    if not runs:
        raise InputError(f"{server.url} has no metrics from fr-otel in the last {_LOOK_BACK_H} hours")
    newest_first = sorted(runs, key=lambda name: -max(max(own.values()) for own in runs[name].values()))
    found = server.vector(f"count by (run, attempt) ({LIVE})", now_s)
    alive = {(labels.get("run", ""), labels.get("attempt", "")) for labels, _ in found}
    if run is None:
        names = [name for name in newest_first if any((name, own) in alive for own in runs[name])]
        if len(names) > 1:
            raise SeveralRunsError(
                f"{server.url} has several live runs; choose one with --run: {_some(names)}"
            )
        run = (names or newest_first)[0]
    if run not in runs:
        raise InputError(f"{server.url} has no run {printable(run, 100)!r}; it has: {_some(newest_first)}")
    starts = last(f"{gauges.START_TIME.name}{{run={quoted(run)}}}")
    started = {labels.get("attempt", ""): at_s for labels, at_s in sorted(starts, key=lambda pair: pair[1])}
    *earlier, newest = in_order = sorted(runs[run], key=lambda name: started.get(name, 0))
    # One that was killed and restarted looks alive for a while, but has not reported since the next began.
    beside = [
        name
        for name in earlier
        if (run, name) in alive and max(runs[run][name].values()) > started.get(newest, 0)
    ]
    chosen = [*beside, newest] if attempt is None else [attempts.named(attempt, in_order)]
    return run, {name: runs[run][name] for name in chosen}


def _some(names: list[str]) -> str:
    shown = ", ".join(printable(name, 100) for name in names[:20])
    return shown + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _source(labels: Labels, own: tuple[str, ...]) -> _Source:
    return frozenset(pair for pair in labels.items() if pair[0] not in ("__name__", *RUN_LABELS, *own))


def _last_heard(server: Prometheus, scope: str, clocks: dict[str, float], now_s: float) -> list[_Heard]:
    """Looks around the present first, and then around the last heartbeats of the agents not yet found."""
    heard: dict[str, _Heard] = {}
    sought = dict(clocks)
    around_s = now_s
    for _ in range(_MOST_QUERIES):
        expr = f"{gauges.HEARTBEAT.name}{{{scope}}}[{2 * CLOCKS_S}s]"
        found = [_heard(labels, points, now_s) for labels, points in server.matrix(expr, around_s + CLOCKS_S)]
        heard |= {one.agent: one for one in sorted(found, key=lambda one: one.clock_s) if one.agent in sought}
        sought = {agent: at_s for agent, at_s in sought.items() if agent not in heard and at_s != around_s}
        if not sought:
            break
        around_s = max(sought.values())
    return list(heard.values())


def _heard(labels: Labels, points: Points, now_s: float) -> _Heard:
    # A Collector that is scraped repeats what it was last pushed.
    fresh = [point for index, point in enumerate(points) if not index or point[1] != points[index - 1][1]]
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(fresh[-4:])]
    # The rest of a push that is only just arriving may still be on its way.
    at_s, clock_s = fresh[-2 if gaps and abs(now_s - fresh[-1][0]) < 1 else -1]
    source = _source(labels, gauges.HEARTBEAT.labels)
    interval_s = min(max(gaps, default=60), 60)
    agent, owner = labels.get("agent", ""), labels.get("owner", "")
    return _Heard(agent, source, at_s, clock_s, interval_s, max(now_s - fresh[-1][0], 0), owner)


def _batches(heard: list[_Heard]) -> Iterator[list[_Heard]]:
    left = sorted(heard, key=lambda one: -one.at_s)
    while left:
        batch = [one for one in left if left[0].at_s - one.at_s <= _BATCH_S]
        yield batch
        left = left[len(batch) :]


def _series(server: Prometheus, scope: str, heard: list[_Heard]) -> dict[str, list[Series]]:
    """Returns each agent's last report."""
    found: dict[str, list[Series]] = {}
    for batch in list(_batches(heard))[:_MOST_QUERIES]:
        span_s = math.ceil(batch[0].at_s - batch[-1].at_s) + 1
        expr = f'{{__name__=~"{"|".join(_BY_NAME)}",{scope}}}[{span_s}s]'
        result = server.matrix(expr, batch[0].at_s + 0.002)
        by_agent = {one.agent: one for one in batch}
        owners = {
            labels.get("rank"): labels.get("agent")
            for labels, _ in result
            if labels.get("__name__") == gauges.STATE.name
        }
        for labels, points in result:
            metric = _BY_NAME.get(labels.get("__name__", ""))
            if metric is None:
                continue
            agent = labels.get("agent") if "agent" in metric.labels else owners.get(labels.get("rank"))
            one = by_agent.get(agent or "")
            if one and _source(labels, metric.labels) == one.source:
                own = {name: labels.get(name, "") for name in metric.labels}
                values = [value for at_s, value in points if abs(at_s - one.at_s) < 0.002]
                found.setdefault(one.agent, []).extend(Series(metric.name, own, v) for v in values[-1:])
    return found
