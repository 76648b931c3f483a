"""The call paths of a rank's recent ops, from the stacks that torch's own ring keeps."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fr_otel.diagnosis.stacks import call_path, site_in, users_frames, with_site_of_wait
from fr_otel.model.history import FIRST_LETTER, MOST_CALLS, Branch, Call, CallHistory
from fr_otel.model.record import Frame, Record, Status, channel_of
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.recorder import untrusted
from fr_otel.recorder.context import frames
from fr_otel.text import printable
from fr_otel.wire import Message

# As shares of the stall threshold: when the stacks are first read, and when at the latest.
_EARLIEST, _LATEST = 0.25, 0.6
_MOST_DISTINCT_CALLS = 400
_MOST_NAMES = 3
_PATIENCE_S = 2.0
# The source of libraries is read only for so many of the latest paths.
_PATHS_WITH_LIBRARIES = 4


class _Origin(NamedTuple):
    """What one op's stack says."""

    path: tuple[Frame, ...]
    site: Frame | None
    by_fsdp: bool
    # gloo runs a reduce_scatter as all_reduces.
    scatters: bool


def _origin(raw: dict[str, Any]) -> _Origin:
    stack = frames(frame[:3] for frame in untrusted.frames(raw))
    by_fsdp = any("/torch/distributed/fsdp/" in frame.file for frame in stack)
    scatters = any(f.function.startswith("reduce_scatter") for f in stack if "/torch/distributed/" in f.file)
    return _Origin(call_path(stack), site_in(stack), by_fsdp, scatters)


def _one_name(names: Sequence[str]) -> str:
    """Returns one name for modules of one size, which cannot be told apart, such as `layers.*`."""
    alike = names if len(names) == 1 else dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
    return " or ".join(alike) if len(alike) <= _MOST_NAMES and list(alike) != ["*"] else ""


class CallPaths:
    """Holds what the latest dumps with stacks showed, and when to ask for more. The tracker feeds it."""

    def __init__(self, rank: int, stall_s: float) -> None:
        self._rank = rank
        self._stall_s = stall_s
        self._after_s = _EARLIEST * stall_s
        self._asked_at = -math.inf
        self._read_ns = 0
        # By recorder, and then by the instant at which the op was issued.
        self._origins: dict[str, dict[int, _Origin]] = {}
        # By the elements of a shard.
        self._modules: dict[int, tuple[str, int]] = {}
        self._built: tuple[object, CallHistory | None] = None, None
        self._branches: tuple[Branch, ...] = ()
        # The sets of lines whose source has yet to be read. The user's own come first, as they are quick.
        self._unread: list[tuple[Frame, ...]] = []
        self._is_reading = False
        # Since when the stacks or the source have been awaited; None once both are here.
        self._awaited_since: float | None = None

    def is_awaited(self, now: float) -> bool:
        """Whether a verdict should wait for the stacks or the source.

        It does not wait for a rank or a file system that hangs.
        """
        return self._awaited_since is not None and now - self._awaited_since < _PATIENCE_S

    def lines_to_read(self) -> tuple[Frame, ...] | None:
        """The caller reads the source around them, and gives what it has found to `keep_branches`."""
        if self._is_reading or not self._unread:
            return None
        self._is_reading = True
        return self._unread.pop(0)

    def see_death(self, waits: Iterable[Record], now: float) -> None:
        """Has the source read around the op in which a rank died. Such a rank has sent no stacks."""
        if lines := tuple(record.site for record in waits if record.site and not self._origin_of(record)):
            self._unread, self._awaited_since = [lines], now

    def keep_branches(self, found: tuple[Branch, ...] | None) -> None:
        self._branches, self._is_reading = found or self._branches, False
        self._awaited_since = self._awaited_since if self._unread else None

    def is_due(self, waits_began_at: Iterable[float], now: float) -> bool:
        """Whether to ask for the stacks now, which is once for each wait that has lasted."""
        if not any(self._asked_at < at <= now - self._after_s for at in waits_began_at):
            return False
        if self._asked_at > -math.inf:
            # The last wait has ended by itself, and a job that often waits so should seldom be read.
            self._after_s = min(1.25 * self._after_s, _LATEST * self._stall_s)
        self._asked_at = self._awaited_since = now
        return True

    def take(self, message: Message, dump: bytes, stack: Sequence[Frame], now: float) -> None:
        # A pickle holds each frame once, so a stack is known by its frames' identities.
        known: dict[tuple[int, ...], _Origin] = {}
        origins = {}
        for raw in reversed(untrusted.entries(untrusted.decode(dump))[-MOST_CALLS:]):
            key = tuple(map(id, raw.get("frames") or ()))
            origins[int(raw["time_created_ns"])] = known.get(key) or known.setdefault(key, _origin(raw))
        self._origins[str(message["recorder"])[:40]] = origins
        self._read_ns = int(message["taken_ns"])
        every = (origin.path for found in self._origins.values() for origin in found.values())
        paths = list(dict.fromkeys((call_path(stack), *every)))
        own = tuple(dict.fromkeys(frame for path in paths for frame in users_frames(path[::-1])))
        others = (frame for path in paths[:_PATHS_WITH_LIBRARIES] for frame in reversed(path))
        self._unread = list(dict.fromkeys((own, tuple(dict.fromkeys((*own, *others))))))
        self._awaited_since = now
        names: dict[int, list[str]] = {}
        for name, elements in message.get("modules", ()):
            names.setdefault(int(elements), []).append(printable(name, 100))
        self._modules = {elements: (_one_name(alike), len(alike)) for elements, alike in names.items()}

    def _origin_of(self, record: Record) -> _Origin | None:
        for origins in self._origins.values():
            if found := origins.get(record.start_ns):
                return found
        return None

    def with_site(self, record: Record) -> Record:
        if (origin := self._origin_of(record)) is None:
            return record
        called = "reduce_scatter" if origin.scatters and record.op == "all_reduce" else record.called
        return record._replace(site=record.site or origin.site, called=called)

    def added_to(self, snapshot: RankSnapshot, ended: Sequence[Record]) -> RankSnapshot:
        records = tuple(map(self.with_site, snapshot.records))
        records = with_site_of_wait(records, snapshot.stack, alone=not snapshot.threads)
        calls = self._history(ended, records, has_left=snapshot.ending is not None)
        return replace(snapshot, records=records, calls=calls, branches=self._branches if calls else ())

    def _history(
        self, ended: Sequence[Record], latest: Sequence[Record], has_left: bool
    ) -> CallHistory | None:
        """The calls up to the last reading of the stacks. None if the rank has gone on since.

        A rank that has left cannot be asked, so it has the lines that the hook has noted.
        """
        waits = [record for record in latest if record.status is not Status.DONE]
        # Another thread may go on in another group while this one waits.
        newest = max((record.start_ns for record in waits or latest), default=0)
        has_paths = newest < self._read_ns
        if not (has_paths or has_left):
            return None
        key = self._read_ns, newest, [(record.start_ns, record.site) for record in waits]
        if key != self._built[0]:
            until_ns = self._read_ns if has_paths else math.inf
            records = {(r.start_ns, r.group, r.seq): r for r in (*ended, *latest) if r.start_ns <= until_ns}
            built = self._build([records[at] for at in sorted(records)[-MOST_CALLS:]], waits)
            self._built = key, replace(built, has_paths=has_paths)
        return self._built[1]

    def _path(self, record: Record) -> tuple[Frame, ...]:
        """Returns the op's call path.

        An op with no entry, or from autograd's thread, has only the line that the hook has noted.
        """
        origin = self._origin_of(record)
        return (origin and origin.path) or ((record.site,) if record.site else ())

    def _module(self, record: Record) -> tuple[str, int]:
        origin, payload = self._origin_of(record), record.payload
        sizes = (sum(map(math.prod, shapes)) for shapes in (payload.input_shapes, payload.output_shapes))
        names = (self._modules.get(size) for size in sorted(sizes))
        return next(filter(None, names if origin and origin.by_fsdp else ()), ("", 1))

    def _of_one_thread(self, records: list[Record], waits: Sequence[Record]) -> list[Record]:
        """Leaves out the groups that only another thread uses, since their ops come at any time."""

        def root(record: Record) -> tuple[str, str] | None:
            origin = self._origin_of(record)
            first = origin.path[0] if origin and origin.path and record.backward is None else None
            return first and (first.function, first.file)

        own = next(filter(None, map(root, (*waits, *records))), None)
        groups = {record.group for record in records if root(record) in (own, None)}
        return [record for record in records if record.group in groups]

    def _build(self, records: list[Record], waits: Sequence[Record]) -> CallHistory:
        places: dict[Frame, int] = {}
        calls: dict[Call, int] = {}
        channels: dict[str, tuple[int, int]] = {}
        records = self._of_one_thread(records, waits)
        # The oldest go where there are too many different ones.
        distinct: set[object] = set()
        for count, record in enumerate(reversed(records)):
            distinct.add((record.op, self._path(record)))
            if len(distinct) > _MOST_DISTINCT_CALLS:
                records = records[-count:]
                break
        order = []
        for record in records:
            key = channel_of(record, self._rank)
            channel, last = channels.get(key, (len(channels), record.seq - 1))
            channels[key] = channel, record.seq
            path = tuple(places.setdefault(frame, len(places)) for frame in self._path(record))
            known = self.with_site(record)
            site = None if known.site is None else places.setdefault(known.site, len(places))
            call = Call(
                record.op, path, channel, record.seq - last, site, *self._module(record), known.called
            )
            order.append(chr(FIRST_LETTER + calls.setdefault(call, len(calls))))
        ends = tuple((key, last) for key, (_, last) in channels.items())
        return CallHistory(tuple(places), tuple(calls), "".join(order), ends)
