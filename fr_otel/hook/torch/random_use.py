"""When the job last drew from torch's random generator, which a loop that only polls never does.

It is the one sign of light tensor work, between long sleeps, that can be read from another thread.
"""

import ctypes
import sys

# The generator's object holds 2.5 kB of state, and its position in that comes first.
_BYTES = 512


class RandomUse:
    """Holds the start of the generator's memory, and when that last changed."""

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._changed_at = 0.0

    def changed_at(self, now: float) -> float:
        # `get_state` would wait for the generator's lock, with the GIL held, during any large `randn`.
        before, self._memory = (
            self._memory,
            ctypes.string_at(sys.modules["torch"].default_generator._cdata, _BYTES),
        )
        if before not in (None, self._memory):
            self._changed_at = now
        return self._changed_at
