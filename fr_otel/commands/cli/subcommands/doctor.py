"""Find out why a job shows nothing, and say how to fix it.

Run it as the job runs: on its node, with its Python and its variables. It checks that torch loads fr-otel,
what this torch records, the settings, the dependencies, py-spy, the metrics port and the folders. It also
sends one test span.

It exits with 1 if a check failed, and otherwise with 0.

Examples:
  FR_OTEL=1 fr-otel doctor
"""

import argparse
import json
import os
import shutil
import sys

from fr_otel import __version__, config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.doctor.checks import run_checks
    from fr_otel.commands.doctor.finding import Status, as_text
    from fr_otel.commands.doctor.settings import in_force
    from fr_otel.views.terminal import wants_colour

    findings = run_checks(os.environ)
    settings = in_force(config.load(os.environ)[0], os.environ)
    ok = all(finding.status is not Status.FAIL for finding in findings)
    if args.json:
        checks = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": ok, "version": __version__, "checks": checks, "settings": settings}))
    else:
        width = max(60, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 10_000
        print(
            f"fr-otel {__version__}", *as_text(findings, settings, wants_colour(sys.stdout), width), sep="\n"
        )
    return 0 if ok else 1
