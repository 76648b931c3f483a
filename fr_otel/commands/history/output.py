"""The history as tables and as JSON."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fr_otel.commands.history.attempts import Finding, PastAttempt
from fr_otel.commands.history.hosts import HostRecord
from fr_otel.messages.step_time_words import seconds
from fr_otel.model.goodput import Part
from fr_otel.text import duration, rank_ranges
from fr_otel.views.terminal import columns

# Names are shown whole, since they are pasted into the next command.
_WIDTH, _LONGEST_CELL = 1000, 200
_MOST_HOSTS = 3


def _local(at_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at_s))


def _utc(at_s: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at_s))


def _hours(rank_s: float) -> str:
    return "-" if not rank_s else "<0.01" if rank_s < 36 else f"{rank_s / 3600:.2f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _culprit(finding: Finding) -> str:
    if not finding.culprits:
        return "-"
    hosts = ", ".join(finding.hosts[:_MOST_HOSTS]) + (", …" if len(finding.hosts) > _MOST_HOSTS else "")
    ranks = f"rank{'s' * (len(finding.culprits) > 1)} {rank_ranges(finding.culprits)}"
    return f"{ranks} ({hosts})" if hosts else ranks


def runs_as_text(attempts: Sequence[PastAttempt]) -> list[str]:
    heads = "RUN,ATTEMPT,OWNER,START,LENGTH,RANKS,STATE,VERDICT,CAUSE,CLEARED,LONGEST STILL,STEP,IMBALANCE"
    rows = [[*heads.split(","), "GOODPUT", "LOST GPU-H", "CULPRIT"]]
    for one in attempts:
        cleared = sum(incident.cleared for incident in one.incidents)
        rows.append(
            [
                one.run,
                one.attempt,
                one.owner or "",
                _local(one.started_s),
                duration(max(one.ended_s - one.started_s, 1)),
                str(one.world_size),
                one.state.value,
                one.finding.verdict,
                one.finding.cause or "-",
                _count(cleared, "stall") if cleared else "",
                duration(one.longest_still_s) if one.longest_still_s else "",
                seconds(one.step_s) if one.step_s else "",
                f"{one.slowdown:.2f}" if one.slowdown else "",
                "" if one.goodput is None else f"{one.goodput:.0%}",
                _hours(one.lost_rank_s),
                _culprit(one.finding),
            ]
        )
    hung_h = sum(one.hung_rank_s for one in attempts) / 3600
    restart_h = sum(one.restart_rank_s for one in attempts) / 3600
    total = (
        f"{_count(len({one.run for one in attempts}), 'run')}, {_count(len(attempts), 'attempt')}, "
        f"{_count(sum(len(one.incidents) for one in attempts), 'incident')}; "
        f"{hung_h:.2f} GPU-hours lost to hangs, and {restart_h:.2f} to restarts"
    )
    return [*columns(rows, _WIDTH, _LONGEST_CELL), "", *_hours_by_owner(attempts), "", total]


def _hours_by_owner(attempts: Sequence[PastAttempt]) -> list[str]:
    """Returns a table with a row for each owner, the greatest user first, and a column for each part."""
    owners: defaultdict[str, dict[Part, float]] = defaultdict(lambda: dict.fromkeys(Part, 0.0))
    for one in attempts:
        for part, part_s in one.parts.items():
            owners[one.owner or "(no owner)"][part] += part_s * one.world_size
    rows = [["GPU-HOURS OF", "USED", *(part.value.upper() for part in Part)]]
    for owner, parts in sorted(owners.items(), key=lambda item: -sum(item[1].values())):
        rows.append([owner, *map(_hours, (sum(parts.values()), *parts.values()))])
    return columns(rows, _WIDTH, _LONGEST_CELL)


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "verdict": finding.verdict,
        "cause": finding.cause,
        "domain": finding.domain,
        "culprits": list(finding.culprits),
        "hosts": list(finding.hosts),
    }


def attempt_as_json(one: PastAttempt) -> dict[str, Any]:
    return {
        "run": one.run,
        "attempt": one.attempt,
        "owner": one.owner,
        "start": _utc(one.started_s),
        "seconds": round(max(one.ended_s - one.started_s, 0), 3),
        "world_size": one.world_size,
        "state": one.state.value,
        **_finding(one.finding),
        "step_seconds": one.step_s,
        "slowdown": one.slowdown,
        "longest_still_seconds": one.longest_still_s,
        "goodput": None if one.goodput is None else round(one.goodput, 4),
        "seconds_by_part": {part.value: round(part_s, 3) for part, part_s in one.parts.items()},
        "gpu_hours": round(sum(one.parts.values()) * one.world_size / 3600, 6),
        "lost_gpu_hours": round(one.lost_rank_s / 3600, 6),
        "hung_gpu_hours": round(one.hung_rank_s / 3600, 6),
        "restart_gpu_hours": round(one.restart_rank_s / 3600, 6),
        "incidents": [
            {"time": _utc(incident.told_s), **_finding(incident.finding), "cleared": incident.cleared}
            for incident in one.incidents
        ],
    }


def hosts_as_text(records: Sequence[HostRecord]) -> list[str]:
    rows = [["HOST", "INCIDENTS", "RUNS", "LAST", "CAUSES"]]
    for one in records:
        causes = ", ".join(f"{cause} ({count})" for cause, count in one.causes.most_common())
        rows.append([one.host, str(one.incidents), str(len(one.runs)), _local(one.last_s), causes])
    return columns(rows, _WIDTH, _LONGEST_CELL)


def host_as_json(one: HostRecord) -> dict[str, Any]:
    return {
        "host": one.host,
        "incidents": one.incidents,
        "causes": dict(one.causes.most_common()),
        "runs": sorted(one.runs),
        "last": _utc(one.last_s),
    }
