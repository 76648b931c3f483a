"""The process groups of this rank, from Python's own tables: the recorder's `pg_config` is unreliable."""

import functools
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from fr_otel.hook.torch import shared_groups
from fr_otel.hook.torch.state import tables
from fr_otel.text import REMAKE, rank_ranges, without_remake
from fr_otel.wire import Message

_MOST_UNSENT = 20_000


@functools.lru_cache(maxsize=32)
def backends_of(config: str) -> tuple[str, ...]:
    """Returns the back ends in a configuration; `cpu:gloo,cuda:nccl` has two."""
    return tuple(sorted({part.rpartition(":")[2].strip().lower() for part in config.split(",")} - {""}))


def backends_of_group(group: Any) -> tuple[str, ...]:
    return backends_of(str(tables().pg_backend_config.get(group, "")))


def is_nccl(backends: Sequence[str]) -> bool:
    return any(backend.startswith("nccl") for backend in backends)


def _shares_its_name(name: str, group: Any) -> bool:
    """Whether other groups have this group's name.

    Before torch 2.10 the groups of one split, which needs a bound device, all get the same number.
    """
    if not name.isdigit() or name == "0" or getattr(group, "bound_device_id", None) is None:
        return False
    return bool(sys.modules["torch"].__version__ < "2.10")


def _has_own_numbers(group: Any, ranks: Sequence[int]) -> bool:
    """Whether what torch's table gives as a group's ranks cannot be ranks of this world."""
    default = tables().default_pg
    if default is None or group is default:
        return False
    return max(ranks) >= default.size() or ranks[group.rank() :][:1] != [default.rank()]


def _as_shared(described: Message, shared: Message) -> Message:
    """Returns a group's description as that of a shared group.

    Two such groups of one world may have the same name, so the key has a part of the id.
    """
    name = described["name"]
    # What a remade default group adds to the key stays, since the group's numbers start again too.
    key = f"{name[:100].partition('+')[0]}+{shared['id'][:6]}{described['key'].removeprefix(name)}"
    return {**described, "key": key, "ranks": None, "shared": shared}


class Groups:
    """A log of what happened to groups. The training thread and the hook's thread both add to it."""

    def __init__(self) -> None:
        self.live: dict[str, Message] = {}
        self.backends: set[str] = set()
        self.has_nccl = False
        # How many of NCCL's groups have been destroyed.
        self.nccl_destroyed = 0
        self._uses: dict[str, int] = {}
        self._creating: dict[str, Message] = {}
        self._news: list[Message] = []
        self._table_size = 0
        # How many groups have been destroyed.
        self.destroyed = 0
        # The number of the attempt's default group, or None while there is none; and when a later one began.
        self._world: int | None = None
        self._world_ns = 0
        self._scanning = threading.RLock()

    def begin_world(self, number: int) -> None:
        """Begins a new default group.

        torch's names start again with each default group, so the keys of later ones carry its number.
        """
        self._world, self._world_ns, self._uses = number, time.time_ns() if number > 1 else 0, {}

    def destroy_all(self) -> None:
        """Notes that all groups are destroyed, just before torch empties its tables."""
        with self._scanning:
            self.scan()
            self._world, self._table_size = None, 0
            for name in [name for name in self.live if name not in shared_groups.bare]:
                self._remove(name)
            del self._news[:-_MOST_UNSENT]

    def begin_attempt(self, renames: bool) -> None:
        """Forgets what the last agent was not told. With `renames`, the present world is the first."""
        with self._scanning:
            self._news[:] = [] if renames else [row for row in self._news if row["name"] in self._creating]
            for name, group in list(self.live.items()) if renames else ():
                self.live[name] = {**group, "key": without_remake(group["key"]), "world": 1}
            self._world = 1 if renames else self._world

    def _remove(self, name: str) -> None:
        self.destroyed += 1
        self.nccl_destroyed += is_nccl(self.live[name]["backends"])
        self._news.append({**self.live.pop(name), "event": "destroyed", "until_ns": time.time_ns()})

    def creating(
        self, name: str, desc: str, ranks: Sequence[int], timeout_s: float | None, splits: bool
    ) -> None:
        """Notes that a group is being made.

        Making a group waits for all its members, so a job can hang here. A split is reported apart.
        """
        self._creating[name] = group = self._describe(name, desc, ranks, timeout_s, time.time_ns())
        self._news.append({**group, "event": "creating", "at": None if splits else time.monotonic()})

    def creating_shared(self, name: str, desc: str, shared: Message, timeout_s: float | None) -> None:
        """The same for a group whose members are not numbered as the ranks of this world."""
        self._creating[name] = group = _as_shared(
            self._describe(name, desc, (), timeout_s, time.time_ns()), shared
        )
        self._news.append({**group, "event": "creating", "at": time.monotonic()})

    def created(self, name: str, group: Any) -> None:
        """Notes that a group has been made. `group` is None where that has failed."""
        described = self._creating.get(name)
        if described is None:
            return
        if group is None:
            self._news.append({**described, "event": "failed"})
        else:
            self._add(described, group)
        del self._creating[name]

    def _describe(
        self, name: str, desc: str, ranks: Sequence[int], timeout_s: float | None, since_ns: int
    ) -> Message:
        self._uses[name] = uses = self._uses.get(name, 0) + 1
        in_order, world = list(ranks) == sorted(ranks), self._world or 1
        return {
            "name": name,
            "key": name + (f"{REMAKE}{world}" if world > 1 else "") + (f"#{uses}" if uses > 1 else ""),
            "world": world,
            "desc": desc,
            "ranks": rank_ranges(ranks) if in_order else list(ranks),
            "timeout_s": timeout_s,
            "since_ns": since_ns,
        }

    def _add(self, described: Message, group: Any) -> None:
        bare = shared_groups.bare.get(described["name"])
        backends = (bare.kind,) if bare else backends_of_group(group)
        described = {**described, "pg_id": bare.pg_id} if bare else described
        self.backends = self.backends | set(backends)
        self.has_nccl |= is_nccl(backends)
        self.live[described["name"]] = ready = {**described, "event": "ready", "backends": backends}
        self._news.append(ready)

    def scan(self) -> None:
        """Finds groups that came or went by other ways: `split_group`, or before the hook started."""
        with self._scanning:
            if self._world:
                self._scan()

    def _scan(self) -> None:
        world = tables()
        bare = shared_groups.living()
        size = len(world.pg_names) + len(bare)
        if (size == self._table_size == len(self.live) and bare <= self.live.keys()) or self._creating:
            return
        self._table_size = size
        known = dict(self.live)
        names = dict(world.pg_names)
        for name in known.keys() - set(names.values()) - bare:
            self._remove(name)
        for name in bare - known.keys() - self._creating.keys():
            self._add(
                _as_shared(self._describe(name, "", (), None, 0), shared_groups.bare[name].shared), None
            )
        for group, name in names.items():
            positions = world.pg_group_ranks.get(group)
            if positions and name not in self._creating and name not in self.live:
                ranks = sorted(positions, key=positions.get)
                described = self._describe(name, group.group_desc, ranks, None, self._world_ns)
                if _shares_its_name(name, group):
                    described["key"] += f"@{min(ranks)}"
                if _has_own_numbers(group, ranks):
                    shared = shared_groups.sharing(world.pg_map[group][1], group.rank(), group.size())
                    described = _as_shared(described, shared)
                self._add(described, group)

    def news(self) -> list[Message]:
        taken = self._news[:200]
        del self._news[: len(taken)]
        return taken

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def retell(self) -> None:
        """For an agent that has just started."""
        untold = set(map(id, self._news))
        self._news[:0] = [group for group in list(self.live.values()) if id(group) not in untold]
