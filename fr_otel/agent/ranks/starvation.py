"""How much of its time a rank that takes steps waits for a core."""

from collections import deque

_LOOKS = 30


class Starvation:
    """Holds the latest readings of the kernel's count. Its rank's records add one about once a second."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self._gaps: deque[tuple[float, float]] = deque(maxlen=_LOOKS)

    def see(self, queued_s: float, now: float, has_stepped: bool) -> None:
        """The time since the last reading counts only if the rank has taken steps, unlike at its start."""
        # A process that has ended reads 0.
        if has_stepped and self._last and queued_s >= self._last[0]:
            self._gaps.append((queued_s - self._last[0], now - self._last[1]))
        self._last = queued_s, now

    @property
    def share(self) -> float:
        queued_s, took_s = (sum(gap[column] for gap in self._gaps) for column in (0, 1))
        return round(queued_s / took_s, 3) if took_s else 0.0
