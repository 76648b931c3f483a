"""Groups that number their members in their own way, so that a member may be a process of another world.

Such a group is made by `_new_process_group_helper` on a store of its own, or is a bare back end that torch's
tables lack. All its members know it by the same id, which is a hash of the store's port and prefix. So a rank
sends nothing to that store, and keeps neither the store nor the group alive.
"""

import hashlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from fr_otel.hook.guard import guarded
from fr_otel.hook.torch.state import tables, without_prefix
from fr_otel.wire import Message

# torch does not let us read a store's prefix, so it is noted when the store is made.
_prefixes: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
# gloo's recorder knows a back end only by its place among those that the process has made.
_made: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@guarded("following groups")
def note_prefix(store: Any, prefix: str, inner: Any) -> None:
    _prefixes[store] = f"{_prefixes.get(inner, '')}/{prefix}"


def count_backend(kind: str) -> int:
    """Returns the id that the recorder gives the back end which is about to be made."""
    return next(_made[kind])


def is_shared(arguments: dict[str, Any]) -> bool:
    """Whether a call of `_new_process_group_helper` makes neither the default group nor a part of it."""
    default = tables().default_pg
    if default is None:
        return arguments.get("group_desc") != "default_pg" and str(arguments["backend"]) != "fake"
    if not arguments["global_ranks_in_group"]:
        return True
    return without_prefix(arguments["store"]) is not without_prefix(tables().pg_map[default][1])


def sharing(store: Any, member: int, size: int, name: str | None = None) -> Message:
    """What the agent needs to find the other members. `name` is that of a group which torch prefixes."""
    base = without_prefix(store)
    prefix = _prefixes.get(store, "") + ("" if name is None else f"/{name}/")
    # The members may know the store's host by different names.
    where = getattr(base, "port", None) or getattr(base, "path", "")
    return {
        "id": hashlib.sha256(ascii((where, prefix, size)).encode()).hexdigest()[:12],
        "member": member,
        "size": size,
        "host": str(getattr(base, "host", "")),
        "port": int(getattr(base, "port", 0)),
    }


class Begun(NamedTuple):
    """A shared group that is being made."""

    name: str
    desc: str
    shared: Message
    timeout_s: float | None = None


def of_helper(arguments: dict[str, Any]) -> Begun:
    name, timeout = arguments["group_name"], arguments.get("timeout")
    shared = sharing(arguments["store"], arguments["group_rank"], arguments["group_size"], name)
    return Begun(
        name, arguments.get("group_desc") or name, shared, timeout.total_seconds() if timeout else None
    )


@guarded("following groups")
def of_bare(kind: str, arguments: dict[str, Any]) -> Begun | None:
    """Describes a bare back end that is being made, or returns None for a call that torch will refuse."""
    store, member, size = map(arguments.get, ("store", "rank", "size"))
    if store is None or not (isinstance(member, int) and isinstance(size, int) and 0 <= member < size):
        return None
    shared = sharing(store, member, size)
    return Begun(f"{kind}+{shared['id']}", "", shared)


class Bare:
    """A back end that the job has made by itself. It counts as destroyed once the job has let go of it."""

    def __init__(self, kind: str, pg_id: int, shared: Message, backend: Any) -> None:
        self.kind = kind
        self.pg_id = getattr(backend, "uid", pg_id)
        self.shared = shared
        self.holders = [weakref.ref(backend)]

    @property
    def lives(self) -> bool:
        return any(holder() is not None for holder in self.holders)


# By name. They belong to the process, and so outlast its default group.
bare: dict[str, Bare] = {}
# The name of each bare back end, and of each ProcessGroup that has been given one.
names: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


@guarded("following groups")
def add_bare(group: Begun, kind: str, pg_id: int, backend: Any) -> None:
    bare[group.name], names[backend] = Bare(kind, pg_id, group.shared, backend), group.name


@guarded("following groups")
def note_owner(group: Any, backend: Any) -> None:
    """A ProcessGroup keeps its back end alive, but not the back end's Python object."""
    if backend is not None and (made := bare.get(name := names.get(backend, ""))):
        made.holders.append(weakref.ref(group))
        names[group] = name


def living() -> set[str]:
    """Returns the names of the bare back ends that live, and forgets the others."""
    for name, made in list(bare.items()):
        if not made.lives:
            bare.pop(name, None)
    return set(bare)
