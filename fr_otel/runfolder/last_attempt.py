"""What a run's last attempt has left for the next to set its limits by."""

import contextlib
from pathlib import Path

from fr_otel.model.errors import InputError
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.finder import find_attempts

_MOST_NODES = 8


def learned_limits(run: str, attempt: str) -> tuple[float, str]:
    """The longest still wait that has cleared, and where the last attempt was ended without proof.

    `run` is the run's folder, and `attempt` the present attempt's.
    """
    reports = []
    with contextlib.suppress(OSError, InputError):
        earlier = [one for one in find_attempts(Path(run)) if one.has_reports and one.folder != Path(attempt)]
        paths = files.listed(earlier[-1].folder / layout.NODES, suffix=layout.SUFFIX) if earlier else []
        for path in paths[:_MOST_NODES]:
            with contextlib.suppress(OSError, ValueError):
                reports.append(files.load(path, layout.NodeSummary)[0])
    return (
        max((report.job.limits.longest_still_s for report in reports), default=0.0),
        max((report.ended_at for report in reports), default=""),
    )
