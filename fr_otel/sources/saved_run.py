"""Reads the attempt that a command is about, of those on disk and those that were unpacked."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job, Source
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import Attempt, attempts_in, beside_newest
from fr_otel.runfolder.reader import read_attempt
from fr_otel.sources import attempts
from fr_otel.sources.inputs import Inputs, Request
from fr_otel.sources.stacks.waits import with_waits
from fr_otel.text import printable


class NoSuchRun(InputError):
    """The run or attempt that was asked for is not among these."""


def choose_attempts(found: list[Attempt], attempt: str | None) -> list[Attempt]:
    if attempt is None:
        return beside_newest(found)
    # A bare number means that attempt of the newest run.
    if attempt.strip().isdigit():
        found = [one for one in found if one.run == found[-1].run]
    by_name = {one.name: one for one in found}
    return [by_name[attempts.named(attempt, by_name)]]


def _reports(folder: Path) -> set[tuple[str, str]]:
    return {(folder.name, path.name) for path in files.listed(folder / layout.NODES)}


def read_saved_run(inputs: Inputs, unpacked: Mapping[Path, str], request: Request) -> Job:
    """Reads the attempt that is meant. `unpacked` has temporary folders and their names in the input."""
    # An archive beside the folder that it was made from is an older copy.
    on_disk = {report for folder in inputs.attempts for report in _reports(folder)} if unpacked else set()
    folders = [*inputs.attempts, *(folder for folder in unpacked if not _reports(folder) <= on_disk)]
    try:
        found = attempts_in(folders, Path(inputs.location or "-"), request.run)
        *beside, newest = choose_attempts(found, request.attempt)
    except InputError as error:
        raise NoSuchRun(str(error)) from None
    jobs = []
    for one in beside:
        with contextlib.suppress(InputError):
            jobs.append(read_attempt(one, request.history, request.most_records))
    try:
        job = attempts.most_telling([*jobs, read_attempt(newest, request.history, request.most_records)])
    except InputError as error:
        message = str(error)
        for folder, name in unpacked.items():
            message = message.replace(str(folder), f"{printable(name)} of {inputs.shown}")
            message = message.replace(str(folder.parent), inputs.shown)
        raise InputError(message) from None
    job = with_waits(job) if job.source is Source.STACKS else job
    return replace(job, location=inputs.location) if len(folders) > len(inputs.attempts) else job
