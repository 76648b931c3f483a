"""What InfiniBand and RoCE show of a bad link: the peers that NCCL's errors name, and the ports' counters.

Both are seen at the sender, which may well be the innocent end. So they prove nothing, and name a host only
where a second sign agrees.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.link_map import LinkMap
from fr_otel.model.network import BadLinks, End, Shape
from fr_otel.model.record import Status
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind
from fr_otel.text import listed

# For text without white space. Status 12 says that the peer did not answer; the other statuses follow from
# that, or are a program's mistakes. Its wording varies by release, and only RoCE gives the two GIDs.
UNANSWERED = re.compile(
    r"completionfrompeer(?P<peer>[\w.:-]{1,100}?)(?:%[\w.-]{1,16})?(?:<\d{1,5}>)?"
    r"with(?:error|status=)(?:12(?!\d)|IBV_WC_RETRY_EXC_ERR)"
    r"(?:[\w=(),]{0,150}?localGid(?P<own_gid>[\da-f:.]{2,45})"
    r"remoteGids?(?P<gid>::ffff:(?:\d{1,3}\.){3}\d{1,3}|[\da-f:]{2,39}))?"
)
_BOTH_ENDS = "check the ports of these hosts and of their peers, and whether a peer's process had died first"
_MOST_SHOWN = 3


def with_rdma_signs(indexed: IndexedJob, known: LinkMap, verdict: Verdict) -> Verdict | None:
    """Adds what the ports' counters or NCCL's errors show. Returns None if they show nothing."""
    by_counters = _by_counters(indexed, known, verdict) if verdict.kind is VerdictKind.ALL_WAITING else None
    return _by_errors(indexed, known, verdict) or by_counters


def _short(host: str | None) -> str:
    """Returns a host's name without its domain, as NCCL prints it."""
    return (host or "").partition(".")[0]


def _naming(indexed: IndexedJob, verdict: Verdict, end: End, others: list[str], evidence: str) -> Verdict:
    ranks = [rank for rank in indexed.ranks.values() if _short(rank.host) == _short(end.host)]
    culprits = tuple(rank.rank for rank in ranks)
    end = end._replace(host=(ranks and ranks[0].host) or end.host)
    return replace(
        verdict,
        culprits=culprits,
        waiting=tuple(rank for rank in verdict.waiting if rank not in culprits),
        suspects=(),
        reason="",
        confidence=Confidence.INFERRED,
        cause=cause("link", evidence),
        links=BadLinks(Shape.HOST, tuple((end, End(other)) for other in others[:8]), len(others)),
    )


def _unanswered(indexed: IndexedJob, known: LinkMap) -> dict[str, dict[str, str]]:
    """For each host, the peers that its errors name: by host where that is known, with the address."""
    logged = indexed.job.logged_hosts
    claims = Counter(address for one in logged for address in one.addresses)
    hosts = {address: one.host for one in logged for address in one.addresses if claims[address] == 1}
    errors = [(one.host, addresses) for one in logged for addresses in one.unanswered]
    for rank in indexed.ranks.values() if not errors else ():
        texts = {record.error for record in rank.records} | {rank.ending.exception if rank.ending else None}
        for text in filter(None, texts):
            if found := UNANSWERED.search("".join(text.split())):
                errors.append((rank.host or f"the host of rank {rank.rank}", (found["peer"],)))
    named: dict[str, dict[str, str]] = defaultdict(dict)
    for host, addresses in errors:
        live = known.owner(addresses[0].removeprefix("::ffff:"))
        peer = (
            live.end.host if live else next((hosts[one] for one in addresses if one in hosts), addresses[0])
        )
        named[host][peer] = addresses[0]
    return named


def _by_errors(indexed: IndexedJob, known: LinkMap, verdict: Verdict) -> Verdict | None:
    named = _unanswered(indexed, known)
    if not named:
        return None
    naming: dict[str, list[str]] = defaultdict(list)
    for host, peers in sorted(named.items()):
        for peer in peers:
            naming[peer].append(host)
    by_count = sorted(naming, key=lambda peer: -len(naming[peer]))
    said = [f"{peer} did not answer {listed(naming[peer])}" for peer in by_count[:_MOST_SHOWN]]
    more = f"; and {len(by_count) - _MOST_SHOWN} more" if len(by_count) > _MOST_SHOWN else ""
    evidence = f"NCCL's errors say that {'; '.join(said)}{more}"
    pairs = {frozenset((host, peer)) for host, peers in named.items() for peer in peers}
    common = frozenset.intersection(*pairs) if len(pairs) > 1 else ()
    for host in common if not (indexed.on_record and indexed.job.partial) else ():
        # A host that has died of one such error does not answer either, and its other peers then name it.
        own = [rank for rank in indexed.ranks.values() if _short(rank.host) == _short(host)]
        waits_on = bool(own) and all(
            not rank.ending and any(r.status is Status.OPEN for r in rank.records) for rank in own
        )
        if len(named.get(host, ())) > 1 or (waits_on and host not in named):
            address = next((peers[host] for peers in named.values() if host in peers), "")
            others = sorted(other for pair in pairs for other in pair - {host})
            return _naming(indexed, verdict, End(host, address), others, evidence)
    return replace(verdict, cause=cause("link", evidence, advice=_BOTH_ENDS))


def _by_counters(indexed: IndexedJob, known: LinkMap, verdict: Verdict) -> Verdict | None:
    ports = [
        (known.host_of(node), port) for node, network in known.networks.items() for port in network.ports
    ]
    timed_out = {f"{host} ({port.name})": host for host, port in ports if port.timeouts}
    if not timed_out:
        return None
    evidence = f"in this wait, packets have timed out or come out of order on {listed(timed_out)}"
    garbling = {host: port for host, port in ports if port.timeouts and port.errors}
    others = sorted(set(timed_out.values()) - garbling.keys())
    if len(garbling) == 1 and others and not indexed.job.partial:
        ((host, port),) = garbling.items()
        evidence += f"; of these only {host} ({port.name}) counts errors on its own cable too"
        return _naming(indexed, verdict, End(host, interface=port.name), others, evidence)
    return replace(verdict, cause=cause("link", evidence, advice=_BOTH_ENDS))
