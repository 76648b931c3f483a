"""Write one self-contained HTML page about a run or a set of dumps.

It holds the verdict, a timeline, who waits for whom, stacks and tables, and fetches nothing.
Exits with 0 once the page is written, whatever the verdict, and with 2 if nothing could be read or written.
"""

import argparse
import sys

from fr_otel.commands.cli.source_arguments import add_source_arguments, load, target_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="by default NAME-report.html here; - is standard output"
    )


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.cli.output import name_of, write_output
    from fr_otel.text import file_name, printable
    from fr_otel.views.overview import Overview
    from fr_otel.views.report.page import render
    from fr_otel.views.report.timeline import MOST_OPS

    target = target_of(args)
    view = Overview(load(args, history=True, most_records=MOST_OPS))
    path = args.output or f"{file_name(name_of(view.job.run, target))}-report.html"
    write_output(path, [render(view)])
    if path != "-":
        print(view.message.headline, f"wrote {printable(path)}", sep="\n", file=sys.stderr)
    return 0
