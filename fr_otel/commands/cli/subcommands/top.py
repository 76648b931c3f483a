"""Watch a run in the terminal, from its folder or from Prometheus.

Press q to leave. In a pipe, or with --once, it prints one plain frame and ends.
"""

import argparse
import math
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING

from fr_otel.commands.cli.source_arguments import add_source_arguments, targets_of
from fr_otel.model.errors import InputError
from fr_otel.text import printable

if TYPE_CHECKING:
    from fr_otel.views.follower import Follower

# A rate needs two readings, and a node's file changes about every 2 s.
_SECOND_READING_S = 5.0


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.1 <= value <= 86400:
        raise argparse.ArgumentTypeError("must be a number of seconds from 0.1 to 86400")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--interval", type=_seconds, default=2.0, metavar="SECONDS", help="between readings; by default 2"
    )
    parser.add_argument("--once", action="store_true", help="print one frame and end")
    parser.add_argument("--no-color", action="store_true", help="as with NO_COLOR=1")


def _once(follower: "Follower", colour: bool) -> None:
    from fr_otel.views.top import frame

    until = time.monotonic() + _SECOND_READING_S
    while follower.awaits_rates and time.monotonic() < until:
        time.sleep(0.5)
        follower.read()
    width = shutil.get_terminal_size().columns
    print("\n".join(frame(follower.view, follower.rates, width, None, colour, time.strftime("%H:%M:%S"))))


def _live(follower: "Follower", colour: bool, interval_s: float) -> None:
    from fr_otel.views.terminal import NARROWEST, RED, full_screen, painter, wrap
    from fr_otel.views.top import frame

    failure, read_at = "", time.strftime("%H:%M:%S")

    def draw(width: int, height: int) -> list[str]:
        if not failure:
            return frame(follower.view, follower.rates, width, height, colour, f"{read_at}  q quits")
        # The last frame would show a state that may no longer hold.
        lines = [f"NO DATA  since {read_at}; still trying; q quits", *map(printable, failure.splitlines())]
        return [painter(colour)(part, RED) for line in lines for part in wrap(line, max(width, NARROWEST), 2)]

    with full_screen() as screen:
        while screen.show(draw, interval_s):
            try:
                follower.read()
                failure, read_at = "", time.strftime("%H:%M:%S")
            except InputError as error:
                failure = str(error)


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.inspect.agents import fetch_other_nodes
    from fr_otel.views.follower import Follower
    from fr_otel.views.terminal import wants_colour

    follower = Follower(targets_of(args), args.run, args.attempt, args.world_size, fetch_other_nodes)
    colour = wants_colour(sys.stdout) and not args.no_color
    if args.once or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        _once(follower, colour)
    else:
        _live(follower, colour, args.interval)
    return 0
