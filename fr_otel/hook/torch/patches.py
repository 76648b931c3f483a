"""Seeing process groups come and go.

`init_process_group` itself is not replaced: a script may have imported it by name already. It looks its
helpers up in its module each time it runs, so they are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

from fr_otel.hook.guard import hide_own_frame
from fr_otel.hook.torch.state import python_side


class Listener(Protocol):
    """None of these may raise."""

    def rendezvous_begins(self, arguments: dict[str, Any]) -> None: ...
    def group_begins(self, arguments: dict[str, Any]) -> None: ...
    def group_ends(self, arguments: dict[str, Any], group: Any) -> None: ...
    def group_registered(self) -> None: ...
    def split_begins(self, parent: Any) -> None: ...
    def split_ends(self) -> None: ...
    def default_group_changed(self, group: Any) -> None: ...


def _around(
    original: Callable[..., Any],
    before: Callable[[dict[str, Any]], None],
    after: Callable[[dict[str, Any], Any], None],
) -> Callable[..., Any]:
    names = list(inspect.signature(original).parameters) if inspect.isfunction(original) else ["self"]

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        before(arguments)
        result = None
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            after(arguments, result)
        return result

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by its name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return functools.wraps(original)(wrapper)


def install(listener: Listener) -> None:
    module = python_side()
    module.rendezvous = _around(module.rendezvous, listener.rendezvous_begins, lambda *_: None)
    module._new_process_group_helper = _around(
        module._new_process_group_helper,
        listener.group_begins,
        lambda arguments, result: listener.group_ends(arguments, result[0] if result else None),
    )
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
