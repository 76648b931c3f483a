"""Keeps a few of a rank's finished ops with their lines, chosen so that other ranks keep the same ones."""

from collections import deque
from collections.abc import Iterable

from fr_otel.model.history import LineSamples
from fr_otel.model.record import Frame, Kind, Record, Status

_FIRST_OF_A_LINE = 4
_MOST_LINES = 24
_MOST_GROUPS = 8
# In each window of time, the ops whose numbers have the lowest hashes are kept.
_WINDOW_NS = 4 * 10**9
_IN_A_WINDOW = 8
_LATEST = 64
_SHORTCUTS = 4
_NO_LIMIT = 1 << 32


class _Group:
    """Holds the samples of one group. A sample is an op's number, and the position of its line."""

    def __init__(self) -> None:
        self.lines: dict[Frame, int] = {}
        self._counts: list[int] = []
        self._firsts: list[tuple[int, int]] = []
        self._latest: deque[tuple[int, int]] = deque(maxlen=_LATEST)
        # The present window: its number, its samples by their hashes, and the hash that a new one must beat.
        self._window, self._limit = 0, _NO_LIMIT
        self._lowest: dict[int, tuple[int, int]] = {}
        # The last op, and each line that has directly followed another.
        self._last = (0, 0)
        self._follows: set[tuple[int, int]] = set()
        self._shortcuts: deque[int] = deque(maxlen=_SHORTCUTS)

    def add(self, seq: int, site: Frame, start_ns: int) -> None:
        if (line := self.lines.get(site)) is None:
            if len(self.lines) == _MOST_LINES:
                return
            line = self.lines[site] = len(self.lines)
            self._counts.append(0)
        sample, (last_seq, last_line) = (seq, line), self._last
        self._last = sample
        is_known = self._counts[line] >= _FIRST_OF_A_LINE
        if last_seq + 1 == seq and (last_line, line) not in self._follows:
            self._follows.add((last_line, line))
            self._shortcuts.extend([seq] * is_known)
        if not is_known:
            self._counts[line] += 1
            self._firsts.append(sample)
        if (window := start_ns // _WINDOW_NS) != self._window:
            self._latest.extend(sorted(self._lowest.values()))
            self._window, self._limit, self._lowest = window, _NO_LIMIT, {}
        # Squared, so that the chosen ops fall evenly on the lines of a step of any length.
        if (hashed := (seq * seq * 2654435761 >> 7) % _NO_LIMIT) < self._limit:
            self._lowest[hashed] = sample
            if len(self._lowest) > _IN_A_WINDOW:
                self._limit = max(self._lowest)
                del self._lowest[self._limit]

    def samples(self, key: str) -> LineSamples:
        ops = sorted({*self._firsts, *self._latest, *self._lowest.values()})
        return LineSamples(key, tuple(self.lines), tuple(ops), tuple(self._shortcuts))


class LineSampler:
    """Holds the samples of a rank's most recently used groups. Its records feed it."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._samples: tuple[LineSamples, ...] | None = ()

    def add(self, records: Iterable[Record]) -> None:
        used: dict[str, _Group] = {}
        for record in records:
            if record.site and record.kind is Kind.COLLECTIVE and record.status is Status.DONE and record.seq:
                if (group := used.get(record.group)) is None:
                    group = used[record.group] = self._groups.pop(record.group, _Group())
                group.add(record.seq, record.site, record.start_ns)
        if used:
            self._groups, self._samples = dict([*self._groups.items(), *used.items()][-_MOST_GROUPS:]), None

    @property
    def samples(self) -> tuple[LineSamples, ...]:
        """Returns the samples of each group, unless all of its ops come from one line."""
        if self._samples is None:
            self._samples = tuple(g.samples(key) for key, g in self._groups.items() if len(g.lines) > 1)
        return self._samples
