"""Ranks agree on the attempt's id in the job's store, on a thread: a call may block while the job hangs.

They use the job's own client. That has the job's prefix, and costs the store no new connection.
"""

import json
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_otel.hook.torch.state import without_prefix

# After these pauses, look again whether the other ranks have moved on to a later attempt.
_RECHECKS_S = (0.2, 0.8, 2.0, 7.0, 20.0)


class Identity(NamedTuple):
    run: str
    attempt: str


class Proposal(NamedTuple):
    run: str | None
    rank: int
    world_size: int
    # How often this process called init_process_group before, and how often its launcher restarted it.
    generation: int
    restarts: int


def propose(proposal: Proposal, epoch: int = 0) -> Identity:
    number = max(proposal.restarts, epoch) + proposal.generation + 1
    return Identity(proposal.run or f"run-{os.urandom(4).hex()}", f"{number}-{os.urandom(4).hex()}")


def _key(proposal: Proposal, epoch: int, leaf: str) -> str:
    return f"fr_otel/{proposal.generation}/{epoch}/{leaf}"


def agree(store: Any, proposal: Proposal, epoch: int = 0) -> tuple[Identity, int]:
    """The first rank's proposal wins.

    torchrun's store can outlive a restart, and nodes disagree on the count of restarts. So attempts take
    numbered slots, and a slot is a past attempt's if this rank has claimed it before.
    """
    while True:
        if not store.check([_key(proposal, epoch + 1, "id")]):
            mine = propose(proposal, epoch)
            # A script may give each restart a prefix of its own, and it is still one run.
            run = without_prefix(store).compare_set("fr_otel/run", "", mine.run).decode()
            offer = json.dumps([proposal.world_size, mine.attempt])
            world_size, attempt = json.loads(store.compare_set(_key(proposal, epoch, "id"), "", offer))
            claims = store.add(_key(proposal, epoch, f"rank/{proposal.rank}"), 1)
            if claims == 1 and world_size == proposal.world_size:
                if epoch:
                    store.delete_key(_key(proposal, epoch - 1, f"rank/{proposal.rank}"))
                return Identity(run, attempt), epoch
        epoch += 1


class Agreement:
    """Holds the id once it is agreed. Only its own thread sets that."""

    def __init__(self, store: Any, proposal: Proposal, wake: Callable[[], None]) -> None:
        self.identity: Identity | None = None
        self.settled = threading.Event()
        self._proposal = proposal
        self._wake = wake
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(store,), name="fr-otel-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def join(self, timeout_s: float) -> None:
        """A daemon thread that comes back from torch's C++ while Python shuts down aborts the process."""
        self._thread.join(timeout_s)

    def _run(self, store: Any) -> None:
        try:
            self.identity, epoch = agree(store, self._proposal)
            self.settled.set()
            self._wake()
            # A rank that died early in the last attempt has just claimed that attempt's slot. That takes a
            # store which outlives the ranks, so not one that rank 0 serves.
            in_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            for pause_s in _RECHECKS_S if in_launcher or not hasattr(without_prefix(store), "port") else ():
                if self._closed.wait(pause_s):
                    return
                if store.check([_key(self._proposal, epoch + 1, "id")]):
                    self.identity, epoch = agree(store, self._proposal, epoch + 1)
                    self._wake()
        except Exception:
            # The store goes away when the job ends or fails; the agent then keeps the provisional id.
            self.settled.set()
