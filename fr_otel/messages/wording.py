"""Makes the short phrases that messages are built of: ranks, ops, groups and frames."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.ops import INIT, NEW_GROUP
from fr_otel.diagnosis.stacks import users_frames, without_ours
from fr_otel.model.record import CONNECT, REPLAY, UNKNOWN_GROUP, UNKNOWN_OP, Frame, Kind, Record
from fr_otel.phases import phase_of
from fr_otel.text import group_name, members_in_words, printable, ranks_in_words, ranks_shortly
from fr_otel.wire import LANES

numbers, ranks = ranks_shortly, ranks_in_words
# Each of a large job's ranks names the same few groups.
_members = lru_cache(maxsize=64)(members_in_words)

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups the items that can be said together, in the order in which they first come."""
    found: dict[Key, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def who(indexed: IndexedJob, rank: int) -> str:
    snapshot = indexed.ranks.get(rank)
    where = [printable(snapshot.host, 80)] if snapshot and snapshot.host else []
    if snapshot and snapshot.pod and snapshot.pod != snapshot.host:
        where.append(f"pod {printable(snapshot.pod, 80)}")
    where += [f"pid {snapshot.pid}"] if snapshot and snapshot.pid else []
    return f"rank {rank}" + (f" ({', '.join(where)})" if where else "")


def who_all(indexed: IndexedJob, found: Sequence[int]) -> str:
    if len(found) == 1:
        return who(indexed, found[0])
    hosts = {host: None for rank in found if rank in indexed.ranks and (host := indexed.ranks[rank].host)}
    return ranks(found) + (f" ({printable(', '.join(hosts), 120)})" if 0 < len(hosts) <= 4 else "")


def group(indexed: IndexedJob, key: str) -> str:
    # A group's splits and replays are counted under keys of their own.
    parent, _, lane = key.rpartition(":")
    name = printable(group_name(indexed.view(key).desc, parent if lane in LANES else key), 60)
    if not indexed.knows_members(key):
        return name
    members = indexed.members(key)
    return f"{name} [{_members(members)}]"


def op(indexed: IndexedJob, record: Record) -> str:
    name = "op" if record.name == UNKNOWN_OP else printable(record.name, 60) or "an op"
    if record.op == INIT or record.group in ("", UNKNOWN_GROUP):
        return name
    if record.op == NEW_GROUP:
        return f"{name} for {group(indexed, record.group)}"
    if record.op == CONNECT:
        return f"the first op on {group(indexed, record.group)}"
    if record.op == REPLAY:
        return f"the CUDA graph replay that holds collectives of {group(indexed, record.group)}"
    if record.seq and not indexed.job.estimated:
        name += f" #{record.seq}"
    if record.kind is not Kind.COLLECTIVE and record.peer is not None:
        name += f" {'to' if record.kind is Kind.SEND else 'from'} rank {record.peer}"
    elif record.kind is not Kind.COLLECTIVE and record.peer_member is not None:
        name += f" {'to' if record.kind is Kind.SEND else 'from'} member {record.peer_member}"
    return f"{name} on {group(indexed, record.group)}"


def tensors(record: Record) -> str:
    payload = record.payload

    def some(shapes: Sequence[tuple[int, ...]]) -> str:
        shown = " ".join(str(list(shape)) for shape in shapes[:3])
        return shown + (f" and {len(shapes) - 3} more" if len(shapes) > 3 else "")

    inputs, outputs = some(payload.input_shapes), some(payload.output_shapes)
    shapes = f"{inputs} -> {outputs}" if inputs and outputs and inputs != outputs else inputs or outputs
    dtypes = (payload.input_dtypes or payload.output_dtypes)[:1]
    return printable(" ".join(filter(None, (*dtypes, shapes))), 160)


def frame(found: Frame) -> str:
    return printable(found.short) + (f" [{printable(found.phase, 20)}]" if found.phase else "")


def from_site(site: Frame | None) -> str:
    """Names the line that issued an op, to follow the op's name."""
    return f", from {frame(site)}" if site else ""


def stack(frames: Sequence[Frame], callers: int = 2) -> str:
    """Names the user's own innermost frames, and then the library call that they are in."""
    frames = without_ours(frames)
    own = users_frames(frames) or frames
    if not own:
        return ""
    text = " < ".join(map(frame, own[: callers + 1]))
    text += "" if own[0] == frames[0] else f", inside {frame(frames[0])}"
    phase = phase_of(one.function for one in frames)
    return f"{text} [{phase}]" if phase else text
