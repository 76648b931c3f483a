"""Reads one side of a comparison, from a run's folder or from Prometheus."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from fr_otel.catalog import activity, state, timing
from fr_otel.catalog.metric import Metric
from fr_otel.commands.history.from_prometheus import DEFAULT_DAYS
from fr_otel.model.errors import InputError
from fr_otel.model.step_time import OpTime, StepPart, StepTime
from fr_otel.performance.step_times import mean_of
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import Attempt, find_attempts
from fr_otel.runfolder.reader import read_attempt
from fr_otel.sources.prometheus.api import CLOCKS_S, Labels, Prometheus, quoted
from fr_otel.text import names_attempt, printable


@dataclass(frozen=True, slots=True)
class Side:
    run: str
    attempt: str
    # The mean of its nodes' usual steps.
    step: StepTime
    world_size: int
    # Each is empty where it is not known.
    torch: tuple[str, ...]
    nccl: tuple[str, ...]
    hosts: tuple[str, ...]


def _distinct(texts: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted({printable(text, 100) for text in texts if text}))


def _no_steps(name: str) -> InputError:
    return InputError(
        f"{printable(name, 200)} has no measured steps; it takes a few steps that issue collectives"
    )


def from_folder(name: str, root: Path, wanted: str | None) -> Side:
    """Reads the newest attempt with steps. `name` is a run's or an attempt's folder, or a run in `root`."""
    path = Path(os.path.expanduser(name))
    try:
        attempts = find_attempts(path) if name and path.is_dir() else []
        attempts = attempts or [one for one in find_attempts(root) if name in (one.run, one.run_name)]
    except OSError as error:
        raise InputError(f"{printable(name, 200)} cannot be read: {error.strerror}") from None
    if not attempts:
        raise InputError(f"{printable(name, 200)!r} is no run's folder, and no run in {printable(str(root))}")
    if len(runs := _distinct(one.run_name or one.run for one in attempts)) > 1:
        raise InputError(f"{printable(name, 200)} holds several runs; name one of {', '.join(runs[:10])}")
    attempts = [one for one in attempts if names_attempt(wanted, one.name)]
    if not attempts:
        raise InputError(f"{printable(name, 200)} has no attempt {printable(wanted or '', 40)}")
    for attempt in reversed(attempts):
        if attempt.has_reports and (side := _of_attempt(attempt)):
            return side
    raise _no_steps(name)


def _of_attempt(attempt: Attempt) -> Side | None:
    job, reports = read_attempt(attempt), list(files.load_all(attempt.paths(), layout.NodeReport))
    steps = [report.step_time for report in reports if report.step_time and report.step_time.seconds > 0]
    # Release 0.1 kept only the length of the latest steps.
    latest = [s for rank in job.ranks if rank.pace and (s := rank.pace.step_s or 0.0) > 0]
    if not (steps or latest):
        return None
    return Side(
        attempt.run_name or printable(attempt.run),
        printable(attempt.name),
        mean_of(steps) if steps else StepTime(median(latest)),
        attempt.world_size,
        _distinct(report.torch for report in reports),
        _distinct(report.nccl for report in reports),
        _distinct(rank.host for rank in job.ranks),
    )


def from_prometheus(name: str, server: Prometheus, wanted: str | None) -> Side:
    """Reads the newest attempt with steps of the run `name`."""
    at_s, window = server.now() + CLOCKS_S, f"[{DEFAULT_DAYS}d]"

    def last(metric: Metric, more: str = "") -> list[tuple[Labels, float]]:
        return server.vector(f"last_over_time({metric.name}{{run={quoted(name)},{more}}}{window})", at_s)

    starts = {labels.get("attempt", ""): start_s for labels, start_s in last(state.START_TIME)}
    attempts = sorted((one for one in starts if names_attempt(wanted, one)), key=starts.__getitem__)
    if not attempts:
        which = f" with attempt {printable(wanted, 40)}" if wanted else ""
        raise InputError(f"{server.url} has no run {printable(name, 200)!r}{which} in {DEFAULT_DAYS} days")
    for attempt in reversed(attempts):
        scope = f"attempt={quoted(attempt)}"
        steps = _nodes_steps(last(timing.USUAL_STEP, scope), last(timing.USUAL_STEP_PART, scope))
        if not steps:
            # Release 0.1 exported only the totals.
            count = sum(value for _, value in last(activity.STEPS, scope))
            total_s = sum(value for _, value in last(activity.STEP_TIME, scope))
            steps = [StepTime(total_s / count)] if min(count, total_s) > 0 else []
        if steps:
            nodes = [labels for labels, _ in last(timing.NODE_INFO, scope)]
            return Side(
                printable(name, 200),
                printable(attempt, 40),
                mean_of(steps),
                int(max((size for _, size in last(state.WORLD_SIZE, scope)), default=0)),
                *(_distinct(node.get(label) for node in nodes) for label in ("torch", "nccl", "host")),
            )
    raise _no_steps(name)


def _nodes_steps(wholes: list[tuple[Labels, float]], parts: list[tuple[Labels, float]]) -> list[StepTime]:
    """Returns each node's usual step. A node that is both scraped and pushed counts once."""
    inputs: dict[str, float] = {}
    ops: defaultdict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for labels, value in parts:
        agent = labels.get("agent", "")
        if labels.get("part") == StepPart.INPUT.value:
            inputs[agent] = value
        elif labels.get("part") == StepPart.COLLECTIVE.value and value > 0:
            ops[agent][tuple(printable(labels.get(key, ""), 200) for key in OpTime._fields[:3])] = value
    nodes = {labels.get("agent", ""): value for labels, value in wholes if value > 0}
    return [
        StepTime(value, inputs.get(agent), tuple(OpTime._make((*key, s)) for key, s in ops[agent].items()))
        for agent, value in nodes.items()
    ]
