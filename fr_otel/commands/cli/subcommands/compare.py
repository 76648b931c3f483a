"""Show what changed between two runs: the step time, its parts, and what they ran on.

It compares the runs' usual steps, and divides each into input, compute and each collective. It also says
whether the release of torch or NCCL, the number of ranks or the hosts have changed.

It exits with 0 whatever it finds, and with 2 if a run cannot be read or has no steps.

Examples:
  fr-otel compare monday tuesday
  fr-otel compare monday tuesday --json
"""

import argparse
import json
import os
from pathlib import Path

from fr_otel import config
from fr_otel.commands.cli.source_arguments import PROMETHEUS_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="the earlier run: its name in FR_OTEL_DIR, or the folder of the run or of one attempt",
    )
    parser.add_argument("b", metavar="B", help="the later run")
    parser.add_argument("--prometheus", metavar="URL", help=PROMETHEUS_HELP)
    parser.add_argument(
        "--attempts",
        nargs=2,
        metavar=("OF_A", "OF_B"),
        default=(None, None),
        help="which attempts, by id or number; by default each run's newest that has steps",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.compare.output import as_json, as_text
    from fr_otel.commands.compare.sides import from_folder, from_prometheus
    from fr_otel.sources.prometheus.api import Prometheus

    wanted = zip((args.a.strip(), args.b.strip()), args.attempts, strict=True)
    if args.prometheus is None:
        root = Path(config.load(os.environ)[0].evidence_dir)
        a, b = (from_folder(name, root, attempt) for name, attempt in wanted)
    else:
        server = Prometheus(args.prometheus)
        a, b = (from_prometheus(name, server, attempt) for name, attempt in wanted)
    print(json.dumps(as_json(a, b)) if args.json else "\n".join(as_text(a, b)))
    return 0
