"""What NCCL's RAS adds: how many collectives each rank of the whole job has launched."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from fr_otel.host.ras import Communicator, RasReport
from fr_otel.model.snapshot import GroupView, RankSnapshot, RankState
from fr_otel.text import MOST_RANKS


def largest_size(report: RasReport) -> int:
    return max((one.size for one in report.communicators if one.size <= MOST_RANKS), default=0)


def local_ranks(report: RasReport, pids: Collection[int]) -> dict[int, int]:
    """Returns this host's ranks by pid. Of the hosts that RAS lists, it is the one with most of the pids."""
    hosts: dict[str, dict[int, int]] = defaultdict(dict)
    for (host, pid), rank in report.global_ranks(largest_size(report)).items():
        if pid in pids:
            hosts[host][pid] = rank
    best = sorted(hosts.values(), key=len, reverse=True)
    # Pods have the same pids.
    return best[0] if best and (len(best) == 1 or len(best[0]) > len(best[1])) else {}


def _launched(report: RasReport) -> dict[tuple[str, int], int]:
    totals: dict[tuple[str, int], int] = defaultdict(int)
    for member in (member for one in report.communicators for member in one.members):
        totals[member.host, member.pid] += member.launched or 0
    return totals


def _members(communicator: Communicator, ranks: Mapping[tuple[str, int], int]) -> tuple[int, ...] | None:
    known = [ranks.get((m.host, m.pid)) for m in sorted(communicator.members, key=lambda m: m.rank)]
    members = tuple(rank for rank in known if rank is not None)
    return members if len(members) == communicator.size else None


def with_counts(
    local: list[RankSnapshot], first: RasReport, last: RasReport, world_size: int, between_s: float
) -> list[RankSnapshot]:
    """Returns the local ranks and all others that RAS lists. Each stands still if its counts did."""
    ranks = {
        process: rank for process, rank in last.global_ranks(world_size).items() if 0 <= rank < world_size
    }
    views: dict[int, list[GroupView]] = defaultdict(list)
    alike: dict[tuple[int, ...], int] = defaultdict(int)
    silent = set()
    for communicator in last.communicators:
        if members := _members(communicator, ranks):
            # Every node must give a communicator the same key.
            alike[members] += 1
            key = f"{members[0]}-{members[-1]}x{len(members)}#{alike[members]}"
            for member in communicator.members:
                rank = ranks[member.host, member.pid]
                views[rank].append(
                    GroupView(key, "a communicator", "nccl", members, member.launched, counted=True)
                )
                silent |= {rank} if member.dead or member.unresponsive else set()
    before, after = _launched(first), _launched(last)
    snapshots = {rank.rank: rank for rank in local}
    for (host, pid), rank in ranks.items():
        snapshot = snapshots.get(rank) or RankSnapshot(rank, RankState.RUNNING, host, pid, host)
        if rank in silent and rank not in snapshots:
            snapshot = replace(snapshot, state=RankState.LOST)
        moved = rank not in silent and before.get((host, pid), 0) != after[host, pid]
        snapshots[rank] = replace(snapshot, groups=tuple(views[rank]), quiet_s=0.0 if moved else between_s)
    carrier = local[0].rank
    snapshots[carrier] = replace(snapshots[carrier], health=tuple(last.signals(world_size)))
    return [snapshots[rank] for rank in sorted(snapshots)]
