"""Small questions about torch's own state, and the process's."""

import os
import sys
from typing import Any

_MODULE = "torch.distributed.distributed_c10d"


def has_distributed() -> bool:
    return _MODULE in sys.modules


def python_side() -> Any:
    return sys.modules[_MODULE]


def c10d() -> Any:
    return sys.modules["torch"]._C._distributed_c10d


def tables() -> Any:
    """Returns the tables of process groups that torch keeps in Python."""
    return python_side()._world


def environment() -> dict[bytes, bytes]:
    """Returns a copy of the variables. Unlike `os.environ.copy`, it is quick, and safe from any thread."""
    return dict(os.environ._data)  # type: ignore[attr-defined]


def default_store() -> Any:
    """Returns the store that the default group was given, without the prefix that torch puts before it."""
    own = tables().pg_map.get(tables().default_pg, (None, None))[1]
    return getattr(own, "underlying_store", own)


def without_prefix(store: Any) -> Any:
    return getattr(store, "_underlying_non_prefix_store", store)


def is_in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)
