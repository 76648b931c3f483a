"""Finds runs and attempts under a path."""

import time
from pathlib import Path
from typing import NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.listing import list_folders
from fr_otel.text import file_name, printable

# A node that runs rewrites its file more often than this.
_LIVE_S = 4 * layout.WRITE_EVERY_S
# How far the clocks of two hosts may be apart.
_CLOCKS_NS = 60 * 10**9
_MOST_BESIDE = 16


class Attempt(NamedTuple):
    has_reports: bool
    started_ns: int
    world_size: int
    # Its folder, or several nodes' copies of that.
    copies: tuple[Path, ...]
    # As the job named it, which the folder's name need not be. Empty if the run's file is lacking.
    run_name: str = ""

    @property
    def folder(self) -> Path:
        return self.copies[0]

    @property
    def run(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix(layout.ATTEMPT_PREFIX)

    @property
    def number(self) -> int:
        return number_of(self.folder)

    def paths(self, folder: str = layout.NODES, suffix: str = layout.SUFFIX) -> list[Path]:
        """Returns the files in that folder of all copies: by default, the nodes' reports."""
        return [path for copy in self.copies for path in files.listed(copy / folder, suffix=suffix)]


def number_of(attempt: Path) -> int:
    digits = attempt.name.removeprefix(layout.ATTEMPT_PREFIX).partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


def find_attempts(path: Path, run: str | None = None) -> list[Attempt]:
    """Returns the attempts in or under `path`, with the newest last."""
    return attempts_in(list_folders([path]).attempts if path.is_dir() else [], path, run)


def attempts_in(folders: list[Path], path: Path, run: str | None) -> list[Attempt]:
    """Describes the attempts in these folders, which were found under `path`, with the newest last."""
    if run is not None and any(path not in (folder, folder.parent) for folder in folders):
        names = sorted({folder.parent.name for folder in folders})
        folders = [folder for folder in folders if folder.parent.name == file_name(run)]
        if not folders:
            listed = printable(", ".join(names[:10]) + (", …" if len(names) > 10 else ""))
            raise InputError(
                f"{printable(str(path))} has no run named {printable(run, 200)}; it has {listed}"
            )
    by_name: dict[tuple[str, str], list[Path]] = {}
    for folder in folders:
        by_name.setdefault((_run_of(folder), folder.name), []).append(folder)
    # A copy has lost its files' times, so the attempt's own start decides.
    found = [_described(tuple(copies))._replace(run_name=name) for (name, _), copies in by_name.items()]
    return sorted(found, key=lambda one: (*one[:2], _made_s(one.folder)))


def _made_s(folder: Path) -> float:
    head = folder / layout.ATTEMPT_FILE
    return (head if head.exists() else folder).stat().st_mtime


def _run_of(folder: Path) -> str:
    """Returns the run's own name, since a copy of its folder may have been given another."""
    return next((head.run for head in files.load_all([folder.parent / layout.RUN_FILE], layout.RunHead)), "")


def _described(copies: tuple[Path, ...]) -> Attempt:
    for head in files.load_all([copies[0] / layout.ATTEMPT_FILE], layout.AttemptHead):
        has_reports = any(files.listed(folder / layout.NODES) for folder in copies)
        return Attempt(has_reports, head.started_ns, head.world_size, copies)
    return Attempt(False, 0, 0, copies)


def beside_newest(attempts: list[Attempt]) -> list[Attempt]:
    """Returns the attempts that are live or outlasted the newest one's start, and then the newest."""
    *earlier, newest = attempts
    hosts = {report.host for report, _ in [_last_report(newest.folder)] if report}

    def is_beside(attempt: Attempt) -> bool:
        same_run = attempt.run == newest.run
        report, age_s = _last_report(attempt.folder, None if same_run else _LIVE_S)
        if report is None:
            return False
        if not report.finished and age_s < _LIVE_S and time.time_ns() - report.written_ns < 10 * _CLOCKS_NS:
            return True
        # One node can restart before another has ended.
        if attempt.number < newest.number and attempt.world_size == newest.world_size:
            return False
        ends_ns = (rank.ending.at_ns if rank.ending else report.written_ns for rank in report.job.ranks)
        margin_ns = 0 if report.host in hosts else _CLOCKS_NS
        return same_run and min(ends_ns, default=0) > newest.started_ns + margin_ns

    return [*list(filter(is_beside, earlier))[-_MOST_BESIDE:], newest]


def _last_report(folder: Path, within_s: float | None = None) -> tuple[layout.NodeReport | None, float]:
    """Returns the report that was written last, and its age by the file system's clock."""
    try:
        paths = files.listed(folder / layout.NODES, suffix=layout.SUFFIX)
        written_s, path = max((path.stat().st_mtime, path) for path in paths)
        age_s = time.time() - written_s
        return (None if within_s and age_s > within_s else files.load(path, layout.NodeReport)[0]), age_s
    except (OSError, ValueError):
        return None, 0.0
