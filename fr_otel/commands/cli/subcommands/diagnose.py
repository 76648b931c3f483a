"""Name the rank at fault, from a run's folder, a job's log or Flight Recorder dumps.

It prints which ranks the job waits for, why, and what to do. The job may be running or over, and need not
have had fr-otel. Several paths are taken as one job. Files are recognized by their content, also inside tar,
zip, gzip, bzip2, xz and zstd. If a run's folder is among them it is used, since it says the most. PATH may
also be the address of torch's debug server.

It exits with 0 if the job is healthy or paused, with 1 on any other verdict, and with 2 if nothing could be
read.

Examples:
  fr-otel diagnose                # the newest run in FR_OTEL_DIR
  fr-otel diagnose slurm-4242.out # a job's log
  fr-otel diagnose comm_traces.tar.gz --json
  fr-otel diagnose --prometheus http://localhost:9090 --run llama-ft
"""

import argparse
import json

from fr_otel.commands.cli.source_arguments import add_source_arguments, load
from fr_otel.model.snapshot import RankState


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the evidence")
    parser.add_argument(
        "--hung", action="store_true", help="exit with 1 only if the job hangs now, and else with 0"
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.diagnosis.diagnose import diagnose
    from fr_otel.messages.as_json import as_json
    from fr_otel.messages.verdict_words import explain

    job = load(args)
    verdict = diagnose(job)
    print(json.dumps(as_json(job, verdict)) if args.json else explain(job, verdict).text())
    lives = any(rank.exiting or not (rank.ending or rank.state is RankState.LOST) for rank in job.ranks)
    return int(verdict.hangs and lives and not job.aftermath if args.hung else verdict.alarming)
