"""Loading only the part of a pickled ring that is new. Each dump repeats up to 2,000 entries of the last."""

import pickle
import re
import struct
from typing import Any

from fr_otel.model.errors import InputError
from fr_otel.recorder import untrusted

# torch writes each string once, and refers to it from then on. These first entries define nearly all.
_HEAD = 96
# In the first entry: the reference by which the others name their id, and its own id.
_DEFINITION = re.compile(rb"record_idq(.)(?:K(.)|M(..)|J(....))", re.S)


def _number(value: int) -> bytes:
    """As torch's pickler writes it."""
    if value < 1 << 8:
        return pickle.BININT1 + bytes([value])
    return (
        pickle.BININT2 + struct.pack("<H", value)
        if value < 1 << 16
        else pickle.BININT + struct.pack("<i", value)
    )


def decode_from(data: bytes, record_id: int) -> dict[str, Any] | None:
    """The dump with only the entries from `record_id` on. None where that cannot be done, or saves little."""
    found = _DEFINITION.search(data)
    if found is None or record_id >= 1 << 31:
        return None
    cut_id = int.from_bytes(found[2] or found[3] or found[4], "little") + _HEAD
    if record_id < cut_id + _HEAD:
        return None
    cut, resume = (data.find(b"u}(h" + found[1] + _number(number)) for number in (cut_id, record_id))
    if not 0 < cut < resume:
        return None
    try:
        top = untrusted.decode(data[:cut] + data[resume:])
        entries = untrusted.entries(top)[_HEAD:]
    except InputError:
        return None  # The tail refers to a string that the middle defined.
    return {**top, "entries": entries} if entries and entries[0].get("record_id") == record_id else None
