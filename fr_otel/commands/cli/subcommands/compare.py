"""Show what changed between two runs: the step time, its parts, and what they ran on."""

import argparse
import json
import os
from pathlib import Path

from fr_otel import config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the earlier run: its name, or its or an attempt's folder")
    parser.add_argument("b", metavar="B", help="the later run")
    parser.add_argument("--prometheus", metavar="URL", help="read the two runs from this Prometheus instead")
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
