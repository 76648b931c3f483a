"""Whether a rank's hook is heard: the rank runs, is silent or is stopped. Pure."""

import math
from collections import deque
from collections.abc import Callable

from fr_otel.agent.ranks.pauses import Pauses
from fr_otel.model.snapshot import RankState
from fr_otel.wire import Message

# No rank may say nothing for longer without being called silent.
_OLD_S = 3.0


class Presence:
    """Holds when one rank was last heard, and when it was suspended. Its tracker feeds it."""

    def __init__(self, stall_s: float, now: float, before_init: bool = False) -> None:
        # What it last said of its default group.
        self.inits, self.destroyed_ns, self._initialized = int(not before_init), 0, False
        self.init_timeout_s: float | None = None
        self.state = self._own_state
        self.heard_at = now
        self.reported_at = 0.0
        self.pauses = Pauses()
        # It has said that it is about to wait in a call that keeps the GIL, so its silence is no news.
        self.keeps_gil = False
        # After this long without a message it is silent.
        self.silent_s = self._least_silent_s = min(2.0, max(1.25, stall_s / 2))
        # When the agent came back from being held up. Silence before then may not be the rank's.
        self._listening_since = now
        self._stopped_at = -math.inf
        self._reports_at: deque[float] = deque(maxlen=64)

    @property
    def _own_state(self) -> RankState:
        if not self.inits:
            return RankState.NOT_STARTED
        return RankState.RUNNING if self._initialized else RankState.INITIALIZING

    @property
    def shown_state(self) -> RankState:
        """The state that others see.

        Before init_process_group a rank holds the GIL whenever it loads a library, which says nothing.
        """
        return self.state if self.inits else RankState.NOT_STARTED

    @property
    def unheard(self) -> bool:
        return self.state in (RankState.SILENT, RankState.STOPPED)

    def hear(self, now: float) -> None:
        # Not by its state: a tick can fall between SIGCONT and its first message, and call it silent.
        if self._stopped_at > self.heard_at:
            self.pauses.add(self.heard_at, min(now, self._stopped_at + _OLD_S))
        self.heard_at = now

    def hear_report(self, report: Message, now: float) -> None:
        self.reported_at = min(now, float(report["at"]))
        self._reports_at.append(self.reported_at)
        self._initialized = bool(report.get("initialized", self._initialized))
        self.inits = int(report.get("inits", self.inits))
        self.destroyed_ns = int(report.get("destroyed_ns", self.destroyed_ns))
        self.init_timeout_s = float(report.get("init_timeout_s", self.init_timeout_s) or 0) or None
        self.state = self._own_state
        self.keeps_gil = bool(report.get("keeps_gil", self.keeps_gil))
        if "every_s" in report:
            self.silent_s = max(self._least_silent_s, min(_OLD_S, 2 * float(report["every_s"]) + 0.05))

    def note_hold_up(self, since: float, until: float) -> None:
        """The agent has not listened meanwhile, so the rank is given time to be heard."""
        # Only once for a silence, or a busy agent would take a rank that holds the GIL for one that runs.
        if not self.unheard and self._listening_since <= self.heard_at <= since:
            self._listening_since = until

    def note_suspension(self, since: float, until: float) -> bool:
        """The agent was suspended meanwhile. Returns whether the rank was too."""
        if any(since + 1 < at < until - 1 for at in self._reports_at):
            return False
        self.pauses.add(since, until)
        return True

    def is_overdue(self, now: float) -> bool:
        """Whether its last report is old, but the agent was held up and so cannot call it silent yet."""
        return not self.unheard and now - self.reported_at > _OLD_S

    def observe(self, now: float, is_stopped: Callable[[], bool] | None) -> None:
        """Updates the rank's state.

        `is_stopped` is None where the agent has no process to watch, and silence then means nothing.
        """
        silence_s = now - max(self.heard_at, self._listening_since)
        if is_stopped and silence_s > 0.75 and is_stopped():
            self.state, self._stopped_at = RankState.STOPPED, now
        elif is_stopped and self.keeps_gil:
            self.state, self.reported_at = RankState.RUNNING, now
        elif is_stopped and silence_s > self.silent_s:
            self.state = RankState.SILENT
        else:
            self.state = self._own_state
