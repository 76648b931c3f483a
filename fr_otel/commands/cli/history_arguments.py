"""The arguments that say which past runs a command is about."""

import argparse
import gc
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fr_otel.commands.cli.source_arguments import PROMETHEUS_HELP, target_of
from fr_otel.model.errors import InputError
from fr_otel.text import printable

if TYPE_CHECKING:
    from fr_otel.commands.history.attempts import PastAttempt

_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}


def moment(text: str) -> float:
    """Returns `7d`, `2 hours ago` or `2026-03-01 08:00`, as seconds since 1970."""
    text = text.strip()
    if found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([a-z]+)(?: ago)?", text.lower()):
        for unit, seconds in _UNITS_S.items():
            if unit.startswith(found[2]):
                return max(time.time() - float(found[1]) * seconds, 0.0)
    try:
        return max(datetime.fromisoformat(re.sub(r"(?i)Z$| UTC$", "+00:00", text)).timestamp(), 0.0)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{printable(text, 60)!r} is neither an age (90m, 12h, 7d, 2w) nor a date (2026-03-01)"
        ) from None


def add_history_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="?",
        type=lambda path: [path],
        default=[],
        help="a folder of runs; by default FR_OTEL_DIR, which is ~/.cache/fr-otel unless it is set",
    )
    parser.add_argument("--prometheus", metavar="URL", help=PROMETHEUS_HELP)
    parser.add_argument("--run", metavar="NAME", help="only this run")
    parser.add_argument(
        "--since",
        type=moment,
        metavar="WHEN",
        help="an age such as 90m, 12h, 7d or 2w, or a date such as 2026-03-01; "
        "by default all of a folder, or 30 days of Prometheus",
    )


def load_history(args: argparse.Namespace) -> list["PastAttempt"]:
    """Reads the attempts, the oldest first, and says on stderr what had to be left out."""
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.history.attempts import with_restarts

    target, since_s = target_of(args), args.since or 0.0
    notes: list[str] = []
    # What is read has no cycles.
    gc.set_threshold(200_000)
    if "://" in target:
        from fr_otel.commands.history.from_prometheus import read_prometheus

        attempts = read_prometheus(target, args.run, args.since)
    elif target:
        from fr_otel.commands.history.from_folders import read_folders

        attempts = read_folders(Path(os.path.expanduser(target)), args.run, since_s, notes)
    else:
        raise InputError("the empty path does not exist")
    for note in notes:
        print(f"fr-otel: {note}", file=sys.stderr)
    return [attempt for attempt in with_restarts(attempts) if attempt.ended_s >= since_s]
