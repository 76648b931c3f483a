"""The `expected_wait` blocks that this process is in."""

import contextlib
import time
from collections.abc import Iterator

from fr_otel.wire import Message

_blocks: dict[object, Message] = {}
# The block that ended last. The ranks that it kept waiting are still waiting for a moment.
_ended: Message | None = None


@contextlib.contextmanager
def block(reason: str, seconds: float | None) -> Iterator[None]:
    global _ended
    key = object()
    _blocks[key] = {"reason": reason, "seconds": seconds, "began_at": time.monotonic()}
    try:
        yield
    finally:
        _ended = {**_blocks.pop(key), "ended_at": time.monotonic()}


def current() -> list[Message]:
    return [*list(_blocks.values())[:16], *([_ended] if _ended else [])]
