"""Ends a job that has hung for FR_OTEL_ABORT_SECONDS. A wrong abort is the worst that fr-otel can do.

The leader orders it on what it sees of the whole job. Each node then checks its own ranks again, since the
order comes through a store that anyone can write to, and once more just before it kills them.
"""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from fr_otel import stderr
from fr_otel.agent.cluster.boards import StoreBoard
from fr_otel.agent.cluster.posts import periods_of
from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.diagnosis.stacks import in_distributed
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder import files

# Nodes see the same standstill begin at slightly different times.
_SKEW_S = 2.0
# How long beyond the other nodes' time the evidence and the telemetry may take.
_SENDING_S = 5.0


def _stands(rank: RankSnapshot, for_s: float, stall_s: float) -> bool:
    if rank.exiting:
        # After destroy_process_group a script may still have slow work to do. At exit it has none.
        return (
            bool(rank.stack)
            and rank.stack[-1].function != "<module>"
            and (rank.idle_s or 0.0) >= for_s
            and not rank.busy
        )
    if rank.ending or (rank.state is RankState.LOST and not rank.excuse):
        return True
    waits = any(record.status is Status.OPEN for record in rank.records) or in_distributed(rank.stack)
    # One long call in native code may be work. A spin is taken for a hang only if it keeps the GIL or its GPU
    # has failed.
    busy = rank.busy and rank.state is not RankState.SILENT and not any(s.kind == "gpu" for s in rank.health)
    rests = waits or rank.idle_s is None or not (rank.working or busy or rank.idle_s < stall_s - _SKEW_S)
    return rests and not rank.excuse and (rank.quiet_s or 0.0) >= for_s


def stands_still(job: Job, for_s: float) -> bool:
    """No rank has made progress for that long, none works, and none has an excuse."""
    return all(_stands(rank, for_s, job.limits.stall_s) for rank in job.ranks)


def could_end(job: Job, verdict: Verdict) -> bool:
    """With a part of the job out of sight, only the loss of a node is a known hang."""
    lost = any(rank.state is RankState.LOST and rank.rank in verdict.culprits for rank in job.ranks)
    exits = not verdict.stalls and bool(verdict.culprits)
    return verdict.hangs and (not job.partial or lost or exits)


def is_due(findings: Findings, told: Verdict | None, told_for_s: float) -> bool:
    """A message always comes first, by as much as the limit is above the stall threshold."""
    job, limits = findings.job, findings.job.limits
    if limits.abort_s is None or told is None or findings.awaited or findings.remembered:
        return False
    warned = told.hangs and told_for_s >= limits.abort_s - limits.stall_s - _SKEW_S
    return warned and could_end(job, findings.verdict) and stands_still(job, limits.abort_s)


def _error_file(lines: Sequence[str], is_culprit: bool) -> bytes:
    """torchrun shows the earliest of a node's as its root cause."""
    extra = {"py_callstack": "\n".join(f"fr-otel: {line}" for line in lines)}
    extra["timestamp"] = str(int(time.time()) - is_culprit)
    return json.dumps({"message": {"message": f"fr-otel: {lines[0]}", "extraInfo": extra}}).encode()


class Abort:
    """Holds the order that is being carried out. The node's tick advances it."""

    def __init__(self, ranks: LocalRanks) -> None:
        self.done = False
        self._ranks = ranks
        self._kill_at: float | None = None
        self._written: list[Path] = []

    @property
    def under_way(self) -> bool:
        return self._kill_at is not None

    def begin(self, own: Job, culprits: Iterable[int], lines: Sequence[str], now: float) -> bool:
        limit_s = own.limits.abort_s
        if limit_s is None or self.done or self.under_way or not lines:
            return False
        if not stands_still(own, max(limit_s - _SKEW_S, limit_s / 2)):
            return False
        # Every node must have heard before any kills: its ranks would crash first, and the store may go.
        others = len(own.ranks) < (own.world_size or 0)
        self._kill_at = now + (1 + 2 * periods_of(own, StoreBoard.least_periods_s).calm_s if others else 0.0)
        for tracker in self._ranks.trackers.values():
            tracker.is_aborted = not tracker.departure
            if tracker.hello.error_file and (tracker.is_aborted or tracker.exiting):
                with contextlib.suppress(OSError):
                    files.write(Path(tracker.hello.error_file), _error_file(lines, tracker.rank in culprits))
                    self._written.append(Path(tracker.hello.error_file))
        return True

    def go_on(self, own: Job, still_hangs: bool, sent: bool, now: float) -> bool:
        """Returns False if it is called off. `sent`: the evidence is saved and the telemetry has gone."""
        if self._kill_at is None:
            return True
        broken = any(
            rank.state is RankState.CANCELLED
            or any(record.status is Status.FAILED for record in rank.records)
            for rank in own.ranks
        )
        if not (broken or (still_hangs and stands_still(own, (own.limits.abort_s or 0.0) / 2))):
            self._call_off()
            return False
        if now >= self._kill_at + (0.0 if sent else _SENDING_S):
            self._kill_at, self.done = None, True
            self._ranks.kill()
        return True

    def _call_off(self) -> None:
        self._kill_at = None
        for tracker in self._ranks.trackers.values():
            tracker.is_aborted = False
        while self._written:
            with contextlib.suppress(OSError):
                self._written.pop().unlink()
        stderr.say("a rank has moved again, so this node's ranks are not ended now")
