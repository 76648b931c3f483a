"""Reads where the time of a job's run went, for its report."""

from pathlib import Path

from fr_otel.commands.history.attempts import with_restarts
from fr_otel.commands.history.from_folders import read_folders
from fr_otel.model.snapshot import Job
from fr_otel.performance.goodput import parts_of
from fr_otel.views.report.goodput import Attempts


def time_of_attempts(job: Job) -> Attempts:
    """Returns what `fr-otel runs` shows of each attempt's time. Of a packed run it reads one attempt."""
    if job.account is None:
        return {}
    folder = Path(job.location or "")
    found = with_restarts(read_folders(folder, job.run, 0.0, [])) if folder.is_dir() else []
    return {one.attempt: one.parts for one in found} or {job.attempt or "": parts_of(job.account, 0.0)}
