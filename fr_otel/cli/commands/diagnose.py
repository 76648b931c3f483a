"""Name the rank at fault, from a run's evidence or from Flight Recorder dumps.

Exits with 0 if the job is healthy or paused, 1 on any other verdict, and 2 if nothing could be read.
"""

import argparse
import json
import os

from fr_otel import config


def _world_size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text[:20]) <= 1 << 20):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {1 << 20}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "path",
        metavar="PATH",
        nargs="?",
        help="a folder or archive of dumps, a run's folder, or FR_OTEL_DIR (the default) for its newest run",
    )
    source.add_argument("--prometheus", metavar="URL", help="read the job's metrics from this server instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the evidence")
    parser.add_argument(
        "--world-size",
        type=_world_size,
        metavar="N",
        help="the number of ranks, for dumps that do not state it",
    )
    parser.add_argument("--run", metavar="NAME", help="which run, where there are several")


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.diagnosis.as_json import as_json
    from fr_otel.diagnosis.diagnose import diagnose
    from fr_otel.diagnosis.explain import explain
    from fr_otel.evidence.source import load_job

    if args.prometheus is not None:
        target = args.prometheus if "://" in args.prometheus else f"http://{args.prometheus}"
    else:
        target = config.load(os.environ)[0].evidence_dir if args.path is None else args.path
    job = load_job(target, world_size=args.world_size, run=args.run)
    verdict = diagnose(job)
    print(json.dumps(as_json(job, verdict)) if args.json else "\n".join(explain(job, verdict)))
    return 1 if verdict.alarming else 0
