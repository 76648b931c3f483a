"""Finds the subcommands and runs one.

A subcommand is a module in `subcommands` with `add_arguments(parser)` and `run(args) -> int`.
Its docstring is its help: a line for the list of commands, more paragraphs, and `Examples:`. The reference
page is generated from that, and tests/test_docs.py runs the examples.
"""

import argparse
import importlib
import os
import pkgutil
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from fr_otel import __version__
from fr_otel.commands.cli import subcommands
from fr_otel.config import SettingError, for_the_sdk
from fr_otel.model.errors import InputError
from fr_otel.text import printable

_ABOUT = """Find the rank that a distributed PyTorch job is waiting for.

Start a job with FR_OTEL=1. If it hangs, its own log names the rank at fault, and these commands tell you
more. `attach` and `diagnose` also work on a job that was started without fr-otel. Each command has its own
--help.

Examples:
  FR_OTEL=1 torchrun --nproc-per-node 4 train.py
  fr-otel diagnose                # the newest run on this machine
  fr-otel attach                  # a job without fr-otel is stuck now
  fr-otel diagnose slurm-4242.out # a job without fr-otel has timed out
"""


class _HelpFormatter(argparse.HelpFormatter):
    """Wraps each paragraph on its own, and leaves the examples as they are written."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        if text.startswith("examples:"):
            return text
        paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
        return "\n\n".join(textwrap.fill(each, width, break_on_hyphens=False) for each in paragraphs)


def _describe(parser: argparse.ArgumentParser, text: str) -> None:
    description, _, examples = text.partition("\n\nExamples:")
    lines = "".join(f"\n  {line.strip()}" for line in examples.strip().splitlines())
    parser.description, parser.epilog = description, f"examples:{lines}"
    parser.formatter_class = _HelpFormatter


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fr-otel")
    _describe(parser, _ABOUT)
    parser.add_argument("--version", action="version", version=f"fr-otel {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", prog="fr-otel")
    for found in pkgutil.iter_modules(subcommands.__path__):
        module = importlib.import_module(f"{subcommands.__name__}.{found.name}")
        text = module.__doc__ or ""
        command = subparsers.add_parser(found.name.replace("_", "-"), help=text.partition("\n")[0])
        _describe(command, text)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    os.environ.update(for_the_sdk(os.environ))
    parser = build_parser()
    args = parser.parse_args(argv)
    if "command" not in args:
        parser.exit(2, parser.format_help())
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
