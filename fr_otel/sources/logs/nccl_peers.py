"""NCCL's lines about the network: which host has which address, and which peer did not answer it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fr_otel.diagnosis.rdma import UNANSWERED
from fr_otel.model.network import LoggedHost
from fr_otel.sources.logs.events import Event, Remark, quoted
from fr_otel.sources.logs.lines import Line, Squeezed

# Each of NCCL's lines begins with the host, the process, the thread and the GPU.
_WRITER = re.compile(r"(?<![\w.-])([\w.-]{1,100}):\d{1,9}:\d{1,9} \[\d{1,3}\] ")
_OWN_ADDRESS = re.compile(r"NCCL INFO Bootstrap ?: Using [\w.-]{1,16}:([\da-f.:]{2,45})[<%]")


@dataclass(slots=True, kw_only=True)
class Unanswered(Remark):
    host: str
    # The peer's address, and on RoCE its GID and the host's own.
    peer: tuple[str, ...]
    own_gid: str | None


def unanswered_events(squeezed: Squeezed) -> Iterator[Unanswered]:
    """Yields one event for each pair of hosts, since NCCL repeats its error for each GPU and each channel."""
    seen = set()
    for found in UNANSWERED.finditer(squeezed.text):
        index = squeezed.index(found.start())
        line = squeezed.lines[index]
        # A line that was wrapped has its beginning in the one before.
        texts = [
            one.whole for one in squeezed.lines[max(0, index - ("NCCL WARN" not in line.whole)) : index + 1]
        ]
        writers = _WRITER.findall(" ".join(texts).partition("completion")[0])
        if writers and (key := (writers[-1], *found.groups())) not in seen:
            seen.add(key)
            yield Unanswered(
                line=line.number,
                text=quoted(line.whole),
                host=writers[-1],
                peer=tuple(filter(None, found.group("peer", "gid"))),
                own_gid=found["own_gid"],
            )


def addresses_in(lines: Iterable[Line]) -> Iterator[tuple[str, str]]:
    """Each host with its address, which NCCL_DEBUG=INFO prints at the start."""
    for line in lines:
        if (found := _OWN_ADDRESS.search(line.whole)) and (writer := _WRITER.search(line.whole)):
            yield writer[1], found[1]


def logged_hosts(events: Iterable[Event], addresses: Iterable[tuple[str, str]]) -> tuple[LoggedHost, ...]:
    """Returns each host's addresses and silent peers, or nothing if all peers answered."""
    own: dict[str, set[str]] = defaultdict(set)
    peers: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for event in events:
        if isinstance(event, Unanswered):
            peers[event.host].add(event.peer)
            # Some GIDs are an IPv4 address, which is also the one that peers may name.
            own[event.host] |= (
                {event.own_gid, event.own_gid.removeprefix("::ffff:")} if event.own_gid else set()
            )
    for host, address in addresses if peers else ():
        own[host].add(address)
    return tuple(
        LoggedHost(host, tuple(sorted(own[host])), tuple(sorted(peers[host]))) for host in sorted(own)
    )
