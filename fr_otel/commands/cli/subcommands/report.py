"""Write one HTML page about a run, a job's log or Flight Recorder dumps.

The page has the verdict, a timeline of the latest 200,000 ops, who waits for whom, stacks and tables. Where
they apply, it also shows where the ranks parted, dead links, each rank's work in a step, and the run's
goodput. A dashed arrow is a wait that is inferred and was not seen. In a table's filter, `rank 11` or `8-15`
finds the rows about those ranks.

The page fetches nothing. It holds host names, file paths and exception messages, so read it before you make
it public.

It exits with 0 once the page is written, whatever the verdict, and with 2 if nothing could be read or
written.

Examples:
  fr-otel report # the newest run in FR_OTEL_DIR
  fr-otel report comm_traces.tar.gz -o hang.html
"""

import argparse
import sys

from fr_otel.commands.cli.source_arguments import add_source_arguments, load, target_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the file to write, or - for standard output; by default ./NAME-report.html",
    )


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.cli.output import name_of, write_output
    from fr_otel.commands.history.run_time import time_of_attempts
    from fr_otel.text import file_name, printable
    from fr_otel.views.overview import Overview
    from fr_otel.views.report.page import render
    from fr_otel.views.report.timeline import MOST_OPS

    target = target_of(args)
    view = Overview(load(args, history=True, most_records=MOST_OPS))
    path = args.output or f"{file_name(name_of(view.job.run, target))}-report.html"
    write_output(path, [render(view, time_of_attempts(view.job))])
    if path != "-":
        print(view.message.headline, f"wrote {printable(path)}", sep="\n", file=sys.stderr)
    return 0
