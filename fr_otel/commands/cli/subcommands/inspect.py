"""Look inside a running job: its stacks, ops, groups, wait counters or store.

Run it on a node of a job that has FR_OTEL=1, as the job's user. Of a rank on another node, `stacks` shows
only the training thread.

A profile slows the rank while it runs. It is refused if the job's own profiler is running, if the rank is
inside one long call, or if it trains on another thread than the main one.

It exits with 0 if every rank asked for was shown, with 1 if only some were, and with 2 if none was.

Examples:
  fr-otel inspect stacks
  fr-otel inspect records --rank 0,2-3 --last 5
  fr-otel inspect profile --rank 2 --seconds 1
"""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING

from fr_otel import config
from fr_otel.model.errors import InputError
from fr_otel.model.inspection import LONGEST_PROFILE_S, TIMEOUTS_S, Question
from fr_otel.text import file_name, parse_rank_ranges, printable

if TYPE_CHECKING:
    from fr_otel.commands.inspect.gather import Findings

_PROFILE_S = 2.0
_LAST = 20
_ONLY_FOR = {"last": "records", "seconds": "profile", "gpu": "profile", "output": "profile"}


def _ranks(text: str) -> tuple[int, ...]:
    try:
        if ranks := parse_rank_ranges(text):
            return ranks
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a rank or a list of them, such as 3 or 0,4-7")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        choices=list(TIMEOUTS_S),
        metavar="WHAT",
        help="stacks (of every thread), records (the open and the latest finished ops), groups (their "
        "members, and how far each rank has come), counters (the time spent in each wait that torch "
        "counts), store (the TCPStore's keys) or profile (a torch.profiler trace of each rank)",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        nargs="?",
        help="the run's folder or FR_OTEL_DIR; not needed where one job runs on this host",
    )
    parser.add_argument(
        "--rank",
        type=_ranks,
        action="extend",
        metavar="N",
        help="a rank or a list, such as 0,4-7; by default all",
    )
    parser.add_argument("--run", metavar="NAME", help="which run, where there are several")
    parser.add_argument("--attempt", metavar="ID", help="which attempt, by its id or number")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--last",
        type=int,
        metavar="N",
        help=f"records: how many finished ops of each rank; by default {_LAST}",
    )
    parser.add_argument(
        "--seconds", type=float, metavar="S", help=f"profile: for how long; by default {_PROFILE_S:g}"
    )
    parser.add_argument("--gpu", action="store_true", default=None, help="profile: CUDA kernels too")
    parser.add_argument("-o", "--output", metavar="FOLDER", help="profile: where to write; by default here")


def _question(args: argparse.Namespace) -> Question:
    for flag, what in _ONLY_FOR.items():
        if getattr(args, flag) is not None and args.what != what:
            raise InputError(f"--{flag} is for `inspect {what}`")
    seconds = _PROFILE_S if args.seconds is None else args.seconds
    if not 0 < seconds <= LONGEST_PROFILE_S:
        raise InputError(f"--seconds must be above 0 and at most {LONGEST_PROFILE_S:g}")
    last = _LAST if args.last is None else args.last
    if last < 0:
        raise InputError("--last must be 0 or more")
    return Question(
        args.what,
        args.rank and tuple(sorted(set(args.rank))),
        seconds if args.what == "profile" else 0.0,
        bool(args.gpu),
        min(last, 10**6) if args.what == "records" else 0,
    )


def _prepare(folder: str) -> None:
    """Makes the output folder first, so that the job is not slowed for a profile that cannot be saved."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {printable(folder)}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {printable(folder)}; name another folder with --output")


def _write_traces(findings: "Findings", folder: str) -> dict[int, str]:
    import time
    from pathlib import Path

    from fr_otel.runfolder import files

    written = {}
    when = time.strftime("%Y%m%d-%H%M%S")
    for rank, trace in findings.traces.items():
        path = Path(folder, f"{file_name(findings.run)}-rank{rank}-{when}.pt.trace.json.gz")
        try:
            files.write(path, trace)
        except OSError as error:
            raise InputError(f"cannot write {printable(str(path))}: {error.strerror}") from None
        written[rank] = str(path)
    return written


def _status(what: str, findings: "Findings") -> int:
    if what == "store":
        return 0 if any(reply.keys is not None for reply in findings.replies) else 2
    shown = len(findings.traces if what == "profile" else findings.replies)
    return 2 if not shown else int(shown < len(findings.replies) + len(findings.missing))


def run(args: argparse.Namespace) -> int:
    from fr_otel.commands.inspect.as_json import as_json
    from fr_otel.commands.inspect.as_text import as_text
    from fr_otel.commands.inspect.gather import gather

    question, settings = _question(args), config.load(os.environ)[0]
    path = settings.dir if args.path is None else os.path.expanduser(args.path)
    folder = os.path.expanduser(args.output or ".")
    if args.what == "profile":
        _prepare(folder)
        if sys.stderr.isatty():
            print(f"profiling for {question.seconds:g} s", file=sys.stderr)
    findings = gather(question, path, settings.evidence_dir, args.run, args.attempt)
    written = _write_traces(findings, folder)
    if args.json:
        print(json.dumps(as_json(args.what, findings, written)))
    else:
        print("\n".join(as_text(args.what, findings, written)))
    return _status(args.what, findings)
