"""What a recorder's status alone says: how far each group has come, and whether an op is unfinished."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fr_otel.model.record import UNKNOWN_OP, Record, Status
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.groups import Group

# For each pg_id, the numbers of the last op enqueued and the last completed.
Statuses = Mapping[int, tuple[int, int]]

# Their status holds collective_seq_id. The others' holds op_id.
_BY_SEQUENCE = ("nccl", "xccl")


class _Unfinished(NamedTuple):
    seq: int
    finished: int
    since_at: float
    since_ns: int


class Counts:
    """Holds each group's unfinished op, as far as counters show it."""

    def __init__(self) -> None:
        self._unfinished: dict[Group, _Unfinished] = {}

    def clear(self) -> None:
        self._unfinished.clear()

    def note(self, group: Group, entered: int, unfinished: int, at: float, at_ns: int) -> None:
        group.entered = max(group.entered, entered)
        earlier, finished = self._unfinished.pop(group, None), entered - unfinished
        if unfinished:
            # The last one entered stands for all, since those before it may have been captured, not run.
            since = earlier[2:] if earlier and earlier.finished == finished else (at, at_ns)
            self._unfinished[group] = _Unfinished(entered, finished, *since)

    def open_records(self, seen_at: float) -> Iterator[tuple[Record, Group]]:
        for group, op in self._unfinished.items():
            record = Record(group.key, UNKNOWN_OP, op.seq, status=Status.OPEN, start_ns=op.since_ns)
            age_s = max(0.0, seen_at - op.since_at)
            yield record._replace(backend=group.backend, timeout_s=group.timeout_s, age_s=age_s), group


def since_dump(
    recorder: str, then: Statuses, now: Statuses, last: Mapping[int, tuple[Entry, Group]]
) -> list[tuple[Group, int, int]] | None:
    """Returns each group that has moved, with its last collective and how many are unfinished.

    `last` has each pg_id's newest entry in the dump. None where the status cannot tell.
    """
    moved = []
    for pg_id, (enqueued, completed) in now.items():
        if then.get(pg_id) != (enqueued, completed):
            entry, group = last.get(pg_id, (None, None))
            # Sends and recvs move the same counters.
            if entry is None or group is None or entry.p2p_seq:
                return None
            further = enqueued - (entry.seq if recorder in _BY_SEQUENCE else entry.op_id)
            if further < 0 or completed > enqueued:
                return None
            entered = entry.seq + further
            moved.append((group, entered, min(entered, enqueued - completed)))
    return moved
