"""Trace and span IDs, and sampling. Every rank derives the same ones by hashing, so none need be sent."""

import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from fr_otel.model.record import Kind, Record
from fr_otel.sampling import FIRST_OF_OTHERS, FIRST_OPS, first_traced, is_traced
from fr_otel.text import REMAKE

# By default a job's first steps are all traced, and then a sample.
_FIRST_STEPS = 100
_LATER_RATIO = 0.01
# A node also traces this many early ops that no other node has a part in.
_FIRST_LOCAL_OPS = 1000
# Every op of a job that keeps remaking its default group is among the first of its group.
_FIRST_WORLDS = 20
_REMADE = re.compile(rf"{REMAKE}(\d{{1,18}})")
# OpenTelemetry's consistent sampling reads the last 7 bytes of a trace ID as a random number.
_RANDOM_RANGE = 1 << 56


class OpKey(NamedTuple):
    """The same on every rank that takes part in an op, and on no other op of the attempt."""

    group: str
    seq: int
    # For a send and its recv: (source, destination, tag). For an op that cannot be joined: (rank, start).
    channel: tuple[int, ...] = ()


def op_key(rank: int, record: Record, group_ranks: Sequence[int] | None) -> tuple[OpKey, Sequence[int]]:
    """The key of an op, and the ranks that take part."""
    if record.kind is Kind.COLLECTIVE:
        if group_ranks and (record.seq or record.op == "new_group"):
            # Half the cost of OpKey's own constructor, for every op of a node.
            return tuple.__new__(OpKey, (record.group, record.seq, ())), group_ranks
    elif record.seq and (peer := record.peer_member if record.peer is None else record.peer) is not None:
        ends = (rank, peer) if record.kind is Kind.SEND else (peer, rank)
        return OpKey(record.group, record.seq, (*ends, record.tag)), ends
    return OpKey(record.group, record.seq, (rank, record.start_ns)), (rank,)


class Ids:
    """Holds what is left of the node's budget for ops of its own. Its tracer spends that."""

    def __init__(self, run: str, attempt: str, ratio: float | None) -> None:
        self._local_left = _FIRST_LOCAL_OPS
        self._seed = blake2b(ascii((run, attempt)).encode(), digest_size=16)
        self._ratio = ratio

    def _hash(self, text: str) -> int:
        digest = self._seed.copy()
        digest.update(text.encode(errors="backslashreplace"))
        return int.from_bytes(digest.digest(), "big") or 1

    def trace(self, key: OpKey) -> int:
        return self._hash(f"op {key.seq} {key.channel} {key.group}")

    def attempt_trace(self) -> int:
        return self._hash("attempt")

    def step_trace(self, step: int, block: int) -> int:
        return self._hash(f"step {step} {block}")

    def samples_op(self, key: OpKey, is_local: bool) -> bool:
        """Whether the op is traced.

        `is_local` says that all who take part are on this node, so that no other node needs to make the same
        choice.
        """
        remade = _REMADE.search(key.group)
        if self._ratio is not None or key.seq <= 0 or (remade and int(remade[1]) > _FIRST_WORLDS):
            return self._is_drawn(self.trace(key))
        if key.channel:
            # Each tag counts from 1, and a job may use a new one for every message.
            is_early = key.channel[-1] == 0 and key.seq <= min(FIRST_OF_OTHERS, first_traced(key.group))
            if is_early or self._is_drawn(self.trace(key)):
                return True
        elif is_traced(key.group, key.seq):
            return True
        if is_local and self._local_left and key.seq <= FIRST_OPS:
            self._local_left -= 1
            return True
        return False

    def samples_step(self, step: int) -> bool:
        return (self._ratio is None and step <= _FIRST_STEPS) or self._is_drawn(self.step_trace(step, 0))

    def _is_drawn(self, trace_id: int) -> bool:
        ratio = _LATER_RATIO if self._ratio is None else self._ratio
        return trace_id % _RANDOM_RANGE >= (1 - ratio) * _RANDOM_RANGE


class SharedIds(Ids):
    """For one shared group. Each world has a key of its own for it, so none may bear on an ID or a choice."""

    def trace(self, key: OpKey) -> int:
        return super().trace(key._replace(group=""))

    def samples_op(self, key: OpKey, is_local: bool) -> bool:
        # The default group's name, since between replicas this group has its place.
        return super().samples_op(key._replace(group="0"), False)


def span_id(trace_id: int, *role: object) -> int:
    digest = blake2b(f"{trace_id} {role!a}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") or 1
