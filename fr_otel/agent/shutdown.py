"""The phases through which an agent goes after its last rank has left, and all their time limits. Pure."""

import math
from collections.abc import Mapping
from enum import IntEnum

from fr_otel.wire import EXIT_BUDGET_S


class Phase(IntEnum):
    RUNNING = 0
    # Waits for exceptions that are in flight, and for other nodes' last reports.
    COLLECTING = 1
    # Tells, saves and sends the final state. A container dies with its last rank, so that rank waits.
    SENDING = 2
    # Keeps stderr open, since an exit status may still change the verdict.
    TELLING = 3
    # The same, for as long as a rank's process lives on: it may hang on its way out.
    WATCHING = 4
    # Waits for exit statuses, for the folder and the metrics alone.
    AWAITING_STATUS = 5
    # Waits for a slow receiver or file system.
    DRAINING = 6
    # Waits for the webhook and the user's command.
    NOTIFYING = 7
    AWAITING_SCRAPE = 8
    DONE = 9


LIMITS_S = {
    Phase.RUNNING: math.inf,
    Phase.COLLECTING: 5.0,
    Phase.SENDING: 2.5,
    Phase.TELLING: 1.5,
    Phase.WATCHING: math.inf,
    Phase.AWAITING_STATUS: 5.0,
    Phase.DRAINING: 10.0,
    Phase.NOTIFYING: 35.0,
    Phase.AWAITING_SCRAPE: 60.0,
}
# The part of COLLECTING that is spent on other nodes.
OTHER_NODES_S = 1.7
# A leaving rank is let go after this long in any case, a little before its hook would stop waiting.
RELEASE_S = EXIT_BUDGET_S - 0.6


def longest_until_s(phase: Phase) -> float:
    """How long after the last rank's process has ended that phase begins, at the latest."""
    return sum(limit_s for earlier, limit_s in LIMITS_S.items() if earlier < phase and limit_s < math.inf)


class Shutdown:
    """Holds the phase, and since when. Only the node's tick advances it."""

    def __init__(self) -> None:
        self.phase = Phase.RUNNING
        self.since = 0.0

    def advance(self, now: float, finished: Mapping[Phase, bool]) -> None:
        """Goes on to the next phase if it is time.

        `finished` says for some phases whether their work is done. Those end then, or at their limit.
        """
        while self.phase in finished and (finished[self.phase] or now - self.since >= LIMITS_S[self.phase]):
            self.phase, self.since = Phase(self.phase + 1), now
