"""Name the rank at fault in a job that is stuck now and was started without fr-otel.

Run it on a node of the job, inside the job's container if it has one. It reads the stacks of this host's
ranks twice with py-spy, which never stops a process and changes nothing in the job. This needs the right to
ptrace the ranks, and the command says how to get that right if it lacks it.

It exits with 1 once it has read the job, because stacks cannot show that a job is healthy, and with 2 if it
could not read the job.

Examples:
  fr-otel attach                   # the only job on this host
  fr-otel attach 4100 --save stuck # the job of process 4100, saved for diagnose
"""

import argparse
import json


def _pid(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError("must be a process's number")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0.1 <= (seconds := float(text.removesuffix("s"))) <= 3600:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be from 0.1 to 3600 seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        metavar="PID",
        nargs="?",
        type=_pid,
        help="the pid of the launcher or of any rank, if several jobs run here",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, as diagnose does")
    parser.add_argument(
        "--save",
        metavar="DIR",
        help="save what was seen; do so on every node, and `fr-otel diagnose DIR` joins them",
    )
    parser.add_argument(
        "--interval",
        type=_seconds,
        default=3.0,
        metavar="SECONDS",
        help="the time between the two looks, 3 by default; make it longer than one step",
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.attach.discovery import find_job
    from fr_otel.commands.attach.observe import observe
    from fr_otel.commands.attach.saving import save
    from fr_otel.diagnosis.diagnose import diagnose
    from fr_otel.messages.as_json import as_json
    from fr_otel.messages.verdict_words import explain

    local = find_job(args.pid)
    job = observe(local, args.interval)
    if args.save:
        job = save(job, local, args.save)
    verdict = diagnose(job)
    print(json.dumps(as_json(job, verdict)) if args.json else explain(job, verdict).text())
    return 1
