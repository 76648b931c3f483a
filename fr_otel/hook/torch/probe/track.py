"""What the probe counts on one gloo group, so that its ops get the numbers that their peers give them."""

from typing import Any

from fr_otel.wire import Message

# Sends and recvs are numbered for each tag. A job may use a new tag each step, so tags share counters.
TAG_BUCKETS = 1024


class Track:
    def __init__(self, group: Message) -> None:
        self.group = group
        self.key: str = group["key"]
        self.on_gloo = group["backends"] == ("gloo",)
        # Whether its collectives' numbers follow from their op ids: not if it is older than the probe.
        self.counted = bool(group["since_ns"])
        # One of its ops has gone to the recorder.
        self.used = False
        # gloo's op ids count these too; its collectives' numbers do not.
        self.transfers = 0
        # The last op's text, for each name and dtype.
        self.notes: dict[tuple[str, Any], bytes] = {}
        self._messages: dict[tuple[str | None, int, int], int] = {}

    def next_message(self, call: str | None, peer: int, tag: int) -> int:
        self._messages[call, peer, tag] = count = self._messages.get((call, peer, tag), 0) + 1
        return count
