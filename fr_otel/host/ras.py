"""A client for RAS, the status service that NCCL runs in each rank. Its JSON needs NCCL 2.28.7."""

import json
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fr_otel.host import proc
from fr_otel.host.listeners import sole_listeners
from fr_otel.model.health import HealthSignal
from fr_otel.text import printable

# RAS waits for silent peers for as long as it is told, and its peers' peers take up to 5 s more.
_PEER_TIMEOUT_S = 2
WAIT_S = 8.0
_DEFAULT_PORT = 28028
# The job's processes share the port, and the kernel picks one for each connection. It may pick a stopped one.
_TRIES = 6
_GREETING_S = 1.0
_MOST_BYTES = 64 << 20
_MOST_NAMED = 4
# ncclResult_t. 7 is "in progress".
_ERRORS = {
    1: "a CUDA error",
    2: "a system error",
    3: "an internal error",
    4: "an invalid argument",
    5: "an invalid use",
    6: "a remote or network error",
}


@dataclass(frozen=True, slots=True)
class Member:
    # Within the communicator.
    rank: int
    # An IP address.
    host: str
    pid: int
    # Collectives that its host code has launched, of all types. None if it gave no report.
    launched: int | None = None
    error: str | None = None
    unresponsive: bool = False
    dead: bool = False


@dataclass(frozen=True, slots=True)
class Communicator:
    size: int
    members: tuple[Member, ...]


@dataclass(frozen=True, slots=True)
class RasReport:
    """The whole job's communicators. NCCL does not know their names in torch."""

    communicators: tuple[Communicator, ...]

    def global_ranks(self, world_size: int | None) -> dict[tuple[str, int], int]:
        """Returns torch's rank for each host and pid.

        Only a communicator of the whole world numbers its members as torch does.
        """
        seen = defaultdict(set)
        for communicator in self.communicators:
            if communicator.size == world_size:
                for member in communicator.members:
                    seen[member.host, member.pid].add(member.rank)
        return {process: min(ranks) for process, ranks in seen.items() if len(ranks) == 1}

    def signals(self, world_size: int | None = None) -> Iterator[HealthSignal]:
        """Yields a signal for each kind of trouble.

        Unequal counts are none, since the recorder shows those better.
        """
        troubles: dict[str, set[tuple[str, int]]] = defaultdict(set)
        for communicator in self.communicators:
            for member in communicator.members:
                if member.dead or member.unresponsive:
                    troubles["no answer from"].add((member.host, member.pid))
                elif member.error:
                    troubles[f"{member.error} in"].add((member.host, member.pid))
        ranks = self.global_ranks(world_size)
        for trouble, processes in troubles.items():
            names = ", ".join(f"pid {pid} on {host}" for host, pid in sorted(processes)[:_MOST_NAMED])
            more = f" and {len(processes) - _MOST_NAMED} more" if len(processes) > _MOST_NAMED else ""
            known = tuple(sorted(ranks[process] for process in processes if process in ranks))
            yield HealthSignal("ras", f"NCCL reports {trouble} {names}{more}", ranks=known)


def ask_ras(pids: Collection[int], wait_s: float = WAIT_S) -> RasReport | None:
    """Returns nCCL's report on the job that these local processes belong to, or None.

    The question is put once at most. No connection is made unless they alone listen on RAS's port, which a
    user's jobs on one host share.
    """
    deadline = time.monotonic() + wait_s
    port = _port(pids)
    if not (listening := sole_listeners(port, pids)):
        return None
    for _ in range(_TRIES):
        asked = False
        try:
            with socket.create_connection((min(listening.values()), port), _GREETING_S) as connection:
                _greet(connection, deadline)
                asked = True
                return parse_report(_status(connection, deadline))
        except (OSError, ValueError) as error:
            if asked or isinstance(error, ValueError):
                break
    return None


def ras_signals(pids: Collection[int], world_size: int | None) -> tuple[HealthSignal, ...]:
    """Blocks for up to WAIT_S. Only with `world_size` do the signals have ranks."""
    report = ask_ras(pids)
    return tuple(report.signals(world_size)) if report else ()


def _port(pids: Collection[int]) -> int:
    """Returns the port of RAS.

    /proc lacks the variables that a script has set since it started, but the agent has inherited them.
    """
    environments = chain(map(proc.environment, pids), [dict(os.environ)])
    address = next((found["NCCL_RAS_ADDR"] for found in environments if "NCCL_RAS_ADDR" in found), "")
    port = re.search(r":([0-9]{1,5})\s*$", address)
    return int(port[1]) if port else _DEFAULT_PORT


def _left_s(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _greet(connection: socket.socket, deadline: float) -> None:
    for command in ("SET FORMAT json", f"TIMEOUT {_PEER_TIMEOUT_S}"):
        connection.settimeout(min(_left_s(deadline), _GREETING_S))
        connection.sendall(f"{command}\n".encode())
        if not connection.recv(4096).startswith(b"OK"):
            raise ValueError(f"RAS refuses {command}")


def _status(connection: socket.socket, deadline: float) -> bytes:
    connection.sendall(b"STATUS\n")
    answer = bytearray()
    while len(answer) <= _MOST_BYTES:
        connection.settimeout(_left_s(deadline))
        if not (chunk := connection.recv(1 << 20)):
            return bytes(answer)
        answer += chunk
    raise ValueError("RAS's report is too long")


def parse_report(answer: bytes) -> RasReport:
    """Raises ValueError on anything but RAS's JSON."""
    # NCCL 2.28.9 leaves out the comma after a missing rank's last number.
    repaired = re.sub(rb'(?<=\d)(?=\n *")', b",", answer[max(answer.find(b"{"), 0) :])
    try:
        return RasReport(
            tuple(
                Communicator(
                    int(one["size"]), tuple(map(_member, one["ranks"] + one.get("missing_ranks", [])))
                )
                for one in json.loads(repaired)["communicators"]
            )
        )
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError("not a report of RAS") from error


def _member(entry: Any) -> Member:
    status = entry.get("status", entry)
    counts = entry.get("collective_counts")
    return Member(
        rank=int(entry["rank"]),
        host=printable(str(entry["host"]), 64),
        pid=int(entry["pid"]),
        launched=None if counts is None else sum(map(int, counts.values())),
        error=_ERRORS.get(status.get("async_error")) or _ERRORS.get(status.get("init_state")),
        unresponsive=status.get("unresponsive") is True,
        dead=status.get("considered_dead") is True,
    )
