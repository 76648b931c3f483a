"""Finds the subcommands and runs one.

A subcommand is a module in `subcommands` with `add_arguments(parser)` and `run(args) -> int`.
The first line of its docstring is its help.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from fr_otel import __version__
from fr_otel.commands.cli import subcommands
from fr_otel.config import SettingError, for_the_sdk
from fr_otel.model.errors import InputError
from fr_otel.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fr-otel", description="Find the rank that a distributed PyTorch job is waiting for."
    )
    parser.add_argument("--version", action="version", version=f"fr-otel {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(subcommands.__path__):
        module = importlib.import_module(f"{subcommands.__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = subparsers.add_parser(found.name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    os.environ.update(for_the_sdk(os.environ))
    args = build_parser().parse_args(argv)
    try:
        status = args.command(args)
        sys.stdout.flush()
    except (InputError, SettingError) as error:
        for line in str(error).splitlines():
            print(f"fr-otel: {printable(line, 2000)}", file=sys.stderr)
        status = 2
    except MemoryError:
        print("fr-otel: the input is too large for the memory that this process may use", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
