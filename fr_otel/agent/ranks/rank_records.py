"""What the hook's messages say about one rank's ops, steps and pace."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.starvation import Starvation
from fr_otel.config import Settings
from fr_otel.host.processes import Process
from fr_otel.model.pace import Pace
from fr_otel.model.record import Frame, Kind, Record
from fr_otel.model.snapshot import (
    GroupView,
)
from fr_otel.model.step_time import StepTime
from fr_otel.performance.slowdown import StepWatch
from fr_otel.recorder import untrusted
from fr_otel.recorder.context import frames
from fr_otel.recorder.counts import Statuses
from fr_otel.recorder.groups import Group
from fr_otel.recorder.in_order import InOrder
from fr_otel.recorder.line_samples import LineSampler
from fr_otel.recorder.op_log import OpLog
from fr_otel.recorder.pace_tracker import PaceTracker
from fr_otel.scrub import scrubbed
from fr_otel.text import group_name, without_remake
from fr_otel.wire import GRAPH_LANE, TORCHCOMMS, Message

# After its recorder has been fetched, a silent rank's records count as current for this long.
_FETCH_HOLDS_S = 5.0
_MOST_CONTINUED = 256


class LastDump(NamedTuple):
    data: bytes
    statuses: Statuses
    # The worker server's request for this recorder, and whether that gives its ring or only its status.
    server_request: str | None
    server_gives_ring: bool
    fetched_at: float = 0.0


class RankRecords:
    """Holds one rank's op log, its last dumps and its pace. Its tracker feeds it."""

    def __init__(self, hello: Hello, settings: Settings) -> None:
        self.op_log = OpLog(settings.idle_groups, hello.since_ns, hello.sent_until_ns)
        self.dumps: dict[str, LastDump] = {}
        self.pace: Pace | None = None
        self.paced_at = 0.0
        # The recorders have not changed since they were dumped.
        self.current = False
        self.hides_p2p = self.step_is_counted = False
        # How many ops the hook has seen the recorders count, and not yet dumped.
        self.unread = 0
        # The back ends whose ops are not seen; None for all.
        self.unrecorded: tuple[str, ...] | None = None
        self._hello = hello
        self.lines = LineSampler()
        self._in_order = InOrder()
        # By a group's first key: its latest one, and its collectives before that and under it.
        self._numbered: dict[str, tuple[str, int, int]] = {}
        self._measured: Pace | None = None
        self._starvation = Starvation()
        self.step_watch = StepWatch(settings.stall_seconds)
        self._pace = PaceTracker(self.op_log.gpu.wait_of, on_step=self._see_step)
        # What has happened since `take_news` was last called.
        self._new_steps: list[tuple[int, int, float]] = []
        self._ended: list[tuple[Record, Group]] = []

    def hear_news(self, news: Message, calls: bytes) -> None:
        op_log = self.op_log
        op_log.context.sites += frames(news.get("sites", ()))
        for event in news.get("groups", ()):
            op_log.groups.apply(event)
        for number, start_ns, began_at in news.get("steps", ()):
            op_log.context.add_step(int(number), int(start_ns))
            self._new_steps.append((int(number), int(start_ns), float(began_at)))
        for at_ns, site in news.get("backwards", ()):
            op_log.context.add_backward(int(at_ns), int(site))
        op_log.context.add_calls(calls)
        for from_ns, until_ns in news.get("captures", ()):
            op_log.context.add_capture(int(from_ns), int(until_ns))
        for before_ns, after_ns, at_ns, error in news.get("failures", ()):
            op_log.failures.append((int(before_ns), int(after_ns), int(at_ns), scrubbed(error)))
        op_log.gpu.add_timed(news.get("timed_ops", ()))
        self._pace.steps.add_timed_steps(news.get("timed_steps", ()))
        self._pace.steps.add_pauses(news.get("pauses", ()))
        if "stamps" in news:
            op_log.probing = True
            op_log.add_stamps(news["stamps"])
        op_log.add_own_ops(news.get("ops", ()))

    def hear_report(self, report: Message, reported_at: float, now: float, now_ns: int) -> None:
        op_log = self.op_log
        self.unread = int(report["unread"])
        self.current = bool(report.get("current", self.current))
        self.hides_p2p = bool(report.get("hides_p2p", self.hides_p2p))
        self.step_is_counted = bool(report.get("step_is_counted", self.step_is_counted))
        if "unrecorded" in report and self._hello.ring_size:
            self.unrecorded = tuple(map(str, report["unrecorded"]))
        if "counts" in report:
            op_log.set_counts(report["counts"], reported_at, now_ns)
        op_log.probing = bool(report.get("probe", op_log.probing))
        op_log.context.sites += frames(report.get("sites", ()))
        if "open_ops" in report:
            op_log.own.set_open(report["open_ops"], reported_at)
        op_log.set_lanes(report.get("lanes", ()))
        op_log.set_errors(report.get("errors", {}))
        op_log.gpu.timed = bool(report.get("timed", op_log.gpu.timed))
        if "marks" in report:
            op_log.gpu.set_marks(report["marks"])
        if replayed := report.get("replayed"):
            op_log.gpu.finished(int(replayed[0]), min(now, float(replayed[1])))
        if self.current:
            op_log.confirm(reported_at)

    def hear_dump(self, message: Message, blob: bytes) -> None:
        recorder, server_request = str(message["recorder"])[:40], message.get("server_request")
        self.op_log.probing |= bool(message.get("probe"))
        top, _ = self._absorb(recorder, blob, float(message["taken_at"]), int(message["taken_ns"]))
        whole = bool(message.get("server_gives_ring"))
        statuses = untrusted.statuses(top) if server_request and not whole else {}
        self.dumps[recorder] = LastDump(
            blob, statuses, str(server_request) if server_request else None, whole
        )

    def _absorb(
        self, recorder: str, blob: bytes, taken_at: float, taken_ns: int
    ) -> tuple[dict[str, Any], bool]:
        """The dump's top level, and whether it showed anything new."""
        top, entries = self.op_log.decode(recorder, blob)
        for name, (backend, text) in untrusted.groups(top).items() if recorder == TORCHCOMMS else ():
            if self._hello.rank in (ranks := untrusted.parse_ranks(text)):
                self.op_log.groups.learn(name, backend, ranks)
        return top, self.op_log.absorb(recorder, entries, taken_at, taken_ns)

    def take_from_server(
        self, recorder: str, blob: bytes, silent_since: float, taken_at: float, taken_ns: int
    ) -> bool:
        """Takes a dump or a status from torch's worker server. Returns whether it shows anything new."""
        last = self.dumps[recorder]
        if last.server_gives_ring:
            _, moved = self._absorb(recorder, blob, taken_at, taken_ns)
            self.dumps[recorder] = last._replace(data=blob, fetched_at=taken_at)
        else:
            statuses = untrusted.statuses(untrusted.decode(blob))
            moved = statuses != last.statuses
            if self.op_log.absorb_status(recorder, last.statuses, statuses, silent_since, taken_at, taken_ns):
                self.dumps[recorder] = last._replace(statuses=statuses, fetched_at=taken_at)
        return moved

    def were_fetched(self, silent_since: float, now: float) -> bool:
        """Whether the worker server has lately told all that a silent hook has not."""
        fetches = [dump.fetched_at for dump in self.dumps.values()]
        fresh = bool(fetches) and min(fetches) > max(silent_since, now - _FETCH_HOLDS_S)
        # The status does not count replays.
        return fresh and not any(GRAPH_LANE in group.lanes for group in self.op_log.groups.recent.values())

    def collect(self, now: float, final: bool) -> None:
        """Moves the ops that have ended out of the op log. `final`: the rank has left."""
        ended = self.op_log.release(now, final)
        self._ended += ended
        until_ns = math.inf if final else self.op_log.released_until_ns
        in_order = self._in_order.take(ended, until_ns)
        for record, group in in_order:
            self._pace.add(self._continued(record), len(group.ranks or ()))
        self.lines.add(record for record, _ in in_order)

    def _continued(self, record: Record) -> Record:
        """For its pace, a group that was remade is the same one, and its collectives are numbered on."""
        if self.op_log.groups.world == 1:
            return record
        name = without_remake(record.group)
        if name not in self._numbered and len(self._numbered) < _MOST_CONTINUED:
            first = self.op_log.groups.by_key.get(name)
            self._numbered[name] = name, 0, first.entered if first else 0
        key, before, last = self._numbered.get(name, (record.group, 0, 0))
        before, last = (before, last) if key == record.group else (before + last, 0)
        if record.kind is Kind.COLLECTIVE and name in self._numbered:
            self._numbered[name] = record.group, before, max(last, record.seq)
            return record._replace(group=name, seq=record.seq and before + record.seq)
        return record._replace(group=name)

    def see_running(self, stack: tuple[Frame, ...], now: float) -> None:
        """Takes the stack of a rank that makes progress, as a sample of where its time goes."""
        if self.pace:
            self._pace.loading.see(stack, now)

    def measure_pace(self, now: float, now_ns: int, process: Process | None) -> None:
        if now - self.paced_at < 1:
            return
        pace, self.paced_at = self._pace.pace(), now
        if process:
            self._starvation.see(process.queued_s, now, has_stepped=pace is not self._measured)
        self._measured = pace
        self.pace = pace and replace(pace, starved=self._starvation.share, slowdown=self.step_watch.slowdown)

    def _see_step(self, number: int, inferred: bool, step: StepTime) -> None:
        """Passes a step's times on.

        Groups go by their descriptions here, which all ranks and all runs of a job have in common.
        """
        known = self.op_log.groups.by_key
        ops = tuple(
            op._replace(group=group_name(known[op.group].desc if op.group in known else "", op.group))
            for op in step.ops
        )
        self.step_watch.add(number, inferred, replace(step, ops=ops))

    def take_news(self) -> tuple[list[tuple[int, int, float]], list[tuple[Record, Group]]]:
        """The steps that have begun and the ops that have ended since the last call."""
        news = self._new_steps, self._ended
        self._new_steps, self._ended = [], []
        return news

    def sees_p2p(self, groups: Iterable[GroupView]) -> bool:
        """Whether the rank's sends and recvs are recorded.

        A job with a device's back end is taken to send and receive on that one.
        """
        if self.hides_p2p:
            return False
        on_gloo = "gloo" in self.dumps and all(group.backend in ("gloo", "") for group in groups)
        return not on_gloo or self._hello.records_p2p or self.op_log.probing
