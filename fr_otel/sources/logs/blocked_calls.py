"""The ops that a log shows ranks to have waited in, and the groups of those ops."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.record import UNKNOWN_GROUP, UNKNOWN_OP, UNNAMED_GROUP, Payload, Record, Stage, Status
from fr_otel.model.snapshot import GroupView
from fr_otel.recorder.entries import op_name
from fr_otel.sources.logs.events import Event, InGroup, Progress, Raised, Timeout

DEFAULT = "0"
# These are numbered apart from the collectives, and the line does not name the peer.
_MESSAGES = ("send", "recv", "coalesced")
_ONE_TENSOR = ("all_reduce", "broadcast")
_CONNECT = GroupView("connect", "a new group", "nccl")
_LATE_FOR_BARRIER = re.compile(r"Ranks? ([\d, ]{1,800}) failed to pass monitoredBarrier")
_WAITED = re.compile(r"(?:Timed out waiting|monitoredBarrier in) (\d{1,10}) ?ms")
_MONITORED = "monitored_barrier"
# These two give ranks within a group. One that is also the global rank shows that those below it are too.
_CONNECTING = re.compile(r"\[(\d{1,7})\] is setting up NCCL communicator and retrieving ncclUniqueId")
_IN_STORE = GroupView("store_barrier", "the store")
_STORE_BARRIER = re.compile(r"world_size=(\d{1,7}), (?:worker_count|num_workers_joined)=(\d{1,7})")
_CHECKED = re.compile(
    r"Rank (\d{1,7}) is running collective: CollectiveFingerPrint\(SequenceNumber=(\d{1,18}),? ?"
    r"OpType=(\w{1,40})(?:, TensorShape=\[([\d, ]{0,200})\], TensorDtypes=(\w{1,30}))?"
)


def _op(timeout: Timeout) -> str:
    return op_name(timeout.op.lower()) if timeout.op else UNKNOWN_OP


def _key(event: InGroup, shared: bool) -> str:
    """Lines are taken to be of one group only where they must be."""
    if event.is_default:
        return DEFAULT
    if event.guid and shared:
        return event.guid
    seq = event.seq if isinstance(event, Timeout) else 0
    name = event.guid or event.local_id or f"unnamed-{seq}"
    # Members are listed in order, so such a rank's group also has all the ranks below it.
    return name if event.position == event.rank else f"{name}@{event.rank}"


class Waits:
    """Each rank's unfinished ops, and its view of each group that it has named."""

    def __init__(self, events: Sequence[Event], world_size: int) -> None:
        self.records: dict[int, list[Record]] = defaultdict(list)
        self.views: dict[int, dict[str, GroupView]] = defaultdict(dict)
        # For ops whose lines have no time.
        self._ended_s = min((event.at_s for event in events if event.at_s), default=time.time())
        self._world = tuple(range(world_size))
        lines = [(e.rank, e) for e in events if isinstance(e, InGroup) and e.rank is not None]
        places = {(e.guid, e.position, rank) for rank, e in lines if e.guid}
        holders: dict[tuple[str, int | None], int] = {}
        twice = {
            guid for guid, position, rank in places if holders.setdefault((guid, position), rank) != rank
        }

        progress: dict[tuple[int, str], Progress] = {}
        # Up to torch 2.13 a timeout's own line lacks the group, which the rank's next line gives.
        tagged: dict[tuple[int, int], InGroup] = {}
        for rank, event in lines:
            if isinstance(event, Progress):
                key = _key(event, event.guid not in twice)
                if event.failed is not None or (rank, key) not in progress:
                    progress[rank, key] = event
            seq = event.seq if isinstance(event, Timeout) else getattr(event, "failed", None)
            if seq is not None and (event.guid or event.local_id):
                tagged.setdefault((rank, seq), event)
        # A rank whose next line is missing was in the default group's op of that number, if it can have been.
        in_default = {seq: tag for (_, seq), tag in tagged.items() if tag.is_default}
        for rank, event in lines:
            if isinstance(event, Timeout) and event.position == rank and event.seq in in_default:
                tagged.setdefault((rank, event.seq), in_default[event.seq])
        timeouts: dict[tuple[int, str], tuple[Timeout, InGroup]] = {}
        for rank, event in sorted(lines, key=lambda line: getattr(line[1], "repeated", False)):
            if isinstance(event, Timeout):
                tag = event if event.guid else tagged.get((rank, event.seq), event)
                timeouts.setdefault((rank, _key(tag, tag.guid not in twice)), (event, tag))

        self._unnumbered = {key for (_, key), (event, _) in timeouts.items() if _op(event) in _MESSAGES}
        users = defaultdict(set)
        for rank, key in (*timeouts, *progress):
            users[key].add(rank)
        self._whole = {DEFAULT, *(key for key, ranks in users.items() if len(ranks) == world_size > 1)}
        for (rank, key), (event, tag) in timeouts.items():
            self._timed_out(rank, key, event, tag, progress.pop((rank, key), None))
        for (rank, key), counters in progress.items():
            self._counted(rank, key, counters)
        self._connecting = {event.rank for event in events if event.rank and _waited_to_connect(event)}
        if self._connecting:
            self._name_late(_CONNECT, self._connecting, [0])
        # Where as many ranks report the barrier as it has counted, the rest never came.
        counts = {
            event.rank: (int(found[1]), int(found[2]))
            for event in events
            if isinstance(event, Raised) and event.rank is not None
            if (found := _STORE_BARRIER.search(event.exception))
        }
        self._joined = set(counts) if set(counts.values()) == {(world_size, len(counts))} else set()
        if self._joined:
            self._name_late(_IN_STORE, self._joined, self._world)

    def _start_ns(self, ended_s: float | None, lasted_s: float) -> int:
        return int(max(0.0, (ended_s or self._ended_s) - lasted_s) * 1e9)

    def _view(self, rank: int, key: str, tag: InGroup, entered: int) -> None:
        self.views[rank][key] = GroupView(
            key,
            "default_pg"
            if key == DEFAULT
            else tag.desc or ("" if tag.guid or tag.local_id else UNNAMED_GROUP),
            "nccl",
            self._world if key in self._whole else None,
            None if key in self._unnumbered else entered,
        )

    def _record(self, key: str, op: str, seq: int, counters: Progress | None) -> Record:
        numbered = key not in self._unnumbered
        stage = None
        # The last op that started is known only with TORCH_NCCL_ENABLE_TIMING.
        if numbered and counters and counters.started >= 0:
            stage = Stage.STARTED if counters.started >= seq else Stage.QUEUED
        return Record(key, op, seq if numbered else 0, status=Status.OPEN, backend="nccl", stage=stage)

    def _timed_out(
        self, rank: int, key: str, event: Timeout, tag: InGroup, counters: Progress | None
    ) -> None:
        self._view(rank, key, tag, max(event.seq, counters.enqueued if counters else 0))
        inputs, outputs = (((count,),) if count else () for count in event.elements or (0, 0))
        op = _op(event)
        # The line gives the size of one tensor, and these calls may have a list of unequal ones.
        comparable = op in _ONE_TENSOR or event.op.endswith("_BASE")
        record = self._record(key, op, event.seq, counters)._replace(
            start_ns=self._start_ns(event.at_s, event.ran_s),
            payload=Payload(inputs, outputs) if comparable else Payload(),
            timeout_s=event.timeout_s,
            age_s=event.ran_s or None,
            coalesced=event.op.endswith("COALESCED"),
            site=next(iter(users_frames(event.stack)), None),
        )
        self.records[rank].append(record)
        self.records[rank].sort(key=lambda one: one.start_ns)

    def _counted(self, rank: int, key: str, counters: Progress) -> None:
        """Counters whose timeout's line is missing, or has yet to come."""
        self._view(rank, key, counters, counters.enqueued)
        if counters.failed is not None or counters.enqueued > counters.completed:
            self.records[rank].append(
                self._record(key, UNKNOWN_OP, counters.failed or counters.completed + 1, counters)
            )
        elif counters.own_signal and not self.records[rank]:
            # It gave the signal, so an op of another group has timed out on it.
            self.records[rank].append(Record("", "", 0, status=Status.OPEN, backend="nccl"))

    def failed_in_an_op(self, rank: int, raised: Raised) -> None:
        """The error explains the rank's timeout, if it has one. Otherwise its traceback names the call."""
        own = self.records[rank]
        if own:
            own[0] = own[0]._replace(error=raised.exception)
            return
        calls = [frame.function for frame in raised.stack if frame.file.endswith("distributed_c10d.py")]
        backend = "gloo" if "gloo" in raised.exception.lower() else ""
        record = Record(UNKNOWN_GROUP, calls[-1] if calls else "", 0, status=Status.OPEN, backend=backend)
        waited = _WAITED.search(raised.exception)
        age_s = int(waited[1]) / 1000 if waited else None
        record = record._replace(start_ns=self._start_ns(None, age_s or 0.0), age_s=age_s)
        checked = _CHECKED.search(raised.exception)
        if rank == 0 and (late := late_for_barrier(raised)):
            late = [one for one in late if one < len(self._world)]
            self._name_late(GroupView(_MONITORED, "rank 0 and the late ranks", "gloo"), [rank], late)
            record = record._replace(group=_MONITORED, op=_MONITORED, seq=1)
        elif rank in self._connecting:
            record = record._replace(group=_CONNECT.key, seq=1, backend="nccl")
        elif rank in self._joined:
            record = record._replace(group=_IN_STORE.key, op="barrier", seq=1)
        elif checked and int(checked[1]) == rank:
            record = _as_checked(record, checked)
            self.views[rank][record.group] = GroupView(record.group, "their group", entered=record.seq)
        own.append(record._replace(error=raised.exception, site=next(iter(users_frames(raised.stack)), None)))

    def _name_late(self, group: GroupView, waiting: Collection[int], late: Collection[int]) -> None:
        """An error has named the ranks that it waited for. They and those that waited stand for the group."""
        members = tuple(sorted({*waiting, *late}))
        for member in members:
            self.views[member][group.key] = replace(group, ranks=members, entered=int(member in waiting))


def _waited_to_connect(event: Event) -> bool:
    """For rank 0, which makes the id of a group's communicator in its first op."""
    found = isinstance(event, Raised) and event.timed_out and _CONNECTING.search(event.exception)
    return bool(found and int(found[1]) == event.rank)


def _as_checked(record: Record, checked: re.Match[str]) -> Record:
    """Returns the record with the op that the error names.

    With TORCH_DISTRIBUTED_DEBUG=DETAIL, each rank's error says which op it has issued.
    """
    op = op_name(checked[3].lower())
    record = record._replace(group="checked", op=op, seq=int(checked[2]) + 1)
    if not checked[5] or op not in _ONE_TENSOR:
        return record
    shape = tuple(map(int, re.findall(r"\d{1,18}", checked[4])))
    return record._replace(payload=Payload(input_shapes=(shape,), input_dtypes=(checked[5],)))


def late_for_barrier(raised: Raised) -> list[int]:
    found = _LATE_FOR_BARRIER.search(raised.exception)
    return [int(number) for number in re.findall(r"\d{1,7}", found[1])] if found else []
