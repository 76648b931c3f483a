"""Everything that one rank's hook has sent about its ops, joined into records: each ends exactly once."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any

from fr_otel.model.record import Kind, Record, Stage, Status
from fr_otel.model.snapshot import GroupView
from fr_otel.recorder.counts import Counts, Statuses
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.groups import Group
from fr_otel.recorder.ledger import Ledger
from fr_otel.recorder.ring import NO_GROUP, Ring
from fr_otel.scrub import scrubbed

HISTORY = 2000
_GROUPS_SHOWN = 256
_GROUPS_WITH_RECORDS = 32

_by_start = attrgetter("start_ns")


class OpLog(Ledger):
    """Holds one rank's rings, and the records that have ended. The rank's messages change it."""

    def __init__(self, idle_groups: Sequence[str] = (), since_ns: int = 0, sent_until_ns: int = 0) -> None:
        super().__init__(idle_groups, since_ns, sent_until_ns)
        self.history: deque[Record] = deque(maxlen=HISTORY)
        self.probing = False
        self._rings: dict[str, Ring] = {}
        self._counts = Counts()
        # The recorders have shown every op that began before this.
        self._read_until_ns = 0

    def add_stamps(self, rows: Sequence[Sequence[Any]]) -> None:
        self.stamps.add(rows)
        if ring := self._rings.get("gloo"):
            ring.take_stamps()

    def add_own_ops(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.ended += self.own.take_ended(rows)

    def set_lanes(self, rows: Sequence[Sequence[Any]]) -> None:
        for key, name, entered, unfinished in rows:
            if group := self.groups.by_key.get(key):
                lane = self.groups.lane(group, name)
                if entered != lane.entered:
                    self.groups.touch(lane)
                lane.entered, lane.counted = int(entered), unfinished is None

    def set_errors(self, errors: Mapping[str, str]) -> None:
        for key, error in errors.items():
            if group := self.groups.by_key.get(key):
                group.error = scrubbed(error, 60)

    def set_counts(self, counts: Mapping[str, Sequence[Any]], at: float, at_ns: int) -> None:
        """Takes the groups' counts from a hook that reads no ring, or none any more."""
        if counts and (ring := self._rings.pop("nccl", None)):
            self.lost += len(ring.unsettled)
        for key, (entered, unfinished) in counts.items():
            if group := self.groups.by_key.get(key):
                group.counted = unfinished is None
                if entered != group.entered:
                    self.groups.touch(group)
                self._counts.note(group, int(entered), int(unfinished or 0), at, at_ns)

    def absorb_status(
        self, recorder: str, then: Statuses, now: Statuses, since_at: float, at: float, at_ns: int
    ) -> bool:
        return self._rings[recorder].absorb_status(then, now, since_at, at, at_ns)

    def decode(self, recorder: str, data: bytes) -> tuple[dict[str, Any], list[Entry]]:
        return (self._rings.get(recorder) or Ring(recorder, self)).decode(data)

    def absorb(self, recorder: str, entries: Sequence[Entry], taken_at: float, taken_ns: int) -> bool:
        ring = self._rings.get(recorder) or self._rings.setdefault(recorder, Ring(recorder, self))
        is_news = ring.absorb(entries, taken_at, taken_ns, stamped=self.probing and recorder == "gloo")
        self._read_until_ns = ring.read_ns
        self.groups.forget_destroyed(min(one.read_ns for one in self._rings.values()))
        return is_news

    def confirm(self, now: float) -> None:
        """Notes that the recorders have not changed since they were dumped, so what was open still is."""
        self.confirmed_at = now
        self._read_until_ns = max(self._read_until_ns, self.own.latest_ns + 1)

    @property
    def released_until_ns(self) -> float:
        """Returns the time before which all ops that began have been released."""
        starts = [record.start_ns for record, _ in self.own.open]
        for ring in self._rings.values():
            starts += (held.entry.start_ns for held in islice(ring.unsettled.values(), 1))
        if self.own.latest_ns:
            starts.append(self._read_until_ns)
        return min(starts, default=math.inf)

    def release(self, now: float, final: bool = False) -> list[tuple[Record, Group]]:
        """Returns the records that have ended since the last call, in the order they began."""
        for ring in self._rings.values():
            ring.release(now, final)
        ended, self.ended = self.gpu.with_timings(self.ended), []
        ended.sort(key=lambda pair: pair[0].start_ns)
        for record, group in ended:
            (group.collectives if record.kind is Kind.COLLECTIVE else group.transfers).append(record)
        self.history.extend(map(itemgetter(0), ended))
        return ended

    def open_records(self, heard_at: float) -> list[tuple[Record, Group]]:
        """Returns the open ops, oldest first. Ages count until they were last seen, as at `heard_at`."""
        found = [pair for ring in self._rings.values() for pair in ring.open_records()]
        found += self._counts.open_records(heard_at)
        found += self.own.open_records(found, heard_at)
        for group in self.groups.creating.values():
            # The default group's making is part of init_process_group, which has a limit of its own.
            if group.desc != "default_pg" and group.creating_at is not None:
                record = Record(group.key, "new_group", 0, status=Status.OPEN, start_ns=group.since_ns)
                age_s = max(0.0, heard_at - group.creating_at)
                record = record._replace(timeout_s=group.timeout_s, age_s=age_s, stage=Stage.CONNECTING)
                found.append((record, group))
        return sorted(found, key=lambda pair: -(pair[0].age_s or 0))

    def view(
        self, open_records: Sequence[tuple[Record, Group]], unrecorded: Collection[str] | None
    ) -> tuple[tuple[GroupView, ...], tuple[Record, ...]]:
        """Returns the groups and records of a snapshot, bounded however many groups the job makes.

        `unrecorded` has the back ends whose ops are not seen; None for all.
        """

        def is_seen(group: Group) -> bool:
            uncounted = group.recounted and not (self.groups.paired and group.ranks)
            return unrecorded is not None and group.backend not in unrecorded and not uncounted

        # A peer may still wait in the world before this rank's present one.
        recent = islice(reversed(self.groups.recent.values()), _GROUPS_SHOWN)
        latest = [group for group in recent if group.world >= self.groups.world - 1 or group.shared]
        busy = [group for _, group in open_records if group is not NO_GROUP]
        records = [record for record, _ in open_records]
        for group in dict.fromkeys((*busy, *latest[:_GROUPS_WITH_RECORDS])):
            records += (*group.collectives, *group.transfers)
        records += [record for record, _ in self.ended[-64:]]
        for ring in self._rings.values():
            records += ring.finished_records()
        shown = {*filter(None, [self.groups.first]), *busy, *latest}
        groups = sorted(shown, key=lambda group: (group.since_ns, len(group.key), group.key))
        return tuple(group.view(is_seen(group)) for group in groups), tuple(sorted(records, key=_by_start))
