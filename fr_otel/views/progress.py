"""Shows a progress bar on a terminal, and in a log a line now and then."""

import time
from typing import TextIO

_CELLS = 30
_EVERY_S = 0.1
_IN_A_LOG_EVERY_S = 10.0


class Progress:
    def __init__(self, stream: TextIO, total: int, unit: str) -> None:
        self._stream = stream
        self._total = total
        self._unit = unit
        self._terminal = stream.isatty()
        self._shown_at = 0.0 if self._terminal else time.monotonic()
        self._drawn = False

    def __call__(self, done: int) -> None:
        now = time.monotonic()
        if done < self._total and now - self._shown_at < (_EVERY_S if self._terminal else _IN_A_LOG_EVERY_S):
            return
        self._shown_at = now
        share = done / max(self._total, 1)
        bar = f"[{'#' * int(share * _CELLS):-<{_CELLS}}] {int(share * 100):3}%"
        line = f"{bar}  {done:,} of {self._total:,} {self._unit}"
        self._drawn = self._terminal
        print(f"\r{line}" if self._terminal else f"{line}\n", end="", file=self._stream, flush=True)

    def close(self) -> None:
        if self._drawn:
            print(file=self._stream)
