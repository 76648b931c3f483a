"""Status only: how far each NCCL group has come, where the recorder's ring cannot be read safely."""

import pickle
import sys
from collections.abc import Callable, Mapping, Set
from itertools import islice

from fr_otel.hook.groups import tables
from fr_otel.wire import Message

_MOST_GROUPS = 256


def read(
    live: Mapping[str, Message], status: Callable[[], bytes] | None, with_p2p: Set[str]
) -> dict[str, tuple[int, int | None]]:
    """For each group's key: the last collective entered, and how many are unfinished, if that is known."""
    # This pickle comes from the process's own torch.
    statuses = pickle.loads(status()).get("pg_status", {}) if status else {}
    device = sys.modules["torch"].device("cuda")
    found = {}
    for group, name in islice(list(tables().pg_names.items()), _MOST_GROUPS):
        known = live.get(name)
        if known and any(backend.startswith("nccl") for backend in known["backends"]):
            backend = group._get_backend(device)
            entered, unfinished = int(backend._get_sequence_number_for_group()), None
            # The status shows a group's two counters in turn once it has had a send or recv.
            if name not in with_p2p and (own := statuses.get(str(backend.uid))):
                enqueued, completed = own["last_enqueued_collective"], own["last_completed_collective"]
                # Captured collectives take numbers, and are never enqueued.
                if enqueued in (entered, completed):
                    unfinished = max(0, enqueued - max(0, completed))
            found[known["key"]] = entered, unfinished
    return found
