"""How much of its time a rank that takes steps waits for a core."""

from collections import deque

_LOOKS = 30
# Looks come about once a second while ops end. A longer gap held a wait, and no steps.
_LONGEST_GAP_S = 5.0


class Starvation:
    """Holds the latest readings of the kernel's count. Its rank's records add one whenever ops have ended."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self._gaps: deque[tuple[float, float]] = deque(maxlen=_LOOKS)

    def see(self, queued_s: float, now: float) -> None:
        # A process that has ended reads 0.
        if self._last and queued_s >= self._last[0] and 0 < now - self._last[1] < _LONGEST_GAP_S:
            self._gaps.append((queued_s - self._last[0], now - self._last[1]))
        self._last = queued_s, now

    @property
    def share(self) -> float:
        queued_s, took_s = (sum(gap[column] for gap in self._gaps) for column in (0, 1))
        return round(queued_s / took_s, 3) if took_s else 0.0
