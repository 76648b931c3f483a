"""What each NCCL group's own counters say, apart from the recorder's entries."""

import pickle
import sys
from collections.abc import Callable, Container, Mapping
from itertools import islice
from typing import Any

from fr_otel.hook.groups import backends_of_group, is_nccl
from fr_otel.hook.torch.recorders import legacy_status
from fr_otel.hook.torch.state import tables
from fr_otel.wire import Message

_MOST_GROUPS = 256
_ERRORS = {"TIMEOUT": "timed out", "COMM_ERROR": "NCCL error", "REMOTE_ERROR": "another rank's NCCL error"}


def nccl_groups() -> dict[str, Any]:
    """Returns the NCCL groups by their names."""
    groups = islice(list(tables().pg_names.items()), _MOST_GROUPS)
    return {name: group for group, name in groups if is_nccl(backends_of_group(group))}


def backend_of(group: Any) -> Any:
    backend = group._get_backend(sys.modules["torch"].device("cuda"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it.
    return getattr(backend, "wrapped_pg", backend)


def entered_in(group: Any) -> int:
    """The number of the last collective that was issued or captured."""
    return int(backend_of(group)._get_sequence_number_for_group())


def entered() -> dict[str, int]:
    return {name: entered_in(group) for name, group in nccl_groups().items()}


def errors() -> dict[str, str]:
    """The groups that torch's watchdog has given up. It says so here a while before it aborts them."""
    backends = {name: backend_of(group) for name, group in nccl_groups().items()}
    found = {
        name: backend.get_error().name for name, backend in backends.items() if hasattr(backend, "get_error")
    }
    return {name: _ERRORS[error] for name, error in found.items() if error in _ERRORS}


def _statuses(status: Callable[[], bytes] | None) -> dict[str, tuple[int, int]]:
    """Returns the last op enqueued and the last completed, for each group that has had one."""
    # This pickle comes from the process's own torch.
    by_id = pickle.loads(status()).get("pg_status", {}) if status else {}
    return {
        name: (own["last_enqueued_collective"], own["last_completed_collective"])
        for name, group in nccl_groups().items()
        if (own := by_id.get(str(getattr(backend_of(group), "uid", None))))
    }


def entered_and_launched() -> dict[str, tuple[int, int]]:
    """Returns how many ops each group has entered and launched; nothing where the status cannot be read."""
    status = legacy_status()
    statuses = _statuses(status)
    return {name: (count, statuses.get(name, (0, 0))[0]) for name, count in entered().items() if status}


def read(
    live: Mapping[str, Message], status: Callable[[], bytes] | None, with_p2p: Container[str]
) -> dict[str, tuple[int, int | None]]:
    """Returns each group's last collective entered, and how many are unfinished if that is known."""
    statuses, found = _statuses(status), {}
    for name, count in entered().items():
        unfinished = None
        # The status shows a group's two counters in turn once it has had a send or recv.
        if name in statuses and name not in with_p2p:
            enqueued, completed = statuses[name]
            # Captured collectives take numbers, and are never enqueued.
            if enqueued in (count, completed):
                unfinished = max(0, enqueued - max(0, completed))
        if name in live:
            found[live[name]["key"]] = count, unfinished
    return found
