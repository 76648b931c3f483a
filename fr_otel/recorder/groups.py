"""One rank's process groups, as its hook described them, and how far it has come in each."""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

from fr_otel.model.record import Kind, Record
from fr_otel.model.snapshot import GroupView, Sharing
from fr_otel.recorder.entries import Entry
from fr_otel.scrub import scrubbed
from fr_otel.text import MOST_RANKS, parse_rank_ranges, printable
from fr_otel.wire import LANES

_RECENT = 8
# Destroyed groups are kept for entries that are read after they went.
_MOST_DESTROYED = 1024

# A node's ranks then share one tuple for each group, however large the world.
_members = lru_cache(maxsize=256)(parse_rank_ranges)


@dataclass(slots=True, eq=False)
class Group:
    name: str
    key: str
    desc: str
    ranks: tuple[int, ...] | None = None
    backend: str = ""
    timeout_s: float | None = None
    since_ns: int = 0
    idle: bool = False
    # When `new_group` was entered, on the monotonic clock, until it returns.
    creating_at: float | None = None
    destroyed: bool = False
    until_ns: int = 0
    entered: int = 0
    # Only `entered` is known, and not whether that collective has ended.
    counted: bool = False
    # Its collectives have no numbers of their own, so they are counted here.
    recounted: bool = False
    # A group with two back ends has two rings and two counters. This is the half on the CPU.
    gloo_half: "Group | None" = None
    # Its splits, and its collectives in graph replays, are numbered apart. Each kind is a group of its own.
    lanes: dict[str, "Group"] = field(default_factory=dict)
    # Why torch's watchdog has given it up.
    error: str | None = None
    # The number of the attempt's default group that it belongs to.
    world: int = 1
    # Only for a group with its own numbering, which has no `ranks`.
    shared: Sharing | None = None
    collectives: deque[Record] = field(default_factory=lambda: deque(maxlen=_RECENT))
    transfers: deque[Record] = field(default_factory=lambda: deque(maxlen=_RECENT))
    # Sends and recvs seen for each (direction, peer); None once some may have been missed.
    channels: dict[tuple[Kind, int], int] | None = field(default_factory=dict)

    def global_rank(self, position: int | None) -> int | None:
        if position is None or self.ranks is None or not 0 <= position < len(self.ranks):
            return None
        return self.ranks[position]

    def next_on_channel(self, kind: Kind, position: int | None) -> int:
        """Numbers a send or recv.

        torch's p2p counter is not per peer, so a send and its recv are paired by their order.
        """
        peer = position if self.shared else self.global_rank(position)
        if peer is None:
            self.channels = None
        if self.channels is None or peer is None:
            return 0
        self.channels[kind, peer] = seq = self.channels.get((kind, peer), 0) + 1
        return seq

    def view(self, recorded: bool) -> GroupView:
        entered = self.entered if recorded else None
        shared = replace(self.shared, destroyed=True) if self.shared and self.destroyed else self.shared
        return GroupView(
            self.key, self.desc, self.backend, self.ranks, entered, self.idle, False, self.counted, shared
        )


def _sharing(told: Mapping[str, Any]) -> Sharing:
    member, size = int(told["member"]), int(told["size"])
    if not 0 <= member < size <= MOST_RANKS:
        raise ValueError(f"member {member} of {size}")
    return Sharing(printable(told["id"], 20), member, size, printable(told["host"], 255), int(told["port"]))


class GroupTable:
    def __init__(self, idle_patterns: Sequence[str]) -> None:
        self._idle_patterns = idle_patterns
        # The groups that have had each name, the latest last.
        self._by_name: dict[str, list[Group]] = {}
        # The number of the latest default group, and the first group of that world.
        self.world = 1
        self.first: Group | None = None
        self._destroyed: deque[Group] = deque()
        self.by_key: dict[str, Group] = {}
        self.creating: dict[str, Group] = {}
        # The most recently made or used come last.
        self.recent: dict[str, Group] = {}
        self.paired = True
        # Of the stores of its shared groups.
        self.store_ports: set[int] = set()
        # The entries of a bare back end have no name that we know, but only its kind and its `pg_id`.
        self._bare: dict[tuple[str, int], Group] = {}

    def apply(self, event: Mapping[str, Any]) -> None:
        name, key, kind = str(event["name"]), printable(event["key"], 200), event["event"]
        group = self.by_key.get(key)
        if group is None or not (group.ranks or group.shared):
            ranks, world = event["ranks"], int(event.get("world", self.world))
            if world > self.world:
                self.world, self.first = world, None
            group = self._add(name, key, event["desc"])
            if ranks is None:
                group.shared = _sharing(event["shared"])
                self.store_ports |= {group.shared.port} - {0}
            else:
                group.ranks = _members(ranks) if isinstance(ranks, str) else tuple(map(int, ranks))
            group.timeout_s = float(event["timeout_s"]) if event["timeout_s"] else None
            group.since_ns = int(event["since_ns"])
        backends = list(event.get("backends", ()))
        if "gloo" in backends and len(backends) > 1:
            backends.remove("gloo")
            group.gloo_half = group.gloo_half or self._part_of(group, "gloo", "gloo")
        group.backend = printable("+".join(backends), 40)
        if "pg_id" in event:
            self._bare[group.backend, int(event["pg_id"])] = group
        if kind == "creating" and event["at"] is not None:
            group.creating_at = float(event["at"])
            self.creating[key] = group
        else:
            group.creating_at = None
            self.creating.pop(key, None)
        if kind in ("destroyed", "failed"):
            for half in filter(None, (group, group.gloo_half, *group.lanes.values())):
                half.until_ns = int(event.get("until_ns", 0))
                self._retire(half)

    def _part_of(self, group: Group, suffix: str, backend: str) -> Group:
        part = Group(group.name, f"{group.key}:{suffix}", group.desc, group.ranks, backend, group.timeout_s)
        part.since_ns, part.idle, part.world = group.since_ns, group.idle, group.world
        part.shared = group.shared and replace(group.shared, id=f"{group.shared.id}:{suffix}")
        part.channels = {} if self.paired else None
        self.by_key[part.key] = part
        self.touch(part)
        return part

    def lane(self, group: Group, name: str) -> Group:
        if name not in LANES:
            raise ValueError("no such lane")
        if name not in group.lanes:
            group.lanes[name] = self._part_of(group, name, group.backend)
        return group.lanes[name]

    def learn(self, name: str, backend: str, ranks: tuple[int, ...]) -> None:
        """A communicator that torch's tables lack. The siblings of a split can share its name."""
        if name not in self._by_name:
            key = printable(name, 180)
            group = self._add(name, key if ranks[0] == 0 else f"{key}@{ranks[0]}", name)
            group.ranks, group.backend = ranks, printable(backend, 40)

    def _add(self, name: str, key: str, desc: str) -> Group:
        idle = any(fnmatchcase(text, pattern) for pattern in self._idle_patterns for text in (name, desc))
        # The node's ranks then share one string, which is quicker to compare.
        key = sys.intern(key)
        group = Group(name, key, scrubbed(desc, 200), idle=idle, world=self.world)
        if not self.paired:
            group.channels = None
        self._by_name.setdefault(name, []).append(group)
        self.by_key[key], self.first = group, self.first or group
        self.touch(group)
        return group

    def _retire(self, group: Group) -> None:
        group.destroyed = True
        self._destroyed.append(group)
        self.forget_destroyed(0)

    def forget_destroyed(self, read_ns: int) -> None:
        """Forgets the oldest, and those of past worlds whose entries have all been read by then."""
        while self._destroyed and (
            len(self._destroyed) > _MOST_DESTROYED
            or (self._destroyed[0].world < self.world - 1 and self._destroyed[0].until_ns < read_ns)
        ):
            gone = self._destroyed.popleft()
            self.by_key.pop(gone.key, None)
            self.recent.pop(gone.key, None)
            if gone in (named := self._by_name.get(gone.name, [])):
                named.remove(gone)
                if not named:
                    del self._by_name[gone.name]
            if gone.shared:
                self._bare = {key: group for key, group in self._bare.items() if group is not gone}

    def _bare_group(self, entry: Entry) -> Group | None:
        """The hook's count of gloo's back ends is too low if torch has made some in C++."""
        if found := self._bare.get((entry.backend, entry.pg_id)):
            return found
        earlier = [
            (pg_id, group)
            for (backend, pg_id), group in self._bare.items()
            if backend == entry.backend == "gloo" and pg_id < entry.pg_id and group.since_ns <= entry.start_ns
        ]
        if not earlier or (found := max(earlier, key=itemgetter(0))[1]).entered:
            return None
        self._bare[entry.backend, entry.pg_id] = found
        return found

    def resolve(self, entry: Entry) -> Group:
        """The group that had its name when an entry was made. One that the hook has not seen has no ranks."""
        named = self._by_name.get(entry.group)
        if not (named and (named[-1].ranks or named[-1].shared)) and (bare := self._bare_group(entry)):
            return bare
        if named is None:
            return self._add(entry.group, printable(entry.group, 200) or "unnamed", entry.desc)
        group = named[max(0, bisect_right(named, entry.start_ns, key=attrgetter("since_ns")) - 1)]
        return group.gloo_half if group.gloo_half and entry.backend == "gloo" else group

    def resolve_all(self, entries: Sequence[Entry]) -> list[Group]:
        """Each entry's group. They count as used, in this order."""
        names = list(map(attrgetter("group"), entries))
        # Nearly always a name has stood for one group only.
        known = (named[0] for name in set(names) if len(named := self._by_name.get(name, [])) == 1)
        plain = {group.name: group for group in known if group.ranks and not group.gloo_half}
        groups = [plain.get(name) or self.resolve(entry) for name, entry in zip(names, entries, strict=True)]
        for group in reversed(dict.fromkeys(reversed(groups))):
            self.touch(group)
        return groups

    def touch(self, group: Group) -> None:
        self.recent.pop(group.key, None)
        self.recent[group.key] = group

    def forget_pairing(self) -> None:
        """Records were missed, so counting sends would now pair them with the wrong recvs."""
        if self.paired:
            self.paired = False
            for group in self.by_key.values():
                group.channels = None
