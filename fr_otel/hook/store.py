"""Ranks agree on the attempt's id in the job's store, on a thread: a call may block while the job hangs.

They use the job's own client. That has the job's prefix, and costs the store no new connection. The server
drops a client whose request fails, so they send only requests that cannot fail, whatever a key holds:
check, set, compare_set and delete_key, each with a short value of their own. `add` and `get` can fail.
"""

import contextlib
import hashlib
import os
import re
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_otel.hook.torch.state import without_prefix

# After these pauses, look again whether the other ranks have moved on to a later attempt.
_RECHECKS_S = (0.2, 0.8, 2.0, 7.0, 20.0)
_JOB_ID_S = 10.0
# The id of the latest attempt, or a word from a rank that is beginning another.
_ATTEMPT = "fr_otel/attempt"
_CLOSING_S = 0.5
_TOKEN = re.compile(rb"[0-9a-f]{8}")
# A world's size, an attempt's id and a run's name.
_OFFER = re.compile(rb"(\d{1,10}) (\d{1,10}-[0-9a-f]{8}) (.{1,1000})", re.S)


class Identity(NamedTuple):
    run: str
    attempt: str


class Proposal(NamedTuple):
    run: str | None
    rank: int
    world_size: int
    # How many attempts this process has been in before, and how many the run had before this process.
    generation: int
    restarts: int
    # The names that the agent has given out already, where no other launch can have them.
    in_use: Identity | None = None

    @property
    def number(self) -> int:
        return self.restarts + self.generation + 1


def propose(proposal: Proposal, epoch: int = 0) -> Identity:
    number = max(proposal.restarts, epoch) + proposal.generation + 1
    attempt = f"{number}-{os.urandom(4).hex()}"
    if proposal.in_use and proposal.in_use.attempt.startswith(f"{number}-"):
        attempt = proposal.in_use.attempt
    return Identity(proposal.run or f"run-{os.urandom(4).hex()}", attempt)


def _key(proposal: Proposal, epoch: int, leaf: str) -> str:
    return f"fr_otel/{proposal.generation}/{epoch}/{leaf}"


def _new_token() -> bytes:
    return os.urandom(4).hex().encode()


def _first_token(store: Any, key: str, mine: bytes) -> bytes:
    """Sets the key unless it has a token already, and returns its token. Any other value is replaced."""
    found: bytes = store.compare_set(key, "", mine)
    if not _TOKEN.fullmatch(found):
        # All who find the same damage put the same in its place.
        found = hashlib.sha256(found).hexdigest()[:8].encode()
        store.set(key, found)
    return found


def job_id(store: Any, generation: int) -> str | None:
    """Tells apart jobs that share a store under different prefixes, which torch does not let us read.

    None for a store with no prefix, or one that does not answer.
    """
    base, found = without_prefix(store), []

    def ask() -> None:
        # A script may give each restart a new prefix, so the id is handed down to the process's successor.
        inherits = generation == 0 and "TORCHELASTIC_RUN_ID" in os.environ
        slot = f"fr_otel/job/{socket.gethostname()}/{os.getppid()}/{os.environ.get('LOCAL_RANK', '')[:10]}"
        with contextlib.suppress(Exception):
            mine = _first_token(base, slot, _new_token()) if inherits else _new_token()
            found.append(token := _first_token(store, "fr_otel/job", mine))
            if inherits and token != mine:
                base.set(slot, token)

    if store is not base:
        thread = threading.Thread(target=ask, name="fr-otel-store", daemon=True)
        thread.start()
        thread.join(_JOB_ID_S)
    return found[0].decode() if found else None


def _claim(store: Any, key: str) -> bool:
    """Whether this rank is the first of its number to come to the key."""
    found = store.compare_set(key, "", mine := _new_token())
    if not _TOKEN.fullmatch(found):
        store.set(key, found := mine)
    return bool(found == mine)


def agree(store: Any, proposal: Proposal, epoch: int = 0) -> tuple[Identity, int]:
    """The first rank's proposal wins.

    torchrun's store can outlive a restart, and nodes disagree on the count of restarts. So attempts take
    numbered slots, and a slot is a past attempt's if this rank has claimed it before.
    """
    token = proposal.in_use.run.removeprefix("run-").encode() if proposal.in_use else _new_token()
    run = proposal.run or f"run-{_first_token(store, 'fr_otel/run', token).decode()}"
    while True:
        if not store.check([_key(proposal, epoch + 1, "id")]):
            mine = f"{proposal.world_size} {propose(proposal, epoch).attempt} {run[:200]}"
            won = store.compare_set(_key(proposal, epoch, "id"), "", mine.encode(errors="replace"))
            offer = _OFFER.fullmatch(won)
            is_new = _claim(store, _key(proposal, epoch, f"rank/{proposal.rank}"))
            if offer and is_new and int(offer[1]) == proposal.world_size:
                if epoch:
                    store.delete_key(_key(proposal, epoch - 1, f"rank/{proposal.rank}"))
                store.set(_ATTEMPT, offer[2])
                return Identity(offer[3].decode(errors="replace"), offer[2].decode()), epoch
        epoch += 1


def is_in_launcher() -> bool:
    """Whether torchrun serves the job's store. Otherwise it is most often rank 0 that does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def announce_new_attempt(store: Any) -> None:
    """Tells the ranks that would take this world for a remake. It comes before they can finish making it."""
    with contextlib.suppress(Exception):
        store.set(_ATTEMPT, b"new")


def has_new_attempt(store: Any, own: Identity | None) -> bool:
    """Whether another rank has begun one. A key that is missing stays so, and reads as expected."""
    with contextlib.suppress(Exception):
        return (
            own is not None and store.compare_set(_ATTEMPT, own.attempt, own.attempt) != own.attempt.encode()
        )
    return False


class _Asker:
    """A thread that uses the job's store until it is closed."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=work, name="fr-otel-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A daemon thread that comes back from torch's C++ while Python shuts down aborts the process."""
        self._closed.set()
        self._thread.join(_CLOSING_S)


class Follower(_Asker):
    """For some minutes after a remake, looks out for a rank that comes late and begins a new attempt."""

    def __init__(self, store: Any, own: Identity | None, follow: Callable[[], None]) -> None:
        def ask() -> None:
            for pause_s in (*_RECHECKS_S, *_RECHECKS_S[-1:] * 15):
                if self._closed.wait(pause_s):
                    return
                if has_new_attempt(store, own):
                    follow()
                    return

        super().__init__(ask)


class Agreement(_Asker):
    """Holds the id once it is agreed. Only its own thread sets that."""

    def __init__(self, store: Any, proposal: Proposal, wake: Callable[[], None]) -> None:
        self.identity: Identity | None = None
        self.settled = threading.Event()
        self._proposal = proposal
        self._wake = wake
        super().__init__(lambda: self._run(store))

    def _run(self, store: Any) -> None:
        try:
            self.identity, epoch = agree(store, self._proposal)
            self.settled.set()
            self._wake()
            # A rank that died early in the last attempt has just claimed that attempt's slot. That takes a
            # store which outlives the ranks, so not one that rank 0 serves.
            for pause_s in (
                _RECHECKS_S if is_in_launcher() or not hasattr(without_prefix(store), "port") else ()
            ):
                if self._closed.wait(pause_s):
                    return
                if store.check([_key(self._proposal, epoch + 1, "id")]):
                    self.identity, epoch = agree(store, self._proposal, epoch + 1)
                    self._wake()
        except Exception:
            # The store goes away when the job ends or fails; the agent then keeps the provisional id.
            self.settled.set()
