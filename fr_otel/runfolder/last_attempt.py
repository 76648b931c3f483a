"""What a run's last attempt has left for the next to set its limits by, and to count the restart's cost."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.model.goodput import Interruption
from fr_otel.model.snapshot import RankState
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import find_attempts

_MOST_NODES = 8


class Learned(NamedTuple):
    # The longest still wait that has cleared, and where the last attempt was ended without proof.
    longest_still_s: float = 0.0
    ended_at: str = ""
    interruption: Interruption | None = None


def learned_limits(run: str, attempt: str) -> Learned:
    """`run` is the run's folder, and `attempt` the present attempt's."""
    reports = []
    with contextlib.suppress(OSError, InputError):
        earlier = [one for one in find_attempts(Path(run)) if one.has_reports and one.folder != Path(attempt)]
        paths = files.listed(earlier[-1].folder / layout.NODES, suffix=layout.SUFFIX) if earlier else []
        for path in paths[:_MOST_NODES]:
            with contextlib.suppress(OSError, ValueError):
                reports.append(files.load(path, layout.NodeSummary)[0])
    return Learned(
        max((report.job.limits.longest_still_s for report in reports), default=0.0),
        max((report.ended_at for report in reports), default=""),
        _interruption(max(reports, key=lambda report: report.written_ns)) if reports else None,
    )


def _interruption(report: layout.NodeSummary) -> Interruption | None:
    ranks, account = report.job.ranks, report.account
    if account is None or (all(rank.state is RankState.ENDED for rank in ranks) and not account.went_wrong):
        return None
    ended_ns = max((r.ending.at_ns if r.ending else report.written_ns for r in ranks), default=0)
    return Interruption(ended_ns, account.went_wrong or not report.finished, account.last_step)
