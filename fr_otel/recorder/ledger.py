"""What all of one rank's recorders share."""

from collections import deque
from collections.abc import Sequence

from fr_otel.model.record import Record
from fr_otel.recorder.context import Context
from fr_otel.recorder.gpu import Gpu
from fr_otel.recorder.groups import Group, GroupTable
from fr_otel.recorder.own_ops import OwnOps
from fr_otel.recorder.probed import Stamps


class Ledger:
    """Holds what is known of the rank beside its rings, and what they have found. They change it."""

    def __init__(self, idle_groups: Sequence[str] = (), since_ns: int = 0, sent_until_ns: int = 0) -> None:
        """Leaves out ops from before `since_ns`, and those that an earlier agent had by `sent_until_ns`."""
        self.groups = GroupTable(idle_groups)
        self.context = Context()
        self.gpu = Gpu()
        # Before and after the call that issued an op which failed, when that was seen, and the error.
        self.failures: deque[tuple[int, int, int, str]] = deque(maxlen=256)
        self.own = OwnOps(self.groups, self.context, self.gpu)
        self.stamps = Stamps()
        # The records that have ended and are yet to be released.
        self.ended: list[tuple[Record, Group]] = []
        self.lost = 0
        self.overrun = False
        # When the recorders were last known not to have changed since they were dumped.
        self.confirmed_at = 0.0
        self.since_ns = since_ns
        self.sent_until_ns = sent_until_ns
        if sent_until_ns:
            self.groups.forget_pairing()
