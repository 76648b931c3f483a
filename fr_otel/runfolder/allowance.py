"""How much memory stored values may take once they are read. A few bytes can stand for gigabytes."""

import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fr_otel.text import parse_rank_ranges

_ALWAYS = 128 << 20
# Real files take up to about 200 times their packed size.
_FOR_EACH_BYTE = 512
# What Python needs for each of these in JSON, and for the record or tuple that is made of it.
_COSTS = ((b"{", 320), (b"[", 120), (b",", 48))
_RANK_COST = 40
_ASTRAL = re.compile(rb"\\u[dD]")

_MOST_SHARED_BYTES = 64 << 20
# What a decoded value takes, for each byte that it has when marshalled.
_DECODED_COST = 16

T = TypeVar("T")


class _Decoded:
    """Holds values that were decoded before, by what they were decoded from. Any reading may add to it."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}
        self._size = 0

    def add(self, key: Hashable, value: T, size: int) -> T:
        if self._size > _MOST_SHARED_BYTES:
            self.values, self._size = {}, 0
        self.values[key] = value
        self._size += size
        return value


_decoded = _Decoded()


class Allowance:
    """The bytes that are left to the files of one reading. Each adds to them, by its packed size."""

    def __init__(self) -> None:
        self.left = self._granted = _ALWAYS
        self._ranges: dict[str, tuple[int, ...]] = {}
        self._ranks_given = 0

    def grant(self, packed: int, most: int) -> None:
        self.left = self._granted = min(self.left + _FOR_EACH_BYTE * packed, most)

    def spend(self, size: int) -> None:
        if size > self.left:
            raise ValueError(f"it would take more than the limit of {self._granted >> 20:,} MiB of memory")
        self.left -= size

    def spend_on_json(self, text: bytes) -> None:
        # The bytes, the text that they decode to, and the strings that are cut from it.
        width = 1 if text.isascii() and not _ASTRAL.search(text) else 4
        self.spend(len(text) * (1 + 2 * width) + sum(cost * text.count(mark) for mark, cost in _COSTS))

    def ranks(self, ranges: str) -> tuple[int, ...]:
        """Returns the ranks in these ranges. All nodes list the same groups, so equal ones share a tuple."""
        if ranges not in self._ranges:
            if (ranks := _decoded.values.get(ranges)) is None:
                ranks = parse_rank_ranges(ranges)
                _decoded.add(ranges, ranks, _RANK_COST * len(ranks) + len(ranges))
            self.spend(_RANK_COST * len(ranks))
            self._ranges[ranges] = ranks
        self._ranks_given += len(self._ranges[ranges])
        return self._ranges[ranges]

    def shared(self, key: tuple[object, bytes], decode: Callable[[], T]) -> T:
        """Returns the value of that type and those bytes, and decodes it only the first time."""
        value: T | None = _decoded.values.get(key)
        if value is None:
            given, value = self._ranks_given, decode()
            _decoded.add(key, value, _DECODED_COST * len(key[1]) + _RANK_COST * (self._ranks_given - given))
        return value
