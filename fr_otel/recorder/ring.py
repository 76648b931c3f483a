"""Follows one recorder's ring from dump to dump, and ends each of its entries exactly once."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from fr_otel.model.record import UNKNOWN_OP, DurationSource, Kind, Record, Stage, Status
from fr_otel.recorder import tail, untrusted
from fr_otel.recorder.counts import Counts, Statuses, since_dump
from fr_otel.recorder.cursor import Cursor
from fr_otel.recorder.entries import Entry, parse_entry, parse_torchcomms_entry
from fr_otel.recorder.groups import Group
from fr_otel.recorder.ledger import Ledger
from fr_otel.recorder.records import BY_ENTRY, record_of
from fr_otel.wire import TORCHCOMMS

# How long a retired entry waits for its duration, which the probe or NCCL's watchdog gives a moment later.
_DURATION_WAIT_S = 3.0
_MOST_OPEN = 4096
_OPEN_SHOWN = 256

NO_GROUP = Group("", "", "")
_COLLECTIVE, _DONE = Kind.COLLECTIVE, Status.DONE


@dataclass(slots=True)
class _Unsettled:
    entry: Entry
    group: Group
    seq: int
    # Monotonic, so that ages survive a step of the wall clock.
    start_at: float
    seen_open_at: float | None = None
    seen_retired_at: float | None = None


class Ring:
    """Holds how far the ring has been read, and the entries that have yet to end. Its OpLog feeds it."""

    def __init__(self, recorder: str, log: Ledger) -> None:
        self.cursor = Cursor()
        self.unsettled: dict[int, _Unsettled] = {}
        self.read_at: float | None = None
        self.read_ns = 0
        # For each pg_id, its newest entry; and what the status has shown beyond that.
        self.last: dict[int, tuple[Entry, Group]] = {}
        self.beyond = Counts()
        # From and until when the status has shown an unfinished op that it cannot place; and that status.
        self.unplaced: tuple[float, float, Statuses] | None = None
        self._recorder = recorder
        self._stamped = False
        self._log = log

    def absorb_status(self, then: Statuses, now: Statuses, since_at: float, at: float, at_ns: int) -> bool:
        """Takes a status that is newer than the last dump, of a hook that is silent since `since_at`.

        Returns whether the two together tell all.
        """
        moved = since_dump(self._recorder, then, now, self.last)
        for group, entered, unfinished in moved or ():
            own = [held for held in self.unsettled.values() if held.group is group]
            for held in own:
                if held.seq <= entered - unfinished:
                    held.entry = held.entry._replace(completed=True)
            known = any(held.seq > entered - unfinished for held in own)
            self.beyond.note(group, entered, 0 if known else unfinished, at, at_ns)
        if moved is not None:
            self.read_at = at
        waits = moved is None and any(now[pg] != then.get(pg) and now[pg][0] != now[pg][1] for pg in now)
        if self.unplaced:
            since_at = self.unplaced[0] if self.unplaced[2] == now else at
        self.unplaced = (since_at, at, now) if waits else None
        return moved is not None

    def decode(self, data: bytes) -> tuple[dict[str, Any], list[Entry]]:
        """Returns a dump's top level, and those of its entries that `absorb` still has a use for."""
        wanted = self.cursor.oldest_wanted(self.unsettled)
        if (found := tail.decode_from(data, wanted)) and self.cursor.continues(found[1]):
            return found
        top = untrusted.decode(data)
        raw = untrusted.entries(top)
        parse = parse_torchcomms_entry if self._recorder == TORCHCOMMS else parse_entry
        entries = [parse(entry) for entry in raw if entry["record_id"] >= wanted]
        return top, entries if entries and self.cursor.continues(entries) else list(map(parse, raw))

    def absorb(self, entries: Sequence[Entry], taken_at: float, taken_ns: int, stamped: bool) -> bool:
        """Takes a full dump, and returns whether it had news. If `stamped`, the probe times its ops."""
        if self.read_at is not None and taken_at < self.read_at:
            return False
        self.beyond.clear()
        self.unplaced, self._stamped = None, stamped
        world = self._log.groups.world
        self.last = {pg: last for pg, last in self.last.items() if last[1].world >= world - 1}
        if len(self.last) > _MOST_OPEN:
            self.last.clear()
        advance = self.cursor.advance(entries, self.unsettled)
        self._log.lost += advance.lost
        self._log.overrun |= advance.lost > 0
        if advance.reset:
            self._log.lost += len(self.unsettled)
            self.unsettled.clear()
        first_dump = self.read_at is None
        if first_dump and entries and entries[0].record_id and entries[0].start_ns >= self._log.since_ns:
            self._log.groups.forget_pairing()
        if advance.lost or advance.reset:
            self._log.groups.forget_pairing()
        before = len(self._log.ended), len(self.unsettled)
        first_new = bisect_left(advance.entries, advance.first_new_id, key=attrgetter("record_id"))
        for entry in advance.entries[:first_new]:
            if held := self.unsettled.get(entry.record_id):
                held.entry = entry
        new = advance.entries[first_new:]
        if first_dump:
            new = [entry for entry in new if entry.start_ns >= self._log.since_ns]
        # An entry cannot be older than the last dump, which lacked it, whatever the wall clock did.
        earliest_at = -1e9 if self.read_at is None else self.read_at - 0.1
        for entry, group, seq in self._take_new(new, stamped, self._recorder == TORCHCOMMS):
            start_at = min(taken_at, max(earliest_at, taken_at - (taken_ns - entry.start_ns) / 1e9))
            self.unsettled[entry.record_id] = _Unsettled(entry, group, seq, start_at)
        self.read_at, self.read_ns = taken_at, taken_ns
        if self._recorder != "gloo" and (done := [e for e in advance.entries if e.retired and e.ended_ns]):
            ended_ns = max(map(attrgetter("ended_ns"), done))
            self._log.gpu.finished(done[0].start_ns, min(taken_at, taken_at - (taken_ns - ended_ns) / 1e9))
        self._settle(taken_at, entries[0].record_id if entries else 0, stamped)
        if stamped:
            self._log.stamps.age()
        return before != (len(self._log.ended), len(self.unsettled))

    def _take_new(
        self, entries: Sequence[Entry], stamped: bool, recounts: bool
    ) -> list[tuple[Entry, Group, int]]:
        """Numbers the entries, ends those that have ended, and returns the others."""
        groups = self._log.groups.resolve_all(entries)
        self.last.update(
            zip(map(attrgetter("pg_id"), entries), zip(entries, groups, strict=True), strict=True)
        )
        first_dump, context, end = self.read_at is None, self._log.context, self._log.ended.append
        unsettled = []
        for entry, group in zip(entries, groups, strict=True):
            retired = entry.retired
            if not retired and context.was_capturing(entry.start_ns):
                continue
            if entry.kind is not _COLLECTIVE:
                seq = group.next_on_channel(entry.kind, entry.peer_position)
            elif recounts:
                # One counter serves all its communicators, and a count that has missed some matches nothing.
                group.recounted = True
                group.entered = seq = group.entered + 1 if self._log.groups.paired and group.ranks else 0
            elif (seq := entry.seq) > group.entered:
                group.entered = seq
            if first_dump and retired and entry.start_ns < self._log.sent_until_ns:
                continue
            if stamped and (stamp := self._log.stamps.take(group.key, entry.op_id)):
                end((record_of(entry, group, context, seq, _DONE, stamp), group))
            elif retired and (
                (entry.completed and not entry.timed)
                or entry.gpu_ns is not None
                # A stamp may still come, unless the group is older than the probe or an earlier agent got it.
                or (first_dump and not (stamped and group.since_ns and not self._log.sent_until_ns))
            ):
                end((record_of(entry, group, context, seq, _DONE, BY_ENTRY), group))
            else:
                unsettled.append((entry, group, seq))
        return unsettled

    def _settle(self, now: float, oldest_id: int, stamped: bool) -> None:
        excess = len(self.unsettled) - _MOST_OPEN
        for index, (record_id, held) in enumerate(list(self.unsettled.items())):
            entry = held.entry
            if entry.retired:
                held.seen_retired_at = held.seen_retired_at or now
                if not (stamped or (entry.timed and entry.gpu_ns is None)):
                    self._end_retired(held)
            elif failure := self._failure_of(entry):
                del self.unsettled[record_id]
                stamp = max(0, failure[2] - entry.start_ns), DurationSource.HOST, None, None, failure[3]
                record = record_of(entry, held.group, self._log.context, held.seq, Status.FAILED, stamp)
                self._log.ended.append((record, held.group))
            elif index < excess or (record_id < oldest_id and self._was_overtaken(held)):
                # The ring overwrote it while it was open, so its end will never be seen.
                del self.unsettled[record_id]
                self._log.lost += 1
            else:
                held.seen_open_at = now

    def _failure_of(self, entry: Entry) -> tuple[int, int, int, str] | None:
        return next((one for one in self._log.failures if one[0] <= entry.start_ns <= one[1]), None)

    def _is_left_unretired(self, entry: Entry) -> bool:
        """Returns whether an op of a destroyed group has ended, whatever its entry says.

        torch 2.16 retires a gloo op a moment after it has returned, and never if the group goes first.
        """
        return entry.backend == "gloo" and not self._stamped and not self._failure_of(entry)

    @staticmethod
    def _was_overtaken(held: _Unsettled) -> bool:
        group = held.group
        return held.entry.kind is not Kind.COLLECTIVE or any(r.seq > held.seq for r in group.collectives)

    def _end_retired(self, held: _Unsettled) -> None:
        entry = held.entry
        del self.unsettled[entry.record_id]
        duration_ns, source = entry.duration()
        if duration_ns is None and held.seen_retired_at is not None:
            duration_ns = int((held.seen_retired_at - held.start_at) * 1e9)
            source = DurationSource.UPPER_BOUND
        stamp = duration_ns, source, None, None, None
        record = record_of(entry, held.group, self._log.context, held.seq, Status.DONE, stamp)
        # An op that timed out retires like any other.
        open_s = (
            max(held.seen_open_at or 0, self._log.confirmed_at if held.seen_open_at else 0) - held.start_at
        )
        if entry.timeout_s and duration_ns and duration_ns / 1e9 >= entry.timeout_s <= open_s + 2:
            record = record._replace(status=Status.FAILED, error="timed out")
        elif held.group.error:
            record = record._replace(status=Status.FAILED, error=held.group.error)
        self._log.ended.append((record, held.group))

    def take_stamps(self) -> None:
        """Ends the entries whose stamps have come."""
        for record_id, held in list(self.unsettled.items()):
            if stamp := self._log.stamps.take(held.group.key, held.entry.op_id):
                del self.unsettled[record_id]
                record = record_of(held.entry, held.group, self._log.context, held.seq, _DONE, stamp)
                self._log.ended.append((record, held.group))

    def release(self, now: float, final: bool) -> None:
        """Ends the retired entries that wait for their duration no longer."""
        for held in list(self.unsettled.values()):
            if held.group.destroyed and self._is_left_unretired(held.entry):
                held.seen_retired_at = held.seen_retired_at or now
            if held.seen_retired_at is not None:
                if final or held.entry.gpu_ns is not None or now - held.seen_retired_at >= _DURATION_WAIT_S:
                    self._end_retired(held)
            elif final and not self._is_open(held):
                # Nobody is left to retire it.
                self._end_retired(held)

    def open_records(self) -> list[tuple[Record, Group]]:
        seen_at = max(self.read_at or 0.0, self._log.confirmed_at)
        shown = islice(filter(self._is_open, self.unsettled.values()), _OPEN_SHOWN)
        found = [(self._open_record(held, seen_at), held.group) for held in shown]
        found += self.beyond.open_records(seen_at)
        if self.unplaced:
            since_at, until_at, _ = self.unplaced
            start_ns = max((entry.start_ns for entry, _ in self.last.values()), default=0) + 1
            record = Record("", UNKNOWN_OP, 0, status=Status.OPEN, start_ns=start_ns)
            found.append((record._replace(age_s=until_at - since_at), NO_GROUP))
        return found

    def finished_records(self) -> Iterator[Record]:
        """Returns some of the ops that have finished and wait for their duration."""
        finished = (held for held in self.unsettled.values() if not self._is_open(held))
        return (record_of(h.entry, h.group, self._log.context, h.seq, _DONE) for h in islice(finished, 64))

    def _is_open(self, held: _Unsettled) -> bool:
        """Returns whether the op is open. `completed` misleads while NCCL connects, and after an abort."""
        entry = held.entry
        if entry.retired or not entry.completed:
            return not entry.retired
        open_s = max(held.seen_open_at or 0.0, self._log.confirmed_at) - held.start_at
        return (
            bool(held.group.error)
            or open_s >= (entry.timeout_s or math.inf)
            or self._log.own.is_connecting(entry, held.group)
        )

    def _open_record(self, held: _Unsettled, seen_at: float) -> Record:
        entry = held.entry
        record = record_of(entry, held.group, self._log.context, held.seq, Status.OPEN)
        if entry.backend == "gloo":
            return record._replace(age_s=seen_at - held.start_at)
        stage = self._log.gpu.stage_of(
            entry.start_ns, entry.timed, self._log.own.is_connecting(entry, held.group)
        )
        timeout_s = None if stage is Stage.CONNECTING else record.timeout_s
        record = record._replace(stage=stage, timeout_s=timeout_s, error=held.group.error)
        return self._log.gpu.aged(record, held.start_at, seen_at)
