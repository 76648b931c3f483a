"""Watch a run in the terminal: its verdict, its ranks, and who waits for whom.

If a Prometheus has several live runs and none is named, it lists them all, the worst first. Press q to leave.
In a pipe, or with --once, it prints one plain frame and ends.

Examples:
  fr-otel top # the newest run in FR_OTEL_DIR
  fr-otel top --prometheus http://localhost:9090
"""

import argparse
import math
import os
import shutil
import sys
import time
from collections.abc import Callable

from fr_otel.commands.cli.source_arguments import add_source_arguments, targets_of
from fr_otel.model.errors import InputError, SeveralRunsError
from fr_otel.text import printable

# Takes the width, the height if there is one, and the text for the corner.
_Frame = Callable[[int, int | None, str], list[str]]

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
        "--interval",
        type=_seconds,
        default=2.0,
        metavar="SECONDS",
        help="the time between readings; by default 2",
    )
    parser.add_argument("--once", action="store_true", help="print one frame and end")
    parser.add_argument("--no-color", action="store_true", help="use no colours, as with NO_COLOR=1")


def _one_run(args: argparse.Namespace, once: bool, colour: bool) -> tuple[Callable[[], None], _Frame]:
    """Returns a function that reads the run again, and one that draws it."""
    from fr_otel.commands.inspect.agents import fetch_other_nodes
    from fr_otel.views.follower import Follower
    from fr_otel.views.top import frame

    follower = Follower(targets_of(args), args.run, args.attempt, args.world_size, fetch_other_nodes)
    until = time.monotonic() + _SECOND_READING_S
    while once and follower.awaits_rates and time.monotonic() < until:
        time.sleep(0.5)
        follower.read()
    return follower.read, lambda w, h, corner: frame(follower.view, follower.rates, w, h, colour, corner)


def _all_runs(url: str, colour: bool) -> tuple[Callable[[], None], _Frame]:
    from fr_otel.sources.prometheus.live_runs import live_runs
    from fr_otel.views.run_list import run_list

    runs = live_runs(url)

    def read() -> None:
        runs[:] = live_runs(url)

    return read, lambda width, height, corner: run_list(runs, width, height, colour, corner)


def _live(read: Callable[[], None], frame: _Frame, colour: bool, interval_s: float) -> None:
    from fr_otel.views.terminal import NARROWEST, RED, full_screen, painter, wrap

    failure, read_at = "", time.strftime("%H:%M:%S")

    def draw(width: int, height: int) -> list[str]:
        if not failure:
            return frame(width, height, f"{read_at}  q quits")
        # The last frame would show a state that may no longer hold.
        lines = [f"NO DATA  since {read_at}; still trying; q quits", *map(printable, failure.splitlines())]
        return [painter(colour)(part, RED) for line in lines for part in wrap(line, max(width, NARROWEST), 2)]

    with full_screen() as screen:
        while screen.show(draw, interval_s):
            try:
                read()
                failure, read_at = "", time.strftime("%H:%M:%S")
            except InputError as error:
                failure = str(error)


def run(args: argparse.Namespace) -> int:
    from fr_otel.views.terminal import wants_colour

    colour = wants_colour(sys.stdout) and not args.no_color
    once = args.once or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb"
    try:
        read, frame = _one_run(args, once, colour)
    except SeveralRunsError:
        read, frame = _all_runs(targets_of(args)[0], colour)
    if once:
        print("\n".join(frame(shutil.get_terminal_size().columns, None, time.strftime("%H:%M:%S"))))
    else:
        _live(read, frame, colour, args.interval)
    return 0
