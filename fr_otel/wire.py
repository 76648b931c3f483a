"""The messages between a hook and its agent.

A frame is two lengths, a JSON object with a `type`, and optional raw bytes. Both ends always run the same
release, so this is no public format. Fields that end in `_at` are readings of the host's monotonic clock
in seconds; those that end in `_ns` are wall-clock instants or durations.

From the hook:
    attach     comes with the descriptor of the memory that holds the rank's last op; before `hello`
    hello      who the rank is; first on every connection
    identity   the run and attempt that the ranks agreed on
    news       groups, steps, call sites, backward passes, graph captures, failures, the probe's stamps and
               ops; its raw bytes are calls
    report     a heartbeat, with what changed in the rank's state: counters, the stack, open ops that have
               no entry, lanes, marks, since when its GPU has been behind, and the groups that torch's
               watchdog has given up
    dump       one recorder's ring, as torch pickled it
    stacks     the same with each op's stack, and FSDP's modules; when asked, and after an exception
    answer     to an `ask`
    bye        the rank leaves the attempt
From the agent:
    refresh    dump now
    stacks     send the rings with their stacks
    ask        something that `fr-otel inspect` wants
    ptracer    the agent's pid, which the rank is to allow to read it
    named      the run and attempt that have gone out before the ranks have agreed, for them to keep
    dismissed  the agent was started before init_process_group, and is not the node's after all
    ack        the rank need not wait any longer
"""

import json
import re
import struct
from typing import Any

Message = dict[str, Any]

# A call that issued an op: the wall clock before and after it, and its site.
CALL = struct.Struct("qqq")
# In place of a backward pass's site: it ends.
NO_BACKWARD = -2

# The last op's memory: a state (0 while nothing is known); the op's number (0 if unknown), its start on the
# monotonic clock, its site and its elements (-1 if unknown); then a line: its group's key, name and dtype.
# The two lists of an all_to_all's splits may follow it.
LAST_OP = struct.Struct("Bqqqq255p")
IN_AN_OP, BETWEEN_OPS, DESTROYED = 1, 2, 3

# The reason of a bye from a process that has not reached init_process_group, and is no rank of this agent's.
WITHDRAW = "withdraw"

# A lane counts collectives of a group that the recorder does not number: its splits, or those in replays.
LANES = SPLIT_LANE, GRAPH_LANE = "split", "graph"
# Why the training thread paused: for a batch, for garbage, or for the last batch that workers had ready.
PAUSE_LOADING, PAUSE_GC, PAUSE_DRY = range(3)
# In place of an open op's name: the host is blocked in launching the group's last batch of sends and recvs.
BATCH = "batch"

# The recorder whose entries count differently.
TORCHCOMMS = "torchcomms"

# The most that leaving may add to a rank's run time, while its hook waits for the agent.
EXIT_BUDGET_S = 2.5

# How long a profile waits for the training thread to come out of the call that it is in.
PROFILE_START_S = 8.0

_HEADER = struct.Struct("!II")
_MOST_JSON = 64 << 20
_MOST_BLOB = 512 << 20
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_AS_COMMAS = bytes.maketrans(b":[- \t\r\n", b",,,,,,,")
_NEAR_THE_LIMIT = re.compile(rb",9\d{18}")


class WireError(ValueError):
    """The other end does not speak this protocol."""


def encode(message: Message, blob: bytes = b"") -> bytes:
    text = _to_json(message).encode()
    return b"".join((_HEADER.pack(len(text), len(blob)), text, blob))


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _in_range(number: int | float) -> int | float:
    return number if abs(number) < 1 << 63 else 0


def _may_be_huge(text: bytearray) -> bool:
    """Whether the JSON may hold a huge number. This is several times as fast as one regular expression."""
    shape = text.translate(_AS_ZEROS)
    return b"0" * 20 in shape or b"0e" in shape or bool(_NEAR_THE_LIMIT.search(text.translate(_AS_COMMAS)))


def _parse(text: bytearray) -> Any:
    """Parses JSON, and refuses a number that needs more than 64 bits.

    Checking each is slow, and seldom called for.
    """
    if not _may_be_huge(text):
        return json.loads(text, parse_constant=_refuse)
    return json.loads(
        text,
        parse_constant=_refuse,
        parse_int=lambda digits: _in_range(int(digits)),
        parse_float=lambda digits: _in_range(float(digits)),
    )


class Decoder:
    """Cuts a stream into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Message, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= _HEADER.size:
            text_size, blob_size = _HEADER.unpack_from(buffer)
            if text_size > _MOST_JSON or blob_size > _MOST_BLOB:
                raise WireError("a frame is too large")
            split = _HEADER.size + text_size
            if len(buffer) < split + blob_size:
                break
            try:
                message = _parse(buffer[_HEADER.size : split])
            except (ValueError, RecursionError) as error:
                raise WireError("a frame is not JSON") from error
            if not isinstance(message, dict) or not isinstance(message.get("type"), str):
                raise WireError("a frame has no type")
            frames.append((message, bytes(buffer[split : split + blob_size])))
            del buffer[: split + blob_size]
        return frames
