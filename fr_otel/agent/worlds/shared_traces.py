"""The traces of shared groups. Their IDs come from a group's token, so an op is one trace in all worlds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fr_otel.config import Settings
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.export.traces.absence import absence
from fr_otel.export.traces.ids import SharedIds
from fr_otel.export.traces.spans import GroupInfo, Member
from fr_otel.export.traces.tracer import Emit, Tracer
from fr_otel.model.record import UNKNOWN_OP, Frame, Kind, Record, Status
from fr_otel.model.snapshot import Sharing
from fr_otel.model.verdict import Verdict

_MOST_GROUPS, _MOST_HELD = 256, 4096
# How long a group's records wait for its token. Without one, each world has traces of its own.
_TOKEN_S = 10.0


@dataclass(slots=True)
class _Group:
    info: GroupInfo
    since: float
    # This node's ranks, by their numbers in the group.
    members: dict[int, Member] = field(default_factory=dict)
    tracer: Tracer | None = None
    held: list[tuple[int, Record]] = field(default_factory=list)


class SharedTraces:
    """Holds a tracer for each shared group, in which ranks go by their numbers in that group."""

    def __init__(self, settings: Settings, members: Mapping[int, Member], own_seed: str, emit: Emit) -> None:
        self._settings = settings
        self._members = members
        self._own_seed = own_seed
        self._emit = emit
        self._groups: dict[str, _Group] = {}

    def note(self, key: str, desc: str, rank: int, shared: Sharing, now: float) -> _Group:
        if key not in self._groups:
            self._groups[key] = _Group(GroupInfo(desc, range(shared.size)), now)
        group = self._groups[key]
        if rank in self._members and shared.member not in group.members:
            group.members[shared.member] = self._members[rank]._replace(number=shared.member)
        return group

    def add(self, rank: int, record: Record, desc: str, shared: Sharing, now: float) -> None:
        group = self.note(record.group, desc, rank, shared, now)
        if group.tracer:
            group.tracer.add(shared.member, [(record, group.info)], now)
        elif len(group.held) < _MOST_HELD:
            group.held.append((shared.member, record))

    def expire(self, tokens: Mapping[str, str | None], now: float, final: bool) -> None:
        """Sends what has got its token, or has waited long enough."""
        excess = list(self._groups)[:-_MOST_GROUPS]
        for key, group in self._groups.items():
            is_over = final or key in excess
            if group.tracer is None and (key in tokens or is_over or now - group.since > _TOKEN_S):
                ids = SharedIds(tokens.get(key) or self._own_seed + key, "", self._settings.trace_ratio)
                group.tracer = Tracer(ids, group.members, self._emit, self._settings.stall_seconds)
                for member, record in group.held:
                    group.tracer.add(member, [(record, group.info)], now)
                group.held.clear()
            if group.tracer:
                group.tracer.expire(None if is_over else now)
        for key in excess:
            del self._groups[key]

    def __contains__(self, key: str) -> bool:
        return key in self._groups

    def trace_id(self, rank: int, record: Record) -> int | None:
        group = self._groups[record.group]
        number = next((number for number, member in group.members.items() if member.rank == rank), None)
        if group.tracer is None or (number is None and record.kind is not Kind.COLLECTIVE):
            return None
        return group.tracer.trace_id(number or 0, record, group.info.ranks)

    def stuck(self, waiting: Sequence[tuple[int, Record, tuple[Frame, ...]]], quietly: bool) -> None:
        group = self._groups[waiting[0][1].group]
        numbers = {member.rank: number for number, member in group.members.items()}
        if group.tracer:
            group.tracer.stuck([(numbers[rank], op, at) for rank, op, at in waiting], group.info, quietly)

    def explain_stalls(self, indexed: IndexedJob, verdict: Verdict) -> None:
        """Gives a span to each rank of this world that a stuck op of a shared group is waiting for."""
        # Each op, with the number in the group of a member that waits in it.
        ops = [(one.waits_in, one.member) for one in verdict.outsiders]
        for stall in verdict.stalls:
            shared = indexed.view_of(stall.waiting[0], stall.record.group).shared
            ops.append((stall.record, shared.member if shared else None))
        for record, waiter in ops:
            if record and waiter is not None and record.status is Status.OPEN and record.op != UNKNOWN_OP:
                self._explain(indexed, verdict, record, waiter)

    def _explain(self, indexed: IndexedJob, verdict: Verdict, record: Record, waiter: int) -> None:
        group, absent, waits_for = self._groups.get(record.group), [], dict(verdict.waits_for)
        for rank, view in indexed.views.get(record.group, {}).items():
            if view.shared is None:
                continue
            is_behind = record.kind is Kind.COLLECTIVE and (view.entered or 0) < record.seq
            if is_behind or (record.peer_member == view.shared.member and rank in verdict.awaited):
                member, doing, stack = absence(indexed, rank, waits_for.get(rank), verdict)
                absent.append((member._replace(number=view.shared.member), doing, stack))
        if group and group.tracer:
            # The root is member 0's to send, unless nobody watches that one.
            is_unwatched = any(one.member == 0 and one.rank is None for one in verdict.outsiders)
            group.tracer.explain_stall(waiter, record, group.info, absent, is_unwatched)
