"""Run a real job with a late rank and a hang, and show what fr-otel makes of it.

The job has four ranks. It needs torch, but no GPU, Docker or server. If OTEL_EXPORTER_OTLP_ENDPOINT is set,
the traces and metrics are sent there too.

Examples:
  fr-otel demo
"""

import argparse
import signal
import sys
from pathlib import Path

from fr_otel.model.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FOLDER",
        default="fr-otel-demo",
        help="where to put the script, its log, the run and the report; by default ./fr-otel-demo",
    )


def _check(folder: Path) -> None:
    from importlib.metadata import entry_points
    from importlib.util import find_spec

    if sys.platform != "linux":
        raise InputError("the demo needs Linux, as FR_OTEL=1 does")
    if find_spec("torch") is None:
        raise InputError("the demo runs a PyTorch job, and torch is not installed: pip install torch")
    if not entry_points(group="torch.backends", name="fr_otel"):
        raise InputError(
            "torch finds fr-otel only once it is installed: pip install fr-otel's folder or wheel"
        )
    # The demo writes a train.py, and must never replace the user's own.
    ours = (folder / "train.py").is_file() and b"The demo's job" in (folder / "train.py").read_bytes()[:100]
    if folder.is_dir() and any(folder.iterdir()) and not ours:
        raise InputError(f"{folder} has other files in it; give an empty or a new folder as --output")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.output).expanduser()
    try:
        _check(folder)
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}") from None

    from fr_otel.commands.demo.story import Story
    from fr_otel.views.terminal import wants_colour

    # So that the job is stopped on these too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    Story(folder, wants_colour(sys.stdout)).tell()
    return 0
