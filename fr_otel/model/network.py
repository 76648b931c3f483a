"""What a node's kernel knows of its links to other hosts, and what the diagnosis makes of that."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

# TCP's pauses double from 0.2 s, so on a local network these many tries take 1.4 s and 6.2 s.
# Fewer than the first are ordinary loss, and fewer than the second are no proof.
FEWEST_TRIES, PROVING_TRIES = 3, 5


class Address(NamedTuple):
    """One that the node's ranks use."""

    ip: str
    interface: str = ""
    # The interface is off, or has no carrier.
    is_down: bool = False
    # The ranks' sockets have no port outside this range, so another is some other program's.
    ports: tuple[int, int] = (0, 65535)


class Route(NamedTuple):
    """The ranks' connections from one of the node's addresses to one of another host."""

    local: str
    peer: str
    port: int = 0
    # In a wait: how often TCP has tried in vain, up to PROVING_TRIES. With tries, `at` is when the first was
    # made. Without, it is when the last data went out, all of which has been acknowledged.
    tries: int = 0
    at: float = 0.0
    # While the job runs: the share of the time in which data was on its way, and how much.
    busy: float = 0.0
    bytes_per_s: float = 0.0


class PortCounts(NamedTuple):
    """An InfiniBand or RoCE port's counters."""

    name: str
    # Its packets went unacknowledged or came out of order, which the other end may have caused.
    timeouts: int = 0
    # Its own cable or transceiver garbled something.
    errors: int = 0


@dataclass(frozen=True, slots=True)
class Network:
    """One node's. It has a few routes only, so it does not grow with the job."""

    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    # The present time, on the clock of the routes.
    now: float = 0.0
    # The ports whose counters have risen in this wait, and by how much.
    ports: tuple[PortCounts, ...] = ()


class LoggedHost(NamedTuple):
    """What NCCL's lines in a log say of one host."""

    host: str
    addresses: tuple[str, ...] = ()
    # For each peer that has not answered it: the addresses that the error gives.
    unanswered: tuple[tuple[str, ...], ...] = ()


class End(NamedTuple):
    """One end of a link. What is not known is empty."""

    host: str
    address: str = ""
    interface: str = ""
    is_down: bool = False


class Shape(str, Enum):
    HOST = "host"  # one host is at an end of every bad link
    PAIRS = "pairs"  # nothing tells one end from the other
    PARTITION = "partition"


@dataclass(frozen=True, slots=True)
class BadLinks:
    shape: Shape
    # The first few. With a host at fault, it is the first end of each.
    pairs: tuple[tuple[End, End], ...]
    count: int
    # The ranks on the two sides of a partition, the smaller first.
    sides: tuple[tuple[int, ...], ...] = ()
    # For how long they have been dead, and whether that is long enough to give up on them.
    dead_s: float | None = None
    is_proven: bool = False

    @property
    def host(self) -> str | None:
        return self.pairs[0][0].host if self.shape is Shape.HOST and self.pairs else None
