"""A rank's ops added up step by step: how long it worked, waited, loaded data and collected garbage."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from fr_otel.model.pace import Basis, Steps, Transfer
from fr_otel.model.record import Frame, Kind, Record
from fr_otel.model.step_time import OpTime, StepTime
from fr_otel.recorder.passes import ALL_WAIT, LastOp, find_last_op
from fr_otel.wire import PAUSE_DRY, PAUSE_GC

# The latest steps are all kept. Nodes report at different moments, so that short steps would have none in
# common; a sample therefore reaches this far back.
_LATEST, _SAMPLED, _REACH_US = 32, 32, 30_000_000
# The first steps compile, connect and fill caches.
_WARM_UP = 2
_TRANSFER_STEPS = 8
_MOST_KINDS, _TRANSFERS_SHOWN = 64, 6
_MOST_GAPS, _MOST_LINES = 4096, 256
# Where steps are not known, the loop is sought in this many ops, then in twice as many, up to the limit.
_FIRST_SEARCH, _LAST_SEARCH = 16, 4096

_Kind = tuple[str, str, int | None, int | None]
# The line that issued an op, and how long its rank waited in it.
_Share = tuple[Frame | None, int]
# From when until when the rank worked before an op.
_Gap = tuple[int, int]
_Op = tuple[Record, int, Basis, _Gap, int, _Share]
# It is given a step's number, whether that only counts passes through the loop, and its time.
OnStep = Callable[[int, bool, StepTime], None]
_COLLECTIVE, _ARRIVAL, _HOST = Kind.COLLECTIVE, Basis.ARRIVAL, Basis.HOST


class _Row(NamedTuple):
    number: int
    elapsed_us: int
    waited_us: int
    opening_us: int
    input_us: int
    gc_us: int
    closing_us: int
    host_us: int
    ops: int
    jitter_us: int
    dry: bool


def rarity(number: int) -> int:
    """Returns n or more for one step in 2**n, scrambled so that it is not in time with the job."""
    mixed = number * 0x9E3779B97F4A7C15 % 2**64
    mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64
    return 64 - mixed.bit_length()


class StepLog:
    """Holds the step in progress and the rows of earlier ones. Its rank's PaceTracker gives it each op."""

    def __init__(self, on_step: OnStep | None = None) -> None:
        self._on_step = on_step
        # When each began, how long it took, and what for.
        self._pauses: deque[tuple[int, int, int]] = deque(maxlen=4096)
        # For steps with timed marks, as the GPU saw them: the whole, the loader's part, and the host's.
        self._timed: dict[int, tuple[int, int, int]] = {}
        self._unnumbered: list[_Op] | None = []
        self._search_at = _FIRST_SEARCH
        self._last_op: LastOp | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._latest: deque[_Row] = deque()
        self._sampled: list[_Row] = []
        self._rarity = self._closed = self._microbatches = 0
        self._basis = Basis.HOST
        # For each kind of op: its number in a step, its shortest in each of the latest steps, and the best.
        self._transfers: dict[_Kind, tuple[int, deque[int], tuple[int, int]]] = {}
        self._earlier_gaps: list[int] = []
        self._pass: int | None = None
        self._open(None, 0, whole=False)

    def _open(self, number: int | None, began_ns: int, whole: bool) -> None:
        self._number, self._began_ns, self._whole = number, began_ns, whole
        self._waited_ns = self._ops = self._untimed = self._issued_ns = self._closing_ns = self._bytes = 0
        self._after_message = False
        self._gaps: list[int] = []
        self._kinds: dict[_Kind, list[int]] = {}
        self._row_basis = self._op_basis = _ARRIVAL
        self._first_op_ns = 0
        # The waits by group, op and line, and the entry of the last op.
        self._lines: dict[tuple[str, str, Frame | None], list[int]] = {}
        self._last_line = [0]

    def add_pauses(self, rows: Iterable[Sequence[Any]]) -> None:
        self._pauses.extend((int(at), max(0, int(took)), int(kind)) for at, took, kind in rows)

    def add_timed_steps(self, rows: Iterable[Sequence[Any]]) -> None:
        for number, elapsed_ns, input_ns, host_ns in rows:
            self._timed[int(number)] = int(elapsed_ns), int(input_ns), int(host_ns)
            if len(self._timed) > 1024:
                del self._timed[next(iter(self._timed))]

    def add(
        self, record: Record, group_size: int, basis: Basis, gap: _Gap, wait_ns: int, share: _Share
    ) -> None:
        if record.step is not None:
            if self._last_op or self._unnumbered:
                self._last_op = self._unnumbered = None
                self._start_over()
            self._add(record.step, record, basis, gap, wait_ns, share)
            return
        if self._last_op:
            self._add(self._pass, record, basis, gap, wait_ns, share)
            self._pass = self._last_op.pass_after(record) or self._pass
        if self._unnumbered is not None:
            self._unnumbered.append((record, group_size, basis, gap, wait_ns, share))
            if len(self._unnumbered) >= self._search_at:
                self._search(self._unnumbered)

    def _search(self, ops: list[_Op]) -> None:
        found = find_last_op([op[0] for op in ops], {op[0].group: op[1] for op in ops})
        if found and found != self._last_op:
            self._last_op, self._unnumbered = found, None
            self._start_over()
            for op in ops:
                self.add(*op)
        self._search_at = min(2 * len(ops), _LAST_SEARCH)
        self._unnumbered = ops if len(ops) < _LAST_SEARCH else None if self._last_op else []

    def _add(
        self, number: int | None, record: Record, basis: Basis, gap: _Gap, wait_ns: int, share: _Share
    ) -> None:
        from_ns, until_ns = gap
        # An op that ends late is heard of after those of the next step.
        start_ns = record.start_ns
        if start_ns >= self._issued_ns or start_ns < self._issued_ns - 60_000_000_000:
            if number != self._number:
                follows = self._op_basis is basis
                self._close(from_ns if follows else 0, start_ns)
                self._open(number, from_ns if follows else 0, whole=self._number is not None)
                self._first_op_ns = start_ns
            self._issued_ns = start_ns
        self._ops += 1
        self._op_basis = basis
        if basis is _ARRIVAL:
            self._untimed += 1
            return
        if basis is not _HOST or self._row_basis is _ARRIVAL:
            self._row_basis = basis
        self._waited_ns += wait_ns
        if self._on_step:
            self._add_to_its_line(record, basis, wait_ns, share)
        gap_ns = until_ns - from_ns if until_ns > from_ns else 0
        if len(self._gaps) < _MOST_GAPS:
            self._gaps.append(gap_ns)
        is_message = record.kind is not _COLLECTIVE
        if self._after_message:
            self._closing_ns = 0 if is_message else gap_ns
        self._after_message = is_message
        kind = record.group, record.op, record.payload.size_bytes, record.peer
        self._bytes += record.payload.size_bytes or 0
        duration_ns = record.duration_ns or 0
        if seen := self._kinds.get(kind):
            seen[0] += 1
            if duration_ns < seen[1]:
                seen[1] = duration_ns
        elif len(self._kinds) < _MOST_KINDS:
            self._kinds[kind] = [1, duration_ns]

    def _add_to_its_line(self, record: Record, basis: Basis, added_ns: int, share: _Share) -> None:
        site, wait_ns = share
        if added_ns < wait_ns:
            # This op shows that the rank did not wait for the send before it.
            self._last_line[0] -= wait_ns - added_ns
        if basis is Basis.GPU and record.op == "all_to_all":
            wait_ns = record.duration_ns or 0
        key = record.group, record.called or record.op, site
        if key not in self._lines and len(self._lines) >= _MOST_LINES:
            key = *key[:2], None
        self._last_line = self._lines.setdefault(key, [0])
        self._last_line[0] += wait_ns

    def _pass_on(self, number: int, elapsed_ns: int, input_ns: int | None) -> None:
        if self._on_step and elapsed_ns > 0:
            ops = tuple(
                OpTime(group, op, site.short if site else "", max(0, waited_ns) / 1e9)
                for (group, op, site), (waited_ns,) in self._lines.items()
            )
            seconds = elapsed_ns / 1e9
            step = (
                StepTime(seconds) if input_ns is None else StepTime(seconds, input_ns / 1e9, ops, self._bytes)
            )
            self._on_step(number, self._last_op is not None, step)

    def _close(self, ended_ns: int, next_op_ns: int) -> None:
        number, basis, gaps = self._number, self._row_basis, self._gaps
        # On a GPU the step's ops end after the host has gone on to the next.
        until_ns = ended_ns if basis is Basis.HOST and ended_ns else min(self._issued_ns, next_op_ns)
        paused_ns, dry = [0, 0], False
        while self._pauses and self._pauses[0][0] + self._pauses[0][1] // 2 < until_ns:
            _, took_ns, kind = self._pauses.popleft()
            paused_ns[kind == PAUSE_GC] += took_ns
            dry |= kind == PAUSE_DRY
        self._closed += 1
        if number is None or not self._whole or self._closed <= _WARM_UP:
            return
        # A wait that is not measured would pass for work.
        if 10 * self._untimed > self._ops:
            self._pass_on(number, next_op_ns - self._first_op_ns, None)
            return
        elapsed_ns = ended_ns - self._began_ns if ended_ns and self._began_ns else 0
        input_ns, gc_ns = paused_ns
        host_ns = 0
        if basis is Basis.MARKS and number in self._timed and not self._last_op:
            elapsed_ns, input_ns, host_ns = self._timed.pop(number)
            gaps[0] = 0
        if elapsed_ns < 1000:
            return
        self._pass_on(number, elapsed_ns, input_ns)
        if basis is not self._basis or (self._latest and number <= self._latest[-1].number):
            self._latest, self._sampled, self._transfers, self._basis = deque(), [], {}, basis
        alike = len(gaps) == len(self._earlier_gaps)
        jitter_ns = sum(map(abs, map(int.__sub__, gaps, self._earlier_gaps))) if alike else 0
        self._earlier_gaps = gaps
        times = elapsed_ns, max(0, self._waited_ns), gaps[0], input_ns, gc_ns, self._closing_ns, host_ns
        self._keep(_Row._make((number, *(ns // 1000 for ns in times), self._ops, jitter_ns // 1000, dry)))
        self._note_transfers()

    def _keep(self, row: _Row) -> None:
        self._latest.append(row)
        if len(self._latest) > _LATEST and rarity((old := self._latest.popleft()).number) >= self._rarity:
            self._sampled.append(old)
            del self._sampled[:-_SAMPLED]
            step_us = median_low(row.elapsed_us for row in self._latest)
            # With marks only some steps have a row.
            apart = min((row.number - old.number) // _LATEST, 16)
            self._rarity = (_REACH_US // (_SAMPLED * step_us * apart)).bit_length()

    def _note_transfers(self) -> None:
        earlier, self._transfers, self._microbatches = self._transfers, {}, 0
        messages: dict[tuple[str, int], int] = {}
        for kind, (count, shortest_ns) in self._kinds.items():
            _, op, _, peer = kind
            if peer is not None:
                messages[op, peer] = messages.get((op, peer), 0) + count
            elif op not in ALL_WAIT:
                continue
            _, recent, best = earlier.get(kind) or (0, deque(maxlen=_TRANSFER_STEPS), (2**62, 0))
            recent.append(shortest_ns // 1000)
            if len(recent) == _TRANSFER_STEPS and (now_us := min(recent)) < best[0]:
                steps = [self._latest[-n].elapsed_us for n in range(1, _TRANSFER_STEPS + 1)]
                best = now_us, median_low(steps)
            self._transfers[kind] = count, recent, best
        self._microbatches = max(messages.values(), default=0)

    def summary(self) -> Steps | None:
        if not self._latest:
            return None
        # A step with fewer ops than the others has lost records.
        fewest = 0.8 * median_low(row.ops for row in self._latest)
        rows = [row for row in (*self._sampled, *self._latest) if row.ops >= fewest]
        numbers, elapsed, waited, *parts, _, jitters, dry = zip(*rows, strict=True)
        opening, loading, gc, closing, host = (column if any(column) else () for column in parts)
        transfers = [
            Transfer(*kind, count, min(recent), *best)
            for kind, (count, recent, best) in self._transfers.items()
            if best[1]
        ]
        transfers.sort(key=lambda transfer: -transfer.now_us * transfer.per_step)
        return Steps(
            self._basis,
            numbers,
            elapsed,
            waited,
            opening,
            loading,
            gc,
            closing,
            host,
            median_low(jitters),
            self._microbatches,
            tuple(transfers[:_TRANSFERS_SHOWN]),
            self._last_op is not None,
            sum(dry),
        )
