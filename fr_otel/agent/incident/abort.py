"""Ends a job that has hung for FR_OTEL_ABORT_SECONDS. A wrong abort is the worst that fr-otel can do.

The leader orders it on what it sees of the whole job. Each node then checks its own ranks again, since the
order comes through a store that anyone can write to, and once more just before it kills them.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from fr_otel import stderr
from fr_otel.agent.cluster.boards import StoreBoard
from fr_otel.agent.cluster.posts import periods_of
from fr_otel.agent.incident.state import SKEW_S
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.model.record import Status
from fr_otel.model.snapshot import BLOCKED, Job, RankSnapshot
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder import files

# How long beyond the other nodes' time the evidence and the telemetry may take.
_SENDING_S = 5.0


def _rests(rank: RankSnapshot, for_s: float) -> bool:
    if rank.exiting:
        # After destroy_process_group a script may still wait for something. At exit it has no reason to.
        return bool(rank.stack) and rank.stack[-1].function != "<module>" and (rank.idle_s or 0.0) >= for_s
    if rank.ending:
        return True
    # What the other threads of a rank do while it is blocked in an op brings that op no nearer to its end.
    is_held_up = rank.thread_state in BLOCKED and rank.longest_wait_s >= for_s
    return not rank.excuse and (
        is_held_up or ((rank.quiet_s if rank.idle_s is None else rank.idle_s) or 0.0) >= for_s
    )


def agrees(own: Job, proven: bool, for_s: float) -> bool:
    """Whether this node's ranks bear an order out. With a proof, one stuck rank is enough."""
    if proven:
        return any(_rests(rank, for_s) or rank.longest_wait_s >= for_s for rank in own.ranks)
    return all(_rests(rank, for_s) for rank in own.ranks)


def _failures(own: Job) -> set[object]:
    ops = {(r.rank, op.start_ns) for r in own.ranks for op in r.records if op.status is Status.FAILED}
    return {*ops, *(rank.rank for rank in own.ranks if rank.ending and rank.ending.signal)}


def _error_file(lines: Sequence[str], is_culprit: bool) -> bytes:
    """Returns a rank's error file. torchrun shows the earliest of a node's as its root cause."""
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
        self._proven = False
        self._failed_before: set[object] = set()

    @property
    def under_way(self) -> bool:
        return self._kill_at is not None

    def begin(self, own: Job, verdict: Verdict, lines: Sequence[str], now: float) -> bool:
        limit_s = own.limits.abort_s
        if limit_s is None or self.done or self.under_way or not lines:
            return False
        self._proven, self._failed_before = verdict.proof is not None, _failures(own)
        if not agrees(own, self._proven, max(limit_s - SKEW_S, limit_s / 2)):
            return False
        # Every node must have heard before any kills: its ranks would crash first, and the store may go.
        others = len(own.ranks) < (own.world_size or 0)
        self._kill_at = now + (1 + 2 * periods_of(own, StoreBoard.least_periods_s).calm_s if others else 0.0)
        for tracker in self._ranks.trackers.values():
            tracker.is_aborted = not tracker.departure
            if tracker.hello.error_file and (tracker.is_aborted or tracker.exiting):
                with contextlib.suppress(OSError):
                    files.write(
                        Path(tracker.hello.error_file), _error_file(lines, tracker.rank in verdict.culprits)
                    )
                    self._written.append(Path(tracker.hello.error_file))
        return True

    def go_on(self, own: Job, still_hangs: bool, sent: bool, now: float) -> bool:
        """Returns False if it is called off. `sent`: the evidence is saved and the telemetry has gone."""
        if self._kill_at is None:
            return True
        # Another node has killed its ranks already, and the errors from that are no recovery.
        broken = not _failures(own) <= self._failed_before
        if not (broken or (still_hangs and agrees(own, self._proven, (own.limits.abort_s or 0.0) / 2))):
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
