"""Say whether a run that has just failed is worth starting again, and without which hosts.

A job is restarted for a fault of a machine or the network, and once for a cause that is not known. It is not
restarted for a fault in its code or data, nor after two attempts that got no further than earlier ones.

It exits with 0 to restart, and prints the hosts to leave out, with commas between. It exits with 1 to stop,
and with 2 if the folder cannot be read. The reason goes to standard error.

Examples:
  fr-otel should-restart --run llama-ft --since 2026-03-01T08:00:00 --wait 0
"""

import argparse
import os
import sys
import time

from fr_otel import config
from fr_otel.commands.cli.history_arguments import moment
from fr_otel.model.errors import InputError
from fr_otel.text import is_host_name, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", help="a folder of runs; FR_OTEL_DIR by default")
    parser.add_argument("--run", metavar="NAME", help="the run's name; FR_OTEL_RUN by default")
    parser.add_argument(
        "--since",
        type=moment,
        default=0.0,
        metavar="WHEN",
        help="when the launcher was started, as `date -Is` prints it; older verdicts are earlier attempts'",
    )
    parser.add_argument(
        "--wait",
        type=float,
        default=15.0,
        metavar="SECONDS",
        help="how long to wait for a verdict, which may come after the launcher has exited (default: 15)",
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.diagnosis.restarts import decide
    from fr_otel.runfolder import files, layout
    from fr_otel.runfolder.outcome import read_outcomes
    from fr_otel.runfolder.writer import run_folder

    settings = config.load(os.environ)[0]
    if not (name := args.run or settings.run):
        raise InputError("give the run's name, with --run or FR_OTEL_RUN")
    folder = run_folder(os.path.expanduser(args.path or settings.evidence_dir), name)
    deadline = time.monotonic() + args.wait
    while True:
        try:
            outcomes = read_outcomes(files.listed(folder, layout.ATTEMPT_PREFIX))
        except OSError as error:
            raise InputError(f"{folder} cannot be read: {error.strerror}") from None
        is_new = bool(outcomes) and outcomes[-1].failure.time_ns / 1e9 >= args.since
        # A node that only suffered from the failure may speak before the one that names its culprit.
        if (is_new and outcomes[-1].failure.culprits) or not time.monotonic() < deadline:
            break
        time.sleep(0.2)
    decision = decide(outcomes if is_new else [])
    hosts = ",".join(filter(is_host_name, decision.hosts))
    what = ("Restarting" + (hosts and f" without {hosts}")) if decision.restart else "Not restarting"
    print(f"fr-otel: {what}: {printable(decision.reason)}.", file=sys.stderr)
    print(hosts, end="\n" if hosts else "")
    return int(not decision.restart)
