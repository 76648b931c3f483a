"""Send a saved run or dumps to a trace store, or write them as a file for Perfetto.

Traces are sent over OTLP, and the standard OTEL_* variables apply. The file for Perfetto has a process for
each rank and a track for each process group.

It exits with 0 once everything is delivered, and with 2 otherwise.

Examples:
  fr-otel export --endpoint http://localhost:4318 --shift-to-now
  fr-otel export comm_traces.tar.gz --format perfetto -o trace.json
"""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from fr_otel import config
from fr_otel.commands.cli.source_arguments import add_source_arguments, load, target_of
from fr_otel.model.errors import InputError
from fr_otel.text import file_name, printable

if TYPE_CHECKING:
    from fr_otel.export.traces.replay import Replay

_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
# Tempo's searches by time miss spans that arrive later than this.
_RECENT_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, prometheus=False)
    parser.add_argument(
        "--format",
        choices=("otlp", "perfetto"),
        default="otlp",
        help="send traces (otlp, the default) or write a file (perfetto)",
    )
    parser.add_argument("--endpoint", metavar="URL", help=f"otlp: the receiver; by default {_ENDPOINT}")
    parser.add_argument(
        "--shift-to-now",
        action="store_true",
        help="otlp: move all times so that the record ends now, for stores that hide old spans",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="perfetto: the file to write, or - for standard output; by default ./NAME-trace.json",
    )


def _settings(endpoint: str | None) -> config.Settings:
    environ = dict(os.environ)
    if endpoint is not None:
        environ |= {_ENDPOINT: endpoint.removesuffix("/v1/traces"), "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": ""}
        if not endpoint.strip():
            raise InputError("--endpoint is empty")
    settings, problems = config.load(environ)
    # A job runs on with a default. Here that could send the traces to the wrong place.
    for problem in problems:
        if problem.startswith(("OTEL_EXPORTER_OTLP", "OTEL_TRACES", "FR_OTEL_SAMPLE")):
            raise InputError(problem.replace(f"{_ENDPOINT}=", "--endpoint ") if endpoint else problem)
    return settings


def _to_otlp(replay: "Replay", name: str, settings: config.Settings, shift_to_now: bool) -> None:
    import time

    from fr_otel.export.otlp.destination import destination
    from fr_otel.export.otlp.replay import send
    from fr_otel.views.progress import Progress

    to = destination(settings, "traces")
    if to is None or settings.sdk_disabled:
        cause = "OTEL_SDK_DISABLED" if to else settings.traces_switch
        raise InputError(f"{cause} turns traces off; unset it to export")
    with contextlib.closing(Progress(sys.stderr, len(replay), "ops")) as progress:
        sent = send(replay, name, to, settings, shift_to_now, progress)
    print(f"sent {sent.spans:,} spans in {sent.traces:,} traces to {to.shown}, as run {printable(name)}")
    if sent.stuck_trace_id:
        print(f"the trace of the stalled op is {sent.stuck_trace_id:032x}")
    if not shift_to_now and time.time() - replay.end_ns / 1e9 > _RECENT_S:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(replay.end_ns // 10**9))
        print(f"they end at {when}; if your store hides old spans, add --shift-to-now")


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.cli.output import name_of, write_output
    from fr_otel.diagnosis.diagnose import diagnose
    from fr_otel.export.traces.perfetto import trace_file
    from fr_otel.export.traces.replay import Replay
    from fr_otel.messages.verdict_words import explain
    from fr_otel.sources.load import is_url
    from fr_otel.views.progress import Progress

    otlp, target = args.format == "otlp", target_of(args)
    if otlp and args.output is not None:
        raise InputError("--output is for --format perfetto")
    if not otlp and (args.endpoint is not None or args.shift_to_now):
        raise InputError("--endpoint and --shift-to-now are for --format otlp")
    if is_url(target):
        raise InputError("PATH must be a folder or an archive; give the receiver's address as --endpoint")
    settings = _settings(args.endpoint) if otlp else None
    job = load(args, history=True)
    verdict, name = diagnose(job), name_of(job.run, target)
    replay = Replay(job, verdict)
    if not len(replay):
        why = f": {verdict.reason}" if verdict.reason else ""
        raise InputError(f"{printable(target)} holds no op to export{why}")
    left_out = [f"{replay.untimed:,} records have no usable time and are left out"] if replay.untimed else []
    for note in (*job.notes[:8], *left_out):
        print(f"fr-otel: {printable(note)}", file=sys.stderr)
    if settings:
        _to_otlp(replay, name, settings, args.shift_to_now)
        return 0
    path = args.output or f"{file_name(name)}-trace.json"
    with contextlib.closing(Progress(sys.stderr, len(replay), "ops")) as progress:
        write_output(path, trace_file(replay, verdict.culprits, explain(job, verdict).lines(), progress))
    if path != "-":
        print(f"wrote {printable(path)}; open it in Perfetto (https://ui.perfetto.dev)", file=sys.stderr)
    return 0
