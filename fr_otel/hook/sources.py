"""Which recorders this rank's groups write to, how each is read, and what cannot be seen."""

import sys
import time

from fr_otel.config import Settings
from fr_otel.hook.calls import Calls
from fr_otel.hook.groups import Groups
from fr_otel.hook.guard import swallow
from fr_otel.hook.poller import Dump, Poller
from fr_otel.hook.torch import counts, cuda, recorders
from fr_otel.hook.torch.recorders import Recorder
from fr_otel.wire import TORCHCOMMS, Message

_COUNTS_EVERY_S = 0.2
_RAREST_DUMP_S = 5.0
_LOOK_S = 0.02


class Sources:
    def __init__(self, groups: Groups, calls: Calls) -> None:
        self.pollers: dict[str, Poller] = {}
        self._groups = groups
        self._calls = calls
        self._nccl_destroyed = 0
        self.settings = Settings()
        # The name of each back end's recorder.
        self._names: dict[str, str | None] = {}
        self._tried_torchcomms = False
        self._counted: Recorder | None = None
        self._counts: dict[str, tuple[int, int | None]] = {}
        self._counted_at = self._counts_changed_at = 0.0
        self._notes: list[str] = []

    @property
    def changed_at(self) -> float:
        return max([self._counts_changed_at, *(poller.changed_at for poller in self.pollers.values())])

    @property
    def busy(self) -> bool:
        """Whether an op may be unfinished. Counters alone do not always tell."""
        return self._counted is not None or any(poller.busy for poller in self.pollers.values())

    @property
    def nccl_busy(self) -> bool:
        counted = any(unfinished != 0 for _, unfinished in self._counts.values())
        return counted or any(poller.busy for name, poller in self.pollers.items() if name.startswith("nccl"))

    def state(self) -> Message:
        read = {*self.pollers, self._counted.name if self._counted else ""}
        return {
            "current": all(poller.current for poller in self.pollers.values()),
            "unrecorded": sorted(backend for backend, name in self._names.items() if name not in read),
            "counts": self._counts,
            "hides_p2p": bool(self._counted) and any(t.has_p2p for t in list(self._calls.targets.values())),
            "timed": recorders.times_ops(),
            "notes": list(self._notes),
        }

    def read(self, now: float) -> list[tuple[Recorder, Dump]]:
        self._drop_unsafe_ring()
        self._find()
        dumps = []
        for name, poller in list(self.pollers.items()):
            try:
                if now >= poller.affordable_at:
                    poller.check(now)
                if dump := poller.dump_if_due(now):
                    dumps.append((poller.recorder, dump))
            except Exception as error:
                del self.pollers[name]
                swallow(f"reading the {name} recorder", error)
        if self._counted and now - self._counted_at >= _COUNTS_EVERY_S:
            self._count(self._counted)
        return dumps

    def settle(self, patient: bool) -> None:
        """Waits briefly, until no status shows an unfinished op."""
        began, busy = time.monotonic(), list(self.pollers.values())
        while busy:
            now = time.monotonic()
            for poller in busy:
                poller.check(now)
            waited_s = now - began
            busy = [p for p in busy if p.busy and waited_s < (p.recorder.lag_s if patient else _LOOK_S)]
            # The status can change just before the entry does.
            time.sleep(_LOOK_S)

    def _count(self, recorder: Recorder) -> None:
        self._counted_at = time.monotonic()
        try:
            with_p2p = {name for name, target in list(self._calls.targets.items()) if target.has_p2p}
            found = counts.read(self._groups.live, recorder.status, with_p2p)
        except Exception as error:
            self._counted, found = None, {}
            swallow("reading NCCL's counters", error)
        if found != self._counts:
            self._counts, self._counts_changed_at = found, self._counted_at

    def _drop_unsafe_ring(self) -> None:
        """Stops dumping a ring that has become unsafe to dump. `_find` then takes up its counters."""
        poller = self.pollers.get("nccl")
        destroyed, self._nccl_destroyed = self._nccl_destroyed, self._groups.nccl_destroyed
        if poller and destroyed != self._nccl_destroyed:
            poller.check(time.monotonic())
            cuda.has_orphans |= poller.busy
        if poller and cuda.events_may_be_freed():
            del self.pollers["nccl"]
            self._names = {backend: name for backend, name in self._names.items() if name != "nccl"}

    def _find(self) -> None:
        for backend in sorted(self._groups.backends - self._names.keys()):
            recorder = recorders.find(backend, self.settings.full_dumps)
            self._names[backend] = recorder.name if recorder else None
            if recorder is None:
                version = sys.modules["torch"].__version__
                since = "2.8" if backend == "gloo" else "2.16"
                self._notes.append(f"torch {version} does not record this {backend} back end; {since} does")
            elif recorder.ring is None:
                self._counted = recorder
                # Counters mislead once a group has had a send or recv, so none may go unnoticed.
                self._calls.samples_all = True
                self._notes.append(
                    f"{recorder.hazard}, so reading NCCL's records could harm the job. Only its counters "
                    "are read: a rank that falls behind is named, but there are no spans or durations"
                )
            else:
                self._poll(recorder)
        if not self._tried_torchcomms and "torchcomms.hooks" in sys.modules:
            recorder = None if TORCHCOMMS in self.pollers else recorders.torchcomms()
            self._tried_torchcomms = bool(recorder) or TORCHCOMMS in self.pollers
            if recorder:
                self._poll(recorder)

    def _poll(self, recorder: Recorder) -> None:
        longest_s = min(_RAREST_DUMP_S, self.settings.stall_seconds / 6)
        self.pollers.setdefault(recorder.name, Poller(recorder, recorders.ring_size(), longest_s))
