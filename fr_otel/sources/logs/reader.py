"""The way in for logs."""

import codecs
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import VerdictKind
from fr_otel.sources.logs.beside_records import with_log
from fr_otel.sources.logs.events import Event, Exited, Raised, Remark, Started, Stopped
from fr_otel.sources.logs.job import build_job
from fr_otel.sources.logs.launchers import Launchers
from fr_otel.sources.logs.lines import Squeezed, is_newest_first, lines_of
from fr_otel.sources.logs.nccl_peers import addresses_in, logged_hosts, unanswered_events
from fr_otel.sources.logs.own_messages import said_events
from fr_otel.sources.logs.passages import MOST_KEPT_BYTES, sift
from fr_otel.sources.logs.py_spy import dumped_events
from fr_otel.sources.logs.restarts import MOST_EVENTS, LastAttempt
from fr_otel.sources.logs.tracebacks import Tracebacks
from fr_otel.sources.logs.watchdog import watchdog_events
from fr_otel.text import listed, printable

# torchrun's --log-dir has a folder for each.
_ATTEMPT = re.compile(r"(?:^|/)attempt_(\d{1,9})/")
_SLURM_JOB = re.compile(r"(?:^|/)slurm-(\d{1,12})\b")
# A text with no line about trouble is still a job's log if its name or its words are those of one.
_NAMED_LIKE_A_LOG = re.compile(r"\.(log|out|err|[oe]\d+)\b|std(out|err)")
_OF_A_JOB = re.compile(
    r"(?i)\b(loss|step|epoch|iter(ation)?|rank\d*|torch\w*|cuda|nccl|gloo|gpus?|train\w*|info|warning)\b|it/s|s/it"
)
# Reports of one failure are this close together, and the last is this close to the log's end.
_APART, _FROM_THE_END = 300, 30
_CONTROL = bytes(set(range(32)) - set(b"\0\a\b\t\n\v\f\r\x1b"))


def is_log(head: bytes) -> bool:
    """Whether a file that begins so is text. A log's first lines need not be about the job."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    # A network file system leaves runs of zeros in a log that several hosts append to.
    text = head.replace(b"\0" * 16, b"")
    odd = len(text) - len(text.translate(None, _CONTROL)) + text.count(0)
    return (
        bool(text.strip()) and not text.startswith(b"\x80") and odd <= len(text) // 100 + 15 * (text != head)
    )


def _read_file(name: str, stream: BinaryIO, notes: list[str]) -> LastAttempt:
    kept, attempt, tracebacks = sift(stream), LastAttempt(), Tracebacks()
    launchers = Launchers(tracebacks)
    if kept.dropped_until:
        notes.append(
            f"{name} has more than {MOST_KEPT_BYTES >> 20} MB about trouble, "
            f"so it is read from line {kept.dropped_until} on"
        )
    passages = kept.passages()
    first = next(passages)
    backwards = is_newest_first(first.text)
    attempt.is_of_a_job = bool(_NAMED_LIKE_A_LOG.search(name) or _OF_A_JOB.search(first.text[:100_000]))
    for passage in reversed([first, *passages]) if backwards else chain([first], passages):
        lines = lines_of(passage, backwards)
        squeezed = Squeezed(lines)
        events: list[Event] = [*watchdog_events(squeezed), *said_events(squeezed), *dumped_events(lines)]
        events += unanswered_events(squeezed)
        attempt.addresses.update(addresses_in(lines))
        # An exception's text may also speak of a world size, or be glued to a launcher's line.
        events += (
            event for line in lines for event in (tracebacks.read(line), launchers.read(line)) if event
        )
        for event in sorted(events, key=lambda event: event.line):
            event.file = name
            attempt.add(event)
    reach = (lines[-1].number if lines else 0) - _FROM_THE_END
    for event in reversed(attempt.events):
        if event.line >= reach or isinstance(event, Exited | Stopped):
            reach = event.line - _APART
            if isinstance(event, Raised):
                event.near_the_end = True
    return attempt


def _age(name: str, attempt: LastAttempt) -> tuple[int, float, list[str]]:
    """Sorts files from the oldest on."""
    number = _ATTEMPT.search(name)
    stamps = [event.at_s for event in attempt.events if event.at_s]
    natural = [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
    return int(number[1]) if number else 1 << 30, min(stamps, default=0.0), natural


def _of_the_last_job(
    files: list[tuple[str, LastAttempt]], names: list[str], notes: list[str]
) -> list[tuple[str, LastAttempt]]:
    """Keeps the files of the last Slurm job. `files` are those among the `names` that show trouble."""
    jobs = {name: int(found[1]) for name in names if (found := _SLURM_JOB.search(name))}
    last = max((jobs[name] for name, _ in files if name in jobs), default=math.inf)
    if others := [name for name, job in jobs.items() if job < last < math.inf]:
        notes.append(f"this is Slurm's job {last}; logs of other jobs are left out: {listed(others)}")
    if later := [name for name, job in jobs.items() if job > last]:
        notes.append(f"this is Slurm's job {last}; logs of later jobs show no trouble: {listed(later)}")
    return [file for file in files if jobs.get(file[0], last) == last]


def _read(logs: Iterable[tuple[str, BinaryIO]], world_size: int | None) -> tuple[Job | None, list[str]]:
    """The job, and the files' names."""
    notes: list[str] = []
    files: list[tuple[str, LastAttempt]] = []
    names, room, whole = [], 2 * MOST_EVENTS, LastAttempt()
    for name, stream in logs:
        names.append(printable(name, 300))
        attempt = _read_file(names[-1], stream, notes)
        whole.add(Started(line=0, text="", ranks=attempt.stated_ranks))
        whole.is_of_a_job |= attempt.is_of_a_job or bool(attempt.events or attempt.stated_ranks)
        whole.addresses |= attempt.addresses
        room -= len(attempt.events)
        whole.overflowed |= attempt.overflowed or room < 0
        if attempt.events and room >= 0:
            files.append((names[-1], attempt))
    files = _of_the_last_job(files, names, notes)
    files.sort(key=lambda file: _age(*file))
    failed = [_age(*f)[0] for f in files if not all(isinstance(e, Remark) for e in f[1].events)]
    last_number = max((number for number in failed if number < 1 << 30), default=0)
    for name, attempt in files:
        if _age(name, attempt)[0] >= last_number:
            whole.mark_boundary()
            for event in attempt.events:
                whole.add(event)
    if earlier := max(whole.earlier, last_number, *(attempt.earlier for _, attempt in files)):
        notes.append(f"this is the last attempt that failed; the log has {earlier} before it")
    if files and all(attempt.launched_since for _, attempt in files):
        notes.append(
            "a launcher started after this failure and reports no other, so the job may have gone on"
        )
    if whole.overflowed:
        notes.append(f"more than {MOST_EVENTS} lines are about trouble, and some are left out")
    if not whole.is_of_a_job:
        return None, names
    job = build_job(whole.events, whole.stated_ranks, world_size)
    hosts = logged_hosts(whole.events, whole.addresses)
    return replace(job, notes=(*notes, *job.notes), logged_hosts=hosts), names


def read_logs(logs: Iterable[tuple[str, BinaryIO]], world_size: int | None) -> Job:
    """Each log is a name and a stream, which is read to its end before the next is asked for."""
    job, names = _read(logs, world_size)
    if job is None:
        raise InputError(
            f"{listed(names)}: no line is about a job\n"
            "give the job's standard error; if the job is stuck now, run `fr-otel attach` on its hosts"
        )
    return replace(job, location=listed(names))


def _only_wait(job: Job, ranks: tuple[int, ...]) -> bool:
    """Whether the dumps show that these wait for a rank which has left a dump too."""
    verdict = diagnose(job, stragglers=False)
    return bool(set(verdict.culprits) - set(verdict.missing)) and set(ranks) <= set(verdict.waiting)


def add_logs(job: Job, logs: Iterable[tuple[str, BinaryIO]]) -> Job:
    """The job of some dumps, with what its logs add."""
    logged, names = _read(logs, None)
    if logged is None or not (logged.ranks or logged.failure or logged.quotes):
        return job
    both = with_log(job, logged)
    verdict = diagnose(both, stragglers=False)
    if verdict.kind is VerdictKind.CRASHED and verdict.culprits and _only_wait(job, verdict.culprits):
        note = "the log is left out: the rank that fails in it only waits in the dumps; try the log alone"
        return replace(job, notes=(*job.notes, note))
    if (logged.ranks or logged.failure) and not verdict.alarming:
        note = "the dumps show no trouble, so they are of another moment or run; this rests on the log alone"
        return replace(logged, notes=(*logged.notes, note), location=listed(names))
    return both
