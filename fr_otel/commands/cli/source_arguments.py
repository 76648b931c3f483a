"""The arguments that say which job a command is about."""

import argparse
import gc
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from fr_otel import config
from fr_otel.model.errors import InputError
from fr_otel.text import MOST_RANKS, printable

if TYPE_CHECKING:
    from fr_otel.model.snapshot import Job

PROMETHEUS_HELP = (
    "read from this Prometheus instead; for a login, set FR_OTEL_PROMETHEUS_TOKEN, or give "
    "https://USER:PASSWORD@HOST"
)


def _world_size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text[:20]) <= MOST_RANKS):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MOST_RANKS}")
    return int(text)


def add_source_arguments(parser: argparse.ArgumentParser, prometheus: bool = True) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="runs, dumps or logs: files, folders, archives, or - for standard input; "
        "by default the newest run in FR_OTEL_DIR, which is ~/.cache/fr-otel unless it is set",
    )
    parser.set_defaults(prometheus=None)
    if prometheus:
        parser.add_argument("--prometheus", metavar="URL", help=PROMETHEUS_HELP)
    parser.add_argument("--run", metavar="NAME", help="which run, where there are several")
    parser.add_argument(
        "--attempt",
        metavar="ID",
        help="which start of the run, by its id or number; by default a live one in trouble, or the newest",
    )
    parser.add_argument(
        "--world-size",
        type=_world_size,
        metavar="N",
        help="the number of ranks, for dumps or logs that do not state it",
    )


def targets_of(args: argparse.Namespace) -> list[str]:
    """The paths, or the one address, that the arguments name."""
    url: str | None = args.prometheus
    if url is None:
        return list(args.paths) or [config.load(os.environ)[0].evidence_dir]
    if args.paths:
        raise InputError("give either PATH or --prometheus, not both")
    return [url if "://" in url else f"http://{url}"]


def target_of(args: argparse.Namespace) -> str:
    """The one path or address that stands for the input: where there are several, the folder around them."""
    first, *others = targets_of(args)
    return os.path.commonpath([os.path.abspath(path) for path in (first, *others)]) if others else first


def load(args: argparse.Namespace, history: bool = False, most_records: int | None = None) -> "Job":
    """Reads the job that the arguments name. If it still runs and nodes are lacking, it asks for those."""
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.inspect.agents import fetch_other_nodes
    from fr_otel.sources.load import load_job

    targets = targets_of(args)
    for problem in () if args.paths or args.prometheus else config.load(os.environ)[1]:
        if problem.startswith(f"{config.variable_of('dir')}="):
            print(f"fr-otel: {problem}; reading {printable(targets[0])}", file=sys.stderr)
    # A large job is millions of tuples and no cycle, and collecting as usual would double the time.
    gc.set_threshold(200_000)
    read = partial(
        load_job,
        targets,
        world_size=args.world_size,
        run=args.run,
        attempt=args.attempt,
        history=history,
        most_records=most_records,
    )
    job = read()
    if job.partial and job.location and "-" not in targets and fetch_other_nodes(job.location):
        return read()
    return job
