"""What earlier attempts have left for the next: its limits, the restart's cost, and their failures."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.model.goodput import Interruption
from fr_otel.model.recurrence import FailedAttempt
from fr_otel.model.snapshot import RankState
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import find_attempts
from fr_otel.runfolder.outcome import read_outcomes

_MOST_NODES = 8
# Only the nodes of the first ranks, which lead, read other runs. Thousands would burden the file system.
_RANKS_THAT_READ_OTHER_RUNS = 64


class Learned(NamedTuple):
    # The longest still wait that has cleared, and where the last attempt was ended without proof.
    longest_still_s: float = 0.0
    ended_at: str = ""
    interruption: Interruption | None = None
    # Of this run, and of the others in the same folder.
    failures: tuple[FailedAttempt, ...] = ()


def learned_limits(folder: str, rank: int) -> Learned:
    """Returns what is known before the attempt that has this folder. `rank` is one of this node's."""
    attempt = Path(folder)
    reports: list[layout.NodeSummary] = []
    with contextlib.suppress(OSError, InputError):
        earlier = [one for one in find_attempts(attempt.parent) if one.has_reports and one.folder != attempt]
        reports += files.load_all(earlier[-1].paths()[:_MOST_NODES] if earlier else [], layout.NodeSummary)
    return Learned(
        max((report.job.limits.longest_still_s for report in reports), default=0.0),
        max((report.ended_at for report in reports), default=""),
        _interruption(max(reports, key=lambda report: report.written_ns)) if reports else None,
        _failures(attempt, of_all_runs=rank < _RANKS_THAT_READ_OTHER_RUNS),
    )


def _failures(present: Path, of_all_runs: bool) -> tuple[FailedAttempt, ...]:
    attempts: list[Path] = []
    with contextlib.suppress(OSError):
        for run in files.listed(present.parent.parent) if of_all_runs else [present.parent]:
            with contextlib.suppress(OSError):
                attempts += files.listed(run, layout.ATTEMPT_PREFIX)
    return tuple(outcome.failure for outcome in read_outcomes(one for one in attempts if one != present))


def _interruption(report: layout.NodeSummary) -> Interruption | None:
    ranks, account = report.job.ranks, report.account
    if account is None or (all(rank.state is RankState.ENDED for rank in ranks) and not account.went_wrong):
        return None
    ended_ns = max((r.ending.at_ns if r.ending else report.written_ns for r in ranks), default=0)
    return Interruption(ended_ns, account.went_wrong or not report.finished, account.last_step)
