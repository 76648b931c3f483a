"""Seeing process groups come and go.

`init_process_group` itself is not replaced: a script may have imported it by name already. It looks its
helpers up in its module each time it runs, so they are.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fr_otel.hook.guard import hide_own_frame
from fr_otel.hook.torch import shared_groups
from fr_otel.hook.torch.state import c10d, python_side

# The threads that are in `_new_process_group_helper`, whose back ends are not bare.
_in_helper: set[int] = set()


class Listener(Protocol):
    """None of these may raise."""

    def rendezvous_begins(self, arguments: dict[str, Any]) -> None: ...
    def group_begins(self, arguments: dict[str, Any]) -> None: ...
    def group_ends(self, arguments: dict[str, Any], group: Any) -> None: ...
    def group_registered(self) -> None: ...
    def shared_begins(self, group: shared_groups.Begun) -> None: ...
    def split_begins(self, parent: Any) -> None: ...
    def split_ends(self) -> None: ...
    def default_group_changed(self, group: Any) -> None: ...


def _around(
    original: Callable[..., Any],
    before: Callable[[dict[str, Any]], None],
    after: Callable[[dict[str, Any], Any], None],
    names: Sequence[str] = ("self",),
) -> Callable[..., Any]:
    """Wraps a function in two calls of ours.

    `names` are the first parameters of a function in C++, which has no signature.
    """
    names = list(inspect.signature(original).parameters) if inspect.isfunction(original) else names

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        before(arguments)
        result = None
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            arguments["raised"] = True
            raise
        finally:
            after(arguments, result)
        return result

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by its name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return functools.wraps(original)(wrapper)


def _is_called_by_torch() -> bool:
    """For a `before` of `_around`. Scripts import torch's helpers to make groups of their own."""
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_globals is vars(python_side())


def _follow_stores_and_owners() -> None:
    def prefixed(arguments: dict[str, Any], _: Any) -> None:
        if "prefix" in arguments and arguments.get("store") is not None:
            shared_groups.note_prefix(arguments["self"], arguments["prefix"], arguments["store"])

    def registered(arguments: dict[str, Any], _: Any) -> None:
        if shared_groups.bare:
            shared_groups.note_owner(arguments["self"], arguments.get("backend"))

    store, group = c10d().PrefixStore, c10d().ProcessGroup
    store.__init__ = _around(store.__init__, lambda _: None, prefixed, ("self", "prefix", "store"))
    group._register_backend = _around(
        group._register_backend, lambda _: None, registered, ("self", "device", "backend_type", "backend")
    )


def _follow_bare(listener: Listener, kind: str, backend: Any) -> None:
    def begins(arguments: dict[str, Any]) -> None:
        arguments["pg_id"] = shared_groups.count_backend(kind)
        is_bare = threading.get_ident() not in _in_helper and not _is_called_by_torch()
        if is_bare and (group := shared_groups.of_bare(kind, arguments)):
            arguments["begun"] = group
            listener.shared_begins(group)

    def ends(arguments: dict[str, Any], _: Any) -> None:
        if group := arguments.get("begun"):
            made = None if arguments.get("raised") else arguments["self"]
            if made is not None:
                shared_groups.add_bare(group, kind, arguments["pg_id"], made)
            listener.group_ends({"group_name": group.name}, made)

    backend.__init__ = _around(backend.__init__, begins, ends, ("self", "store", "rank", "size"))


def install(listener: Listener) -> None:
    def rendezvous_begins(arguments: dict[str, Any]) -> None:
        if _is_called_by_torch():
            listener.rendezvous_begins(arguments)

    def group_begins(arguments: dict[str, Any]) -> None:
        listener.group_begins(arguments)
        _in_helper.add(threading.get_ident())

    def group_ends(arguments: dict[str, Any], result: Any) -> None:
        _in_helper.discard(threading.get_ident())
        listener.group_ends(arguments, result[0] if result else None)

    module = python_side()
    module.rendezvous = _around(module.rendezvous, rendezvous_begins, lambda *_: None)
    module._new_process_group_helper = _around(module._new_process_group_helper, group_begins, group_ends)
    _follow_stores_and_owners()
    for kind, name in (("gloo", "ProcessGroupGloo"), ("nccl", "ProcessGroupNCCL")):
        if hasattr(c10d(), name):
            _follow_bare(listener, kind, getattr(c10d(), name))
    module._update_default_pg = _around(
        module._update_default_pg,
        lambda _: None,
        lambda arguments, _: listener.default_group_changed(arguments.get("pg")),
    )
    # From torch 2.14 every way of making a group ends here, `split_group` included.
    if hasattr(module, "_register_pg_in_world"):
        module._register_pg_in_world = _around(
            module._register_pg_in_world, lambda _: None, lambda *_: listener.group_registered()
        )
    if hasattr(module.ProcessGroup, "split_group"):
        module.ProcessGroup.split_group = _around(
            module.ProcessGroup.split_group,
            lambda arguments: listener.split_begins(arguments["self"]),
            lambda *_: listener.split_ends(),
        )
