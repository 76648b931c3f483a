"""Lines up the groups of many dumps: one key for each, its members, and how far each member got."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain

from fr_otel.model.record import Kind, Status
from fr_otel.model.snapshot import GroupView
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.untrusted import parse_ranks
from fr_otel.sources.dumps.parse import Dump, Dumps, Item, every_dump

DEFAULT = "default_pg"

ranks_in = lru_cache(maxsize=1 << 14)(parse_ranks)


@dataclass(slots=True)
class Group:
    key: str
    name: str
    desc: str
    backend: str
    members: tuple[int, ...] | None
    # For each rank that has entries in it: those, and the dump that they are in.
    items: dict[int, list[Item]] = field(default_factory=dict)
    dumps: dict[int, Dump] = field(default_factory=dict)

    def entered(self, rank: int) -> int:
        # A send or recv repeats the number of the collective before it.
        recounted = self.dumps[rank].recounted
        return max(
            (item.seq if item.entry.kind is Kind.COLLECTIVE else 0 if recounted else item.entry.seq)
            for item in self.items[rank]
        )

    def all_items(self) -> Iterator[Item]:
        return chain.from_iterable(self.items.values())

    def peer_in(self, entry: Entry) -> int | None:
        """Returns the global rank at the other end of a send or recv, where the members are known."""
        members, position = self.members or (), entry.peer_position
        is_known = entry.kind is not Kind.COLLECTIVE and position is not None and position < len(members)
        return members[position or 0] if is_known else None

    def first_unfinished(self) -> int | None:
        unfinished = (item for item in self.all_items() if item.status is not Status.DONE)
        return min((item.seq for item in unfinished if item.entry.kind is Kind.COLLECTIVE), default=None)


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 20


def _name_and_ranks(dump: Dump, item: Item) -> tuple[str, str]:
    """Returns a group's name and its ranks as text. Format 1.4 has only ids, which differ between ranks."""
    entry = item.entry
    if entry.group:
        return entry.group, dump.groups.get(entry.group, ("", "[]"))[1]
    ranks = dump.groups.get(str(entry.pg_id), ("", "[]"))[1]
    twins = [int(name) for name, (_, other) in dump.groups.items() if other == ranks and _is_number(name)]
    if entry.pg_id == 0 or ranks == "[]":
        return str(entry.pg_id), ranks
    return f"unnamed-{len(ranks_in(ranks))}-{sum(twin < entry.pg_id for twin in twins)}", ranks


def collect_groups(dumps: Dumps, world_size: int) -> list[Group]:
    """Sorts all the dumps' items into groups, each with a key that is the same on all ranks."""
    # (name, whether on gloo) -> rank -> each use of the name, oldest first.
    uses: dict[tuple[str, bool], dict[int, list[tuple[Dump, str, list[Item]]]]] = {}
    for rank, own in dumps.items():
        for dump in own:
            by_id: dict[tuple[int, str], list[Item]] = {}
            for item in dump.items:
                by_id.setdefault((item.entry.pg_id, item.entry.group), []).append(item)
            for _, items in sorted(by_id.items()):
                name, ranks = _name_and_ranks(dump, items[0])
                kind = (name, items[0].entry.backend == "gloo")
                uses.setdefault(kind, {}).setdefault(rank, []).append((dump, ranks, items))

    whole = all(dump.whole or not dump.items for dump in every_dump(dumps))
    groups: dict[tuple[str, str], Group] = {}
    for (name, gloo), by_rank in uses.items():
        # One group can have a gloo and a device back end, each with its own counter.
        base = f"{name}/gloo" if gloo and (name, False) in uses else name
        lists = {ranks for own in by_rank.values() for _, ranks, _ in own if ranks_in(ranks)}
        most = max(map(len, by_rank.values()))
        for rank, used in by_rank.items():
            # Names start again after destroy_process_group. A ring may have lost the early uses.
            for use, (dump, ranks, items) in enumerate(used, 1 if whole else most - len(used) + 1):
                ranks = next(iter(lists)) if len(lists) == 1 else ranks
                identity = (base + (f"#{use}" if use > 1 else ""), ranks)
                if identity not in groups:
                    members = ranks_in(ranks) or None
                    entry = items[0].entry
                    if members is None and entry.desc == DEFAULT:
                        members = tuple(range(world_size))
                    # The groups of one split share a name up to torch 2.9.
                    key = identity[0] + (f"@{min(members)}" if members and len(lists) > 1 else "")
                    groups[identity] = Group(key, name, entry.desc, entry.backend, members)
                groups[identity].items[rank] = items
                groups[identity].dumps[rank] = dump
    taken: Counter[str] = Counter()
    for group in groups.values():
        taken[group.key] += 1
        group.key += f"+{taken[group.key]}" if taken[group.key] > 1 else ""
        if group.members is None and _all_members_show(group, world_size, whole and len(dumps) == world_size):
            group.members = tuple(sorted(group.items))
    return list(groups.values())


def _all_members_show(group: Group, world_size: int, nothing_lost: bool) -> bool:
    """Whether the ranks with entries in a group, whose members gloo does not record, must be all of them."""
    if len(group.items) == world_size:
        return True
    items = next(iter(group.items.values()))
    gathers = (
        item.entry.payload for item in items if item.entry.op == "all_gather" and group.backend == "gloo"
    )
    if any(p.input_shapes and p.output_shapes == ((len(group.items), *p.input_shapes[0]),) for p in gathers):
        return True
    # An op that went through had every member in it. The last one may have timed out instead.
    return nothing_lost and any(item.status is Status.DONE for item in items[:-1])


def _names_by_id(dump: Dump) -> dict[int, str]:
    """Pairs the ids in pg_status with the names in pg_config, by the entries or by their order."""
    linked = {item.entry.pg_id: item.entry.group for item in dump.items}
    if dump.groups and all(map(_is_number, dump.groups)):
        names = sorted(dump.groups, key=int)
        # Either both tables list the groups in use, or pg_config lists all and ids count along it.
        ids = sorted(dump.statuses) if len(dump.statuses) == len(names) else range(len(names))
        guess = dict(zip(ids, names, strict=True))
        if guess.keys() >= dump.statuses.keys() and guess.items() >= linked.items():
            return guess
    return linked


def _listed_views(dump: Dump) -> list[GroupView]:
    """Returns the groups of a dump without entries, as far as its two tables can be paired."""
    names = _names_by_id(dump)
    views = []
    for pg_id, (enqueued, _) in dump.statuses.items():
        name = names.get(pg_id, f"id-{pg_id}")
        desc, ranks = dump.groups.get(name, ("", "[]"))
        members = ranks_in(ranks) or None
        key = f"{name}@{members[0]}" if members and desc != DEFAULT else name
        views.append(GroupView(key, desc, "", members, max(enqueued, 0), inferred=True))
    return views


def views_of(groups: Sequence[Group], dumps: Dumps) -> dict[int, list[GroupView]]:
    """Works out for each rank which collective it has entered last in each of its groups."""
    if not groups:
        return {rank: [view for dump in own for view in _listed_views(dump)] for rank, own in dumps.items()}
    views: dict[int, list[GroupView]] = {rank: [] for rank in dumps}

    @cache
    def enqueued_by_name(rank: int) -> dict[str, int]:
        pairs = ((dump.statuses, _names_by_id(dump)) for dump in dumps[rank])
        return {names[i]: own[i][0] for own, names in pairs for i in own if i in names}

    for group in groups:
        entered = {rank: group.entered(rank) for rank in group.items}
        furthest, waited_in = max(entered.values()), group.first_unfinished()
        # pg_status counts sends and recvs too, and from torch 2.16 starts at 0. Use it where it fits.
        countable = all(
            group.dumps[rank].statuses.get(items[-1].entry.pg_id, (None,))[0] == entered[rank]
            and not items[-1].entry.p2p_seq
            for rank, items in group.items.items()
        )
        for rank in {*group.items, *(group.members or ())} & dumps.keys():
            position, inferred = entered.get(rank), False
            if position is None:
                if all(dump.empty for dump in dumps[rank]):
                    continue
                status = enqueued_by_name(rank).get(group.name) if countable else None
                if status is not None and status <= furthest:
                    position = max(status, 0)
                elif waited_in is not None:
                    # It has nothing open here, and cannot have finished what its peers still wait in.
                    position = max(waited_in - 1, 0)
                    inferred = not all(dump.whole for dump in dumps[rank]) and waited_in > 1
            views[rank].append(
                GroupView(group.key, group.desc, group.backend, group.members, position, inferred=inferred)
            )
    return views
