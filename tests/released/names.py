"""Prints every name that others build on, one a line. At a release, add the new ones to names.txt:

python -m tests.released.names | sort -u - tests/released/names.txt -o tests/released/names.txt
"""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import fr_otel
from fr_otel.catalog import activity, goodput, state, timing
from fr_otel.catalog.attributes import ATTRIBUTES
from fr_otel.catalog.metric import RUN_LABELS
from fr_otel.commands.cli.main import build_parser
from fr_otel.commands.doctor.finding import Finding
from fr_otel.commands.inspect.as_json import as_json
from fr_otel.commands.inspect.gather import Findings
from fr_otel.config import Settings
from fr_otel.model.inspection import TIMEOUTS_S, Reply, Thread
from fr_otel.model.record import Frame, Record
from fr_otel.model.snapshot import GroupView, RankSnapshot, RankState, WaitCounter
from fr_otel.model.verdict import VerdictKind

REPO = Path(fr_otel.__file__).parents[1]


def listed_in(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def matches(pattern, text):
    """Only * is special, since names have brackets in them."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text))


def paths_in(value, path=""):
    """The path of each field in a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from paths_in(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from paths_in(inner, f"{path}[]")


def _commands():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"command {name}"
        for action in command._actions:
            yield from (f"flag {name} {flag}" for flag in action.option_strings)
            yield from (f"choice {name} {action.dest}={choice}" for choice in action.choices or ())


def _python():
    for name in fr_otel.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(fr_otel, name)):
            yield from (f"python {name}({each})" for each in inspect.signature(function).parameters)
    for field in dataclasses.fields(Settings):
        yield f"setting {field.metadata['name']}"
        yield f"python start({field.name})"


def _telemetry():
    for metric in (*activity.METRICS, *goodput.METRICS, *state.METRICS, *timing.METRICS):
        yield f"metric {metric.name} {metric.kind}"
        yield from (f"label {metric.name} {label}" for label in metric.labels)
    yield from (f"label * {label}" for label in RUN_LABELS)
    yield from (f"attribute {attribute.on} {attribute.name}" for attribute in ATTRIBUTES)
    yield from (f"verdict {kind.value}" for kind in VerdictKind)
    yield from (f"state {kind.value}" for kind in RankState)
    rules = "".join(path.read_text() for path in REPO.glob("deploy/prometheus/*.yml"))
    yield from map(" ".join, re.findall(r"- (alert|record): (\S+)", rules))
    for path in REPO.glob("dashboards/**/*.json"):
        yield f"dashboard {json.loads(path.read_text())['uid']}"


def _json():
    """The fields of `diagnose --json` are checked on the released run folders."""
    frame = Frame("f", "train.py", 1)
    rank = RankSnapshot(
        0,
        RankState.RUNNING,
        groups=(GroupView("0"),),
        records=(Record("0", "all_reduce", 1, site=frame),),
        counters=(WaitCounter("c", 0, 0, 0.0, 0.0),),
    )
    findings = Findings("run", "1", 1, [Reply(rank, "rank", (Thread("main", (frame,)),))])
    for what in TIMEOUTS_S:
        yield from (f"json inspect {what} {path}" for path in paths_in(as_json(what, findings, {})))
    yield from (f"json doctor .checks[].{name}" for name in Finding._fields)


def current_names():
    return {*_commands(), *_python(), *_telemetry(), *_json()}


if __name__ == "__main__":
    print(*sorted(current_names()), sep="\n")
