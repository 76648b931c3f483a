"""List past and running jobs, with their verdicts and where their GPU-hours went.

Each attempt, which is one start of a run, has a row. GOODPUT is the share of its time that went to training
steps which were kept. LOST GPU-H is what its hangs and the restart after it cost. A column is shown only if
some row has a value for it: STEP is the usual step, IMBALANCE is how many times as fast the job could
be, CLEARED counts the stalls that the job got over, and LONGEST STILL is the longest of those.

It exits with 0 whatever it lists, and with 2 if the folder or the server cannot be read.

Examples:
  fr-otel runs --since 7d
  fr-otel runs --state failed --json
  fr-otel runs --prometheus http://localhost:9090 --owner ada
"""

import argparse
import json

from fr_otel.commands.cli.history_arguments import add_history_arguments, load_history
from fr_otel.commands.history.attempts import State


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_history_arguments(parser)
    parser.add_argument(
        "--owner", metavar="NAME", action="append", help="only this owner's runs; may be repeated"
    )
    parser.add_argument(
        "--state",
        choices=[state.value for state in State],
        type=str.lower,
        action="append",
        help="only attempts in this state; may be repeated",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, with an object for each attempt"
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.history.output import attempt_as_json, runs_as_text

    found = load_history(args)
    attempts = [
        one
        for one in found
        if (not args.owner or one.owner in args.owner) and (not args.state or one.state.value in args.state)
    ]
    if args.json:
        print(json.dumps(list(map(attempt_as_json, attempts))))
    elif attempts:
        print("\n".join(runs_as_text(attempts)))
    elif found:
        print("Runs were found, but none that fits --owner and --state.")
    else:
        print("No runs were found." if args.since is None else "No runs were found in that time.")
    return 0
