"""Removing old runs. Only files that fr-otel wrote go, by name; a folder goes once that has emptied it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from fr_otel.runfolder import files, layout

# An attempt with a write this recent may still be running, whatever the clocks say.
_LIVE_S = 600.0
_OURS = re.compile(
    rf"""(?x)
    (.+/)?{re.escape(files.TEMPORARY_PREFIX)}[0-9a-f]{{16}}
    | ({layout.NODES}|{layout.HISTORY}|{layout.PEERS})/[^/]+\.json\.gz
    | {layout.BOARD}/(head|leader-state|bulletin|(beat|report)-\d+)
    | {layout.VERDICTS}/\d{{8}}T\d{{6}}\.\d{{9}}Z\.json
    | {layout.DUMPS}/[^/]+/rank_\d+
    | {layout.ERRORS}/[^/]+-[0-9a-f]{{6}}\.log
    | {re.escape(layout.INCIDENT_FILE)} | {re.escape(layout.ATTEMPT_FILE)} | {re.escape(layout.FAILURE_FILE)}
    | leader-\d+ | attention | bulletin\.json  # in folders of release 0.1
    """
)
_OUR_FOLDERS = re.compile(
    rf"\.|{layout.PEERS}|{layout.BOARD}|"
    rf"{layout.NODES}|{layout.HISTORY}|{layout.VERDICTS}|{layout.ERRORS}|{layout.DUMPS}(/[^/]+)?"
)


def attempts_of(run: Path) -> list[tuple[float, Path]]:
    """Returns a run's attempts, oldest first, each with its start by the file system's clock."""
    found = []
    for attempt in files.listed(run, layout.ATTEMPT_PREFIX):
        with contextlib.suppress(OSError):
            found.append(((attempt / layout.ATTEMPT_FILE).stat().st_mtime, attempt))
    return sorted(found)


def _our_runs(root: Path) -> Iterator[Path]:
    for run in files.listed(root):
        for head in files.load_all([run / layout.RUN_FILE], layout.RunHead):
            if not run.is_symlink() and head.maker == layout.MAKER and head.format <= layout.FORMAT:
                yield run


def _may_be_running(attempt: Path) -> bool:
    for path in files.listed(attempt / layout.NODES, suffix=layout.SUFFIX):
        with contextlib.suppress(OSError, ValueError):
            is_recent = time.time() - path.stat().st_mtime < _LIVE_S
            if is_recent and not files.load(path, layout.NodeReport)[0].finished:
                return True
    return False


def prune(current: Path, keep: int) -> None:
    """Keeps the newest `keep` runs beside the current attempt's, and as many attempts of that one."""
    run = current.parent
    old = [attempt for _, attempt in attempts_of(run)[:-keep]]
    others = [(attempts_of(other), other) for other in _our_runs(run.parent) if other != run]
    others = sorted((pair for pair in others if pair[0]), key=lambda pair: pair[0][-1], reverse=True)
    old += [attempt for attempts, _ in others[keep - 1 :] for _, attempt in attempts]
    for attempt in old:
        with contextlib.suppress(OSError):
            if attempt != current and not _may_be_running(attempt):
                remove_attempt(attempt)
                remove_run_if_empty(attempt.parent)


def remove_attempt(attempt: Path) -> None:
    if attempt.is_symlink():
        return
    for parent, _, names in os.walk(attempt, topdown=False):
        folder = Path(parent)
        for path in (folder / name for name in names):
            if _OURS.fullmatch(path.relative_to(attempt).as_posix()) and not path.is_symlink():
                path.unlink(missing_ok=True)
        if _OUR_FOLDERS.fullmatch(folder.relative_to(attempt).as_posix()):
            with contextlib.suppress(OSError):
                folder.rmdir()


def remove_run_if_empty(run: Path) -> None:
    with contextlib.suppress(OSError):
        if not any((a / layout.NODES).exists() for a in files.listed(run, layout.ATTEMPT_PREFIX)):
            (run / layout.OUTCOME_FILE).unlink(missing_ok=True)
            (run / layout.RUN_FILE).unlink()
            run.rmdir()
