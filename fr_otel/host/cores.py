"""Keeps the agent off the cores that ranks are pinned to.

Once the agent has a rank's core it may keep it until the kernel's next tick, some 4 ms.
"""

import contextlib
import os
from collections.abc import Iterable

from fr_otel.host import proc


class Cores:
    def __init__(self) -> None:
        self._allowed = self._used = os.sched_getaffinity(0)

    def avoid(self, pids: Iterable[int]) -> None:
        """Moves the agent off these processes' cores, unless none would be left.

        Call it again and again, since a script may pin itself late.
        """
        spare = set(self._allowed)
        for pid in pids:
            with contextlib.suppress(OSError):
                spare -= os.sched_getaffinity(pid)
        wanted = spare or self._allowed
        if wanted == self._used:
            return
        self._used = wanted
        for thread in proc.numbers("self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, wanted)
