"""List runs and their attempts, with each one's verdict and the GPU-hours that it lost."""

import argparse
import json

from fr_otel.commands.cli.history_arguments import add_history_arguments, load_history


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_history_arguments(parser)
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, with an object for each attempt"
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.history.output import attempt_as_json, runs_as_text

    attempts = load_history(args)
    if args.json:
        print(json.dumps(list(map(attempt_as_json, attempts))))
    elif attempts:
        print("\n".join(runs_as_text(attempts)))
    else:
        print("No runs were found." if args.since is None else "No runs were found in that time.")
    return 0
