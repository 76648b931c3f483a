"""What the recorder does not show: calls that block the host, splits, graph replays, and the GPU's place."""

import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fr_otel.hook import steps
from fr_otel.hook.calls import Call, Calls
from fr_otel.hook.graphs import Graphs, Replay
from fr_otel.hook.groups import Groups
from fr_otel.hook.torch import counts, cuda, intercepts, recorders
from fr_otel.hook.torch.backlog import Backlog
from fr_otel.hook.torch.marks import Mark
from fr_otel.hook.torch.state import tables
from fr_otel.model.record import CONNECT, REPLAY, SPLIT, UNKNOWN_OP, Stage
from fr_otel.wire import BATCH, GRAPH_LANE, SPLIT_LANE, Message

# A call that has not returned after this long is blocked, and a rank that has not moved stands still.
_STILL_S = 0.7
# The code that issues ops from C++.
_NATIVE_CALLERS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    "/hook/torch/intercepts.py",
    "/hook/torch/legacy/",
)


class Unrecorded:
    """Only the hook's thread uses this, but for `split_begins` and `split_ends`."""

    def __init__(self, groups: Groups, calls: Calls, graphs: Graphs) -> None:
        # When a split or a replay last began or ended.
        self.changed_at = 0.0
        # The rank is in a split that keeps the GIL, so the hook will be silent until that ends.
        self.keeps_gil = False
        self.backlog = Backlog()
        self.training_thread = threading.get_ident()
        self._groups = groups
        self._calls = calls
        self._graphs = graphs
        # By parent group: the splits that this rank has entered. Then the one that it is in.
        self._splits: dict[str, int] = {}
        self._splitting: Message | None = None
        # What the last look at the marks found, and the newest mark and replay at that time.
        self._passed: dict[Mark, bool] = {}
        self._marks: list[tuple[int, int, bool]] = []
        self._looked_after: tuple[Any, ...] = ()
        self._finished: Replay | None = None
        self._finished_at = 0.0
        self._first_seen: dict[object, tuple[int, float]] = {}

    def split_begins(self, parent: str, called: str, keeps_gil: bool = False) -> None:
        """Notes a split.

        Splitting a communicator is a collective of the parent group, for non-members too.
        """
        self._splits[parent] = number = self._splits.get(parent, 0) + 1
        self.changed_at = at = time.monotonic()
        row = {"group": parent, "lane": SPLIT_LANE, "op": SPLIT, "called": called, "seq": number}
        self._splitting = {**row, "stage": Stage.CONNECTING, "start_ns": time.time_ns(), "at": at}
        self.keeps_gil = keeps_gil

    def split_ends(self) -> None:
        self._splitting, self.keeps_gil, self.changed_at = None, False, time.monotonic()

    def forget_groups(self) -> None:
        """Forgets the destroyed groups, whose names will be used again."""
        self._splits, self._graphs.launched, self._graphs.captured_until = {}, {}, {}
        self._graphs.replays.clear()
        self.backlog.look_away()

    def may_split(self, parent: str) -> None:
        """A rank that never comes to the first split must be seen to be behind."""
        self._splits.setdefault(parent, 0)

    def blocked(self, now: float) -> list[Message]:
        """The calls to NCCL that do not return."""
        if not self._groups.has_nccl:
            return []
        frames = sys._current_frames()
        frames.pop(threading.get_ident(), None)
        found = [
            row
            for thread, call in list(self._calls.latest.items())
            for row in self._blocked_in(call, frames.get(thread))
        ]
        if not (found or intercepts.has_hooks()) and any(map(_calls_native_code, frames.values())):
            found = list(self._counted_but_not_launched())
        # Each gets the time at which it was first seen, so that its row stays the same.
        earlier, self._first_seen = self._first_seen, {}
        for row in found:
            key = tuple(row.values())
            since_ns = row.get("start_ns") or time.time_ns()
            since = earlier.get(key) or (since_ns, now - (time.time_ns() - since_ns) / 1e9)
            row["start_ns"], row["at"] = self._first_seen[key] = since
        return [{**row, "stage": Stage.CONNECTING} for row in found if now - row["at"] >= _STILL_S]

    def _blocked_in(self, call: Call, frame: FrameType | None) -> Iterator[Message]:
        target = call.target
        row = {"group": target.name, "seq": 0, "start_ns": call.before_ns, "site": call.site}
        if time.time_ns() - call.before_ns < _STILL_S * 1e9:
            return
        if call.after_ns:
            # A batch is launched as its block ends, outside any call that is followed.
            if call.device >= 0 and frame and frame.f_code.co_name == "_coalescing_manager":
                yield {**row, "op": BATCH}
            return
        if call.code and not _is_still_in(call, frame):
            if not call.after_ns:
                self._calls.raised(call)
            return
        # A barrier has no tensor to show which back end it goes to.
        group = counts.nccl_groups().get(target.name) if call.device >= 0 or not target.on_gloo else None
        if group is None:
            return
        intercepts.describe(call)
        if call.op not in intercepts.P2P:
            # nccl2's recorder has the op by now, and numbers it in its own way.
            if recorders.is_legacy_nccl("nccl"):
                row["seq"] = counts.entered_in(group)
            yield {**row, "op": call.op}
        elif not target.used and group.bound_device_id is None and _needs_all_members(group):
            yield {**row, "op": CONNECT}
        else:
            yield {**row, "op": call.op[:4], "peer": call.peer if call.peer >= 0 else None}

    def _counted_but_not_launched(self) -> Iterator[Message]:
        """Where torch has no hooks: a group's counter moves before NCCL connects, and its status after."""
        for name, (entered, launched) in counts.entered_and_launched().items():
            target = self._calls.targets.get(name)
            # The status shows a group's two counters in turn once it has had a send or recv.
            if entered > max(launched, self._graphs.captured_until.get(name, 0)) and not (
                target and target.has_p2p
            ):
                yield {"group": name, "op": UNKNOWN_OP, "seq": entered}

    def look_at_gpu(self, now: float, busy: bool, moved_at: float) -> bool:
        """Queries the marks if the rank stands still with work queued, and returns whether they show news.

        `busy` is whether the recorder has an unfinished op, and `moved_at` when it last changed.
        """
        calls, replays = self._calls, self._graphs.replays
        mark = calls.marks.recent[-1] if calls.marks and calls.marks.recent else None
        replay = replays[-1] if replays else None
        self.changed_at = max(self.changed_at, replay.at if replay else 0.0)
        self._watch_backlog(now, replay)
        before = self._passed
        if (mark, replay) != self._looked_after:
            self._passed, self._looked_after = {}, (mark, replay)
        still = now - max(moved_at if busy else 0.0, replay.at if replay else 0.0) >= _STILL_S
        if calls.marks and still and (busy or replay is not self._finished):
            self._passed = cuda.safely(calls.marks.read) or {}
        elif not still:
            self._passed = {}
        if self._passed == before:
            return False
        passed = self._passed
        self._marks = [
            (call.before_ns, call.after_ns, is_passed)
            for call, is_passed in passed.items()
            if isinstance(call, Call) and call.before_ns
        ]
        done = [one for one in list(replays) if passed.get(one.marks[1], True)]
        if passed and done and done[-1] is not self._finished:
            self._finished, self._finished_at = done[-1], now
            self.changed_at = now
        return True

    def _watch_backlog(self, now: float, replay: Replay | None) -> None:
        """Watches the GPU's backlog while the training thread stands still.

        Another thread's ops, such as a heartbeat, do not count.
        """
        calls = self._calls
        call, step = calls.latest.get(self.training_thread), steps.latest
        since_call_s = abs(time.time_ns() - call.before_ns) / 1e9 if call else _STILL_S
        still_s = min(since_call_s, now - max(step[2] if step else 0.0, replay.at if replay else 0.0))
        if calls.marks and calls.device >= 0 and self._groups.live and still_s >= _STILL_S:
            self.backlog.look(calls.device, calls.marks.own_stream(calls.device))
        else:
            self.backlog.look_away()

    def _open_replays(self) -> Iterator[Message]:
        """The first unfinished replay of each group."""
        shown = set()
        for replay in list(self._graphs.replays) if self._passed else ():
            before, after = (self._passed.get(mark) for mark in replay.marks)
            for name, number in replay.numbers.items() if after is False else ():
                if name not in shown:
                    shown.add(name)
                    row = {
                        "group": name,
                        "lane": GRAPH_LANE,
                        "op": REPLAY,
                        "seq": number,
                        "site": replay.site,
                    }
                    stage = Stage.QUEUED if before is False else Stage.STARTED
                    yield {**row, "stage": stage, "start_ns": replay.start_ns, "at": replay.at}

    def _gloo_transfers(self) -> Iterator[Message]:
        """Yields the open sends and recvs of gloo's groups beside NCCL's, where the probe does not run."""
        for call, since_at in list(self._calls.waited_for.values()):
            if call.op in intercepts.P2P and not recorders.has_recorder_per_backend():
                row = {"group": call.target.name, "op": call.op[:4], "seq": 0}
                peer = call.peer if call.peer >= 0 else None
                yield {**row, "peer": peer, "site": call.site, "start_ns": call.before_ns, "at": since_at}

    def state(self, now: float, busy: bool) -> Message:
        live, graphs = self._groups.live, self._graphs
        self._calls.last_work = None
        splitting = self._splitting
        rows = [*self.blocked(now), *self._open_replays(), *filter(None, [splitting])]
        rows += self._gloo_transfers() if self._groups.has_nccl else ()
        # Without marks, only the count of replays is known, and not whether they have finished.
        unfinished = 0 if self._calls.marks else None
        lanes: list[tuple[str, str, int, int | None]]
        lanes = [(name, SPLIT_LANE, count, 0) for name, count in list(self._splits.items())]
        lanes += [(name, GRAPH_LANE, count, unfinished) for name, count in list(graphs.launched.items())]
        errors = counts.errors() if busy else {}
        if self._calls.marks and (code := self._calls.marks.error):
            # nccl2 flags the rank's own CUDA error as it does the network's.
            errors = dict.fromkeys(errors, f"CUDA error {code}")
        return {
            "open_ops": [{**row, "key": group["key"]} for row in rows if (group := live.get(row["group"]))],
            "lanes": [(group["key"], *rest) for name, *rest in lanes if (group := live.get(name))],
            "keeps_gil": self.keeps_gil,
            "marks": self._marks,
            "gpu_behind_since": self.backlog.since,
            "replayed": self._finished and (self._finished.start_ns, self._finished_at),
            "errors": {group["key"]: error for name, error in errors.items() if (group := live.get(name))},
        }


def _is_still_in(call: Call, frame: FrameType | None) -> bool:
    while frame and (frame.f_code, frame.f_lasti) != (call.code, call.instruction):
        frame = frame.f_back
    return frame is not None


def _calls_native_code(frame: FrameType) -> bool:
    return any(part in frame.f_code.co_filename for part in _NATIVE_CALLERS)


def _needs_all_members(group: Any) -> bool:
    """Whether a send or recv makes the whole group's communicator, and not one for its two ends."""
    return group in tables().pg_coalesce_state or not recorders.is_legacy_nccl("nccl")
