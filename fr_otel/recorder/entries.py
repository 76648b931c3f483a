"""One raw entry of a dump, in any format version, to a typed Entry.

`parse_entry` trusts the types of what torch wrote, for speed. On anything else it raises one of
MALFORMED, or passes the odd value on: a reader of files checks the types first.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from fr_otel.model.record import DurationSource, Kind, Payload
from fr_otel.scrub import scrub
from fr_otel.text import printable

MALFORMED = (TypeError, ValueError, KeyError, IndexError, AttributeError, OverflowError)

# The spellings of back ends and releases, after leading and trailing underscores are gone.
_SPELLINGS = {
    "all_reduce": "allreduce allreduce_coalesced all_reduce_coalesced",
    "all_gather": "allgather allgather_base all_gather_base all_gather_single all_gather_into_tensor "
    "all_gather_into_tensor_coalesced allgather_into_tensor_coalesced allgather_coalesced "
    "all_gather_coalesced all_gather_single_coalesced",
    "reduce_scatter": "reduce_scatter_base reduce_scatter_single reduce_scatter_tensor "
    "reduce_scatter_tensor_coalesced reduce_scatter_coalesced reduce_scatter_single_coalesced",
    "all_to_all": "alltoall alltoall_base all_to_all_single all_to_all_v_single",
    "barrier": "all_reduce_barrier",
    "broadcast": "broadcast_oop broadcast_coalesced",
    "reduce": "reduce_oop reduce_coalesced",
    "gather": "gather_single",
    "recv": "recvanysource recv_any_source",
}
_OPS = {spelling: op for op, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_P2P = re.compile(r"(send|recv)(?: (?:\d+|\?)(?:->|<-)(\d{1,9})?.*)?")

_BYTES = {
    1: "Byte Char Bool QInt8 QUInt8 Bits8",
    2: "Short Half BFloat16 UInt16 Bits16",
    4: "Int Float UInt32 QInt32 ComplexHalf",
    8: "Long Double UInt64 ComplexFloat",
    16: "ComplexDouble",
}
_ELEMENT_BYTES = {dtype: size for size, dtypes in _BYTES.items() for dtype in dtypes.split()}
# The dtype of the placeholder that a scatter or gather has for its list on every rank but the root.
_NO_TENSOR = "UNKNOWN_SCALAR"

# Back ends that stamp the end as it happens. The others notice it on a watchdog's tick.
_PROMPT_BACKENDS = ("gloo",)
# Looking a member up in its enum is slow, and `duration_of` runs for every op of a node.
_GPU, _HOST = DurationSource.GPU, DurationSource.HOST
_UPPER_BOUND, _UNKNOWN = DurationSource.UPPER_BOUND, DurationSource.UNKNOWN


class Entry(NamedTuple):
    """What differs from one op to the next comes first, as `layouts` cuts it."""

    record_id: int
    # collective_seq_id. A send or recv repeats that of the group's last collective.
    seq: int
    p2p_seq: int
    op_id: int
    start_ns: int
    # When the host noticed the end. Stable only once `retired`.
    ended_ns: int | None
    gpu_ns: int | None
    # The device's start was seen, so timing is on and `gpu_ns` is due.
    timed: bool
    # Counted by each process for itself: never compare it between ranks.
    pg_id: int
    # torch's name of the group; empty in format 1.4.
    group: str
    desc: str
    backend: str
    op: str
    kind: Kind
    # The other end of a send or recv, as a position in the group.
    peer_position: int | None
    completed: bool
    retired: bool
    timeout_s: float | None
    payload: Payload
    # The entry that ends a coalesced batch and holds the state of its members.
    closes_batch: bool = False
    coalesced: bool = False
    # `ended_ns` was stamped as it happened, whatever the back end.
    prompt: bool = False

    def duration(self) -> tuple[int | None, DurationSource]:
        return duration_of(self.start_ns, self.ended_ns, self.gpu_ns, self.backend, self.prompt)


def duration_of(
    start_ns: int, ended_ns: int | None, gpu_ns: int | None, backend: str, prompt: bool
) -> tuple[int | None, DurationSource]:
    """Returns the best duration that the recorder alone knows, and its source."""
    if gpu_ns is not None:
        return gpu_ns, _GPU
    if ended_ns is None or ended_ns < start_ns:
        return None, _UNKNOWN
    return ended_ns - start_ns, _HOST if prompt or backend in _PROMPT_BACKENDS else _UPPER_BOUND


def op_name(spelling: str) -> str:
    """Returns the one name of an op, whatever a back end calls it."""
    plain = spelling.strip("_").lower()
    return _OPS.get(plain) or printable(plain, 60) or "unknown"


@lru_cache(maxsize=4096)
def _parse_name(profiling_name: str) -> tuple[str, str, Kind, int | None, bool]:
    backend, _, spelling = profiling_name.rpartition(":")
    backend = printable(backend, 40)
    if match := _P2P.fullmatch(spelling):
        return backend, match[1], Kind(match[1]), int(match[2]) if match[2] else None, False
    op = op_name(spelling)
    # ALLGATHER_coalesced closes a batch; allreduce_coalesced is an op of its own.
    closes = spelling == "coalesced" or (spelling.endswith("_coalesced") and spelling[:-10].isupper())
    # torchcomms records a batch of sends and recvs as one op, with no peers.
    return backend, op, Kind.RECV if op in ("recv", "batch_op_issue") else Kind.COLLECTIVE, None, closes


def _size_bytes(shapes: tuple[tuple[int, ...], ...], dtypes: tuple[str, ...]) -> int | None:
    total = 0
    for shape, dtype in zip(shapes, dtypes, strict=False):
        element = 1 if dtype.startswith(("Float8", "Float4")) else _ELEMENT_BYTES.get(dtype)
        if element is None or len(shape) > 64 or not all(0 <= side < 1 << 63 for side in shape):
            return None
        total += element * math.prod(shape)
    return total if len(shapes) == len(dtypes) and total < 1 << 63 else None


@lru_cache(maxsize=4096)
def make_payload(
    input_shapes: tuple[tuple[int, ...], ...],
    output_shapes: tuple[tuple[int, ...], ...],
    input_dtypes: tuple[str, ...],
    output_dtypes: tuple[str, ...],
) -> Payload:
    if _NO_TENSOR in input_dtypes:
        input_shapes = input_dtypes = ()
    if _NO_TENSOR in output_dtypes:
        output_shapes = output_dtypes = ()
    sizes = _size_bytes(input_shapes, input_dtypes), _size_bytes(output_shapes, output_dtypes)
    size = None if sizes[0] is None or sizes[1] is None else max(sizes[0], sizes[1])
    return Payload(input_shapes, output_shapes, input_dtypes, output_dtypes, size)


def _shapes(sizes: Any) -> tuple[tuple[int, ...], ...]:
    if not sizes:
        return ()
    return (tuple(sizes[0]),) if len(sizes) == 1 else tuple(map(tuple, sizes))


def timings(
    started_ns: int | None, ended_ns: int | None, duration_ms: float | None
) -> tuple[int | None, int | None, bool]:
    """Returns an entry's `ended_ns`, `gpu_ns` and `timed`."""
    return (
        # JSON writes 0 where pickle writes None.
        ended_ns or None,
        None if duration_ms is None or duration_ms < 0 else int(duration_ms * 1e6),
        # From 2.16 the start gets the end's stamp, with or without timing.
        bool(started_ns) and started_ns != ended_ns,
    )


_scrub_once = lru_cache(maxsize=4096)(scrub)


def parse_entry(raw: Mapping[str, Any]) -> Entry:
    get = raw.get
    backend, op, kind, peer, closes = _parse_name(get("profiling_name") or "")
    group, desc = get("process_group") or ("", "")
    timeout_ms, seq = get("timeout_ms"), get("collective_seq_id")
    fields = (
        raw["record_id"],
        get("seq_id", 0) if seq is None else seq,
        get("p2p_seq_id", 0),
        get("op_id", 0),
        get("time_created_ns") or 0,
        *timings(get("time_discovered_started_ns"), get("time_discovered_completed_ns"), get("duration_ms")),
        get("pg_id", 0),
        group,
        _scrub_once(desc) if type(desc) is str else desc,
        backend,
        op,
        kind,
        peer,
        get("state") == "completed",
        get("retired", False),
        timeout_ms / 1000 if timeout_ms else None,
        make_payload(
            _shapes(get("input_sizes")),
            _shapes(get("output_sizes")),
            tuple(get("input_dtypes") or ()),
            tuple(get("output_dtypes") or ()),
        ),
        closes,
        False,
        False,
    )
    # Half the cost of Entry's own constructor, for every op of a node.
    return tuple.__new__(Entry, fields)


def parse_torchcomms_entry(raw: Mapping[str, Any]) -> Entry:
    return of_torchcomms(parse_entry(raw))


def of_torchcomms(entry: Entry) -> Entry:
    """Mends an entry of torchcomms, whose timeout is a constant and whose duration may be the host's."""
    ended_ns = entry.ended_ns if entry.gpu_ns is None else entry.start_ns + entry.gpu_ns
    return entry._replace(ended_ns=ended_ns, gpu_ns=None, timed=False, timeout_s=None, prompt=True)
