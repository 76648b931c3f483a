"""When to dump a recorder. Its status is cheap to read; a full ring costs 15 to 40 ms of CPU."""

import json
import pickle
import time
from typing import NamedTuple

from fr_otel.hook.torch.recorders import Recorder

# The oldest that data gets while the job moves, and the shortest gap between dumps once it stands still.
_BUSY_INTERVAL_S = 2.0
_QUIET_INTERVAL_S = 1.0
# Where dumps cost more than this share of a core they are rarer, down to the poller's longest interval.
_BUDGET = 0.0075
_MANY_GROUPS = 256
# At each check that finds new ops.
_BURST_FADING = 0.98
# Without a way to free the GIL, all ranks dump on these wall-clock ticks, so that their pauses coincide.
_SHARED_TICK_S = 1.0


class Dump(NamedTuple):
    data: bytes
    taken_at: float
    taken_ns: int


class Poller:
    def __init__(self, recorder: Recorder, ring_size: int, longest_interval_s: float) -> None:
        self.recorder = recorder
        self._ring_size = ring_size
        self._longest_interval_s = longest_interval_s
        self._cost_s = 0.0
        self._status = b""
        # For each group, the last two counters seen: NCCL shows its collective and p2p counters in turn.
        self._counters: dict[str, list[int]] = {}
        self._dumped_at = 0.0
        self._checked_at = 0.0
        # torch changes the status a moment before or after the entry, so one more dump follows a change.
        self._dumps_owed = 1
        self._forced = True
        # The status shows an op that has not completed.
        self.busy = False
        self.changed_at = 0.0
        # When the next check is due at the earliest, unless a dump is forced.
        self.affordable_at = 0.0
        self.unread = 0
        self.ops_per_s = 0.0
        # The most ops between two checks, of late.
        self._burst = 0.0

    @property
    def current(self) -> bool:
        """Whether nothing has happened since the last dump."""
        return self.changed_at <= self._dumped_at and not self._forced

    def force(self) -> None:
        self._forced, self.affordable_at = True, 0.0

    def check(self, now: float) -> None:
        assert self.recorder.status
        began_s = time.thread_time()
        self._read_status(self.recorder.status(), now)
        # torch's status keeps every group that the process has ever had, so it can become dear to read.
        if len(self._counters) > _MANY_GROUPS:
            self.affordable_at = now + min(_BUSY_INTERVAL_S, (time.thread_time() - began_s) / _BUDGET)

    def _read_status(self, status: bytes, now: float) -> None:
        elapsed, self._checked_at = now - self._checked_at, now
        if status == self._status:
            self.ops_per_s = 0.0
            return
        self._status = status
        self.changed_at = now
        self._dumps_owed = 2
        issued = self._count_issued(status)
        self.unread += issued
        self._burst = max(issued, self._burst * _BURST_FADING)
        self.ops_per_s = issued / max(elapsed, 1e-3)

    def _count_issued(self, status: bytes) -> int:
        # This pickle comes from the process's own torch.
        parsed = json.loads(status) if status.startswith(b"{") else pickle.loads(status)
        issued, self.busy = 0, False
        for pg_id, counters in parsed.get("pg_status", {}).items():
            value = int(counters.get("last_enqueued_collective", -1))
            self.busy |= value != int(counters.get("last_completed_collective", value))
            seen = self._counters.setdefault(pg_id, [0, 0])
            nearest = max((old for old in seen if old <= value), default=min(seen))
            issued += max(0, value - nearest)
            seen[seen.index(nearest)] = value
        return issued

    def dump_if_due(self, now: float) -> Dump | None:
        if not (self._forced or self._is_filling() or self._is_time(now)):
            return None
        taken_at, taken_ns, began_s = time.monotonic(), time.time_ns(), time.thread_time()
        data = self.recorder.ring() if self.recorder.ring else None
        if data is None:
            self._forced = True
            return None
        self._forced = False
        self._cost_s = time.thread_time() - began_s
        unfinished = self.recorder.ends_unannounced and (self.busy or b'"retired":false' in data)
        self._dumps_owed = max(int(unfinished), self._dumps_owed - 1)
        self._dumped_at = now
        self.unread = 0
        return Dump(data, taken_at, taken_ns)

    def _is_filling(self) -> bool:
        """Whether the ring is so full that a dump is due.

        Room is kept for three bursts: a third of the ring, down to a fifth where ops come evenly.
        """
        room = min(self._ring_size / 3, max(self._ring_size / 5, 3 * self._burst))
        return self.unread >= self._ring_size - room > 0

    def _is_time(self, now: float) -> bool:
        if not self._dumps_owed:
            return False
        age = now - self._dumped_at
        if not self.recorder.frees_gil:
            return age > time.time() % _SHARED_TICK_S + _SHARED_TICK_S / 4
        still_s = now - self.changed_at
        if still_s >= _QUIET_INTERVAL_S and not self.current:
            return True
        affordable_s = min(self._longest_interval_s, self._cost_s / _BUDGET)
        return age >= max(affordable_s, _QUIET_INTERVAL_S if still_s > 0.15 else _BUSY_INTERVAL_S)

    def next_check_s(self, longest_s: float) -> float:
        """How long the next check can wait: a sixth of a ring at the present rate."""
        if not self.recorder.frees_gil and self._dumps_owed:
            longest_s = min(longest_s, _SHARED_TICK_S - time.time() % _SHARED_TICK_S + 1e-3)
        if not self.ops_per_s or not self._ring_size:
            return longest_s
        return min(longest_s, max(0.02, self._ring_size / 6 / self.ops_per_s))
