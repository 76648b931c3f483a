"""A rank's ops in their order, and whether its own earlier steps foretold each one."""

from collections.abc import Hashable, Iterable
from enum import IntEnum
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.mismatch import comparable_dtype, comparable_size
from fr_otel.diagnosis.stacks import call_path
from fr_otel.model.history import FIRST_LETTER, MOST_CALLS, Branch, CallHistory
from fr_otel.model.record import Frame, Kind, Record, Status, channel_of
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.model.verdict import Turn

Path = tuple[Frame, ...]


class Detail(IntEnum):
    """How much is known of where a rank's ops came from."""

    OPS = 0
    SITES = 1
    PATHS = 2


class Issued(NamedTuple):
    """One op of one rank."""

    op: str
    # Outermost first.
    path: Path
    site: Frame | None
    channel: str
    seq: int
    is_open: bool
    # The module of FSDP's op and how many are like it; for an op that only a record shows, its tensors.
    module: str = ""
    modules: int = 1
    tensors: Hashable = None
    called: str | None = None

    @property
    def is_message(self) -> bool:
        return self.op in (Kind.SEND, Kind.RECV)


def place(frame: Frame) -> tuple[str, str, int]:
    """Returns a frame without its folder, since hosts may have the same code in different ones."""
    return frame.function, frame.file.rpartition("/")[2], frame.line


def spelled(keys: Iterable[Hashable], letters: dict[Hashable, str]) -> str:
    """Returns one character for each key, so that sequences can be searched as text."""
    return "".join([letters.get(key) or letters.setdefault(key, chr(len(letters) + 1)) for key in keys])


def owner_of(indexed: IndexedJob, rank: RankSnapshot) -> RankSnapshot:
    """The rank that carries this one's history."""
    same_as = rank.calls.same_as if rank.calls else None
    return rank if same_as is None else indexed.ranks.get(same_as, rank)


def likeness(rank: RankSnapshot) -> Hashable:
    """Returns a key that is equal for ranks that made the same calls in the same order, in any groups."""
    if (calls := rank.calls) and calls.order:
        return calls.order, calls.calls, calls.frames
    groups: dict[str, int] = {}
    return tuple(
        (r.op, r.site, r.status, comparable_size(r), groups.setdefault(r.group, len(groups)))
        for r in rank.records[-64:]
    )


def _from_calls(rank: RankSnapshot, calls: CallHistory) -> list[Issued]:
    """Raises LookupError where another node has sent nonsense."""
    assert rank.calls
    paths = [tuple(calls.frames[at] for at in call.path) for call in calls.calls[:MOST_CALLS]]
    channels, seqs = [key for key, _ in rank.calls.channels], [seq for _, seq in rank.calls.channels]
    waits = {channel_of(r, rank.rank): r.seq for r in reversed(rank.records) if r.status is not Status.DONE}
    ops = []
    for letter in reversed(calls.order[-MOST_CALLS:]):
        call, path = calls.calls[ord(letter) - FIRST_LETTER], paths[ord(letter) - FIRST_LETTER]
        site = None if call.site is None else calls.frames[call.site]
        channel, seq = channels[call.channel], seqs[call.channel]
        is_open = channel in waits and seq >= waits[channel]
        module = call.module, call.modules
        ops.append(Issued(call.op, path, site, channel, seq, is_open, *module, called=call.called))
        seqs[call.channel] -= call.advance
    return ops[::-1]


def _from_records(rank: RankSnapshot) -> list[Issued]:
    def issued(record: Record) -> Issued:
        path, is_open = (record.site,) if record.site else (), record.status is not Status.DONE
        tensors = comparable_size(record), comparable_dtype(record)
        channel = channel_of(record, rank.rank)
        return Issued(
            record.op, path, record.site, channel, record.seq, is_open, tensors=tensors, called=record.called
        )

    ops = list(map(issued, rank.records[-MOST_CALLS:]))
    # Each group keeps only its latest ops, so only the stretch in which none has lost any is a history.
    firsts = {op.channel: at for at, op in reversed(list(enumerate(ops)))}
    first_open = next((at for at, op in enumerate(ops) if op.is_open), len(ops))
    return ops[min(first_open, max((at for at in firsts.values() if ops[at].seq > 1), default=0)) :]


class History:
    """Holds one rank's ops, oldest first, and after `spell` the text that stands for them."""

    def __init__(self, indexed: IndexedJob, rank: RankSnapshot) -> None:
        owner = owner_of(indexed, rank)
        self.rank = rank
        self.branches: tuple[Branch, ...] = owner.branches
        try:
            self.ops = _from_calls(rank, owner.calls) if owner.calls else []
        except LookupError:
            self.ops = []
        has_paths = bool(owner.calls and owner.calls.has_paths and (self.ops or not rank.records))
        self.has_tensors = not self.ops
        self.ops = self.ops or _from_records(rank)
        has_sites = all(op.site for op in self.ops)
        self.detail = Detail.PATHS if has_paths else Detail.SITES if has_sites else Detail.OPS
        # Otherwise only their tensors tell its ops apart.
        self.knows_calls = self.detail > Detail.OPS or not self.has_tensors or not self.ops
        # It reaches back to the rank's first op.
        self.is_whole = all(op.seq <= 1 for op in {op.channel: op for op in reversed(self.ops)}.values())
        self.calls: list[Hashable] = []
        self._text = ""

    @property
    def has_gap(self) -> bool:
        """Whether it died with its latest ops unread, but for the one that it was in."""
        same = [op.seq for op in self.ops if op.channel == self.ops[-1].channel][-2:]
        return not self.rank.records_current and len(same) == 2 and same[1] - same[0] > 1

    def mend(self, other: "History") -> None:
        """Takes what it lacks from a rank that is better known: the ops in a gap, and the calls' paths."""
        theirs = {(op.channel, op.seq): at for at, op in enumerate(other.ops)}
        if self.has_gap:
            last = self.ops[-1]
            before = other.ops[: theirs.get((last.channel, last.seq), 0)]
            self.ops, self.is_whole = [*(op._replace(is_open=False) for op in before), last], False
        if self.detail >= other.detail:
            return
        by_line = {(op.op, place(op.site)): op for op in other.ops if op.site}

        def completed(op: Issued) -> Issued:
            like = other.ops[theirs[op.channel, op.seq]] if (op.channel, op.seq) in theirs else op
            if like.op != op.op or (op.site and not (like.site and place(like.site) == place(op.site))):
                like = op
            if like is op and op.site:
                like = by_line.get((op.op, place(op.site)), op)
            return like._replace(channel=op.channel, seq=op.seq, is_open=op.is_open)

        self.ops = list(map(completed, self.ops))
        self.detail, self.knows_calls = other.detail, True

    def spell(self, detail: Detail, with_tensors: bool) -> None:
        """Decides which ops count as the same call."""
        known: dict[tuple[int, int], Hashable] = {}

        def where(op: Issued) -> Hashable:
            if (key := (id(op.path), id(op.site))) not in known:
                frames = op.path if detail is Detail.PATHS else [op.site] if detail and op.site else []
                known[key] = tuple(map(place, frames))
            return known[key]

        self.calls = [
            (op.op, where(op), op.module if detail is Detail.PATHS else "", with_tensors and op.tensors)
            for op in self.ops
        ]
        # A message's channel ends in its tag, which may count the steps.
        channels = (op.channel.rpartition(" ")[0] if op.is_message else op.channel for op in self.ops)
        self._text = spelled(zip(self.calls, channels, strict=True), {})

    def path_at(self, at: int) -> Path:
        """The path of an op. That of a wait which has no entry in the ring is in the rank's stack."""
        op, standing = self.ops[at], call_path(self.rank.stack)
        is_there = op.is_open and len(op.path) == 1 and place(op.path[0]) in map(place, standing)
        return standing if is_there else op.path

    def _foretold(self, at: int) -> set[str]:
        """What came next at the earlier times that were most like this one."""
        before, shortest, longest = self._text[:at], 0, at - 1
        while shortest < longest:
            length = (shortest + longest + 1) // 2
            if before[-length:] in before[:-1]:
                shortest = length
            else:
                longest = length - 1
        found, start = set(), -1
        while shortest and (start := before.find(before[-shortest:], start + 1, at - 1)) >= 0:
            found.add(before[start + shortest])
        return found

    def turn(self, at: int) -> Turn:
        """How the op at this position compares with the rank's earlier ones."""
        before, letter, foretold = self._text[:at], self._text[at], self._foretold(at)
        if letter in foretold:
            return Turn.USUAL
        if letter not in before:
            return Turn.NEW
        if not foretold:
            return Turn.FIRST
        # It used to come here, time after time, only by way of the op that was due.
        due = before[-1] + min(foretold)
        is_habit = before.count(due) > 1 and before.count(letter, before.find(due)) > 1
        return Turn.SHORTCUT if is_habit and before[-1] + letter not in before else Turn.UNUSUAL

    def due(self, at: int) -> int | None:
        """The position of the latest op like the one that was due here, if that was another."""
        foretold = self._foretold(at) - {self._text[at : at + 1]}
        return self._text.rfind(min(foretold), 0, at) if foretold else None

    def follows_a_step(self, at: int) -> bool | None:
        """Whether the optimizer stepped between this op and the one before. Known only for the latest ops."""
        steps = {
            (channel_of(record, self.rank.rank), record.seq): record.step for record in self.rank.records
        }
        both = [steps.get((op.channel, op.seq)) for op in self.ops[max(0, at - 1) : at + 1]]
        return None if len(both) < 2 or None in both else both[0] != both[1]

    def became_usual(self, at: int) -> bool:
        """Whether a known call has since followed the one before it again, as after a first step's set-up."""
        return self._text[at] in self._text[:at] and self._text[at - 1 : at + 1] in self._text[at + 1 :]

    def times_before(self, at: int) -> int:
        return self._text.count(self._text[at], 0, at)
