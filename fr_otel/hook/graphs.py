"""CUDA graphs that hold ops. The recorder shows nothing of a replay, so replays are counted here.

Replays have no spans. An op that some ranks replay and others call may give the verdict `unknown`.
"""

import functools
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_otel import stderr
from fr_otel.hook.calls import Calls
from fr_otel.hook.guard import guarded, hide_own_frame
from fr_otel.hook.torch import counts, cuda, recorders
from fr_otel.hook.torch.dynamo import never_compiled
from fr_otel.hook.torch.marks import KEPT, Mark

# The attribute of a graph that says, for each group with an op in it, how many collectives it holds.
_HELD = "_fr_otel_collectives"


class Replay(NamedTuple):
    start_ns: int
    at: float
    site: int | None
    # For each of its groups: how many collectives all replays up to this one have held. 0 for sends alone.
    numbers: dict[str, int]
    # The marks before and after it.
    marks: tuple[Mark, Mark]


class Graphs:
    """The thread that captures or replays adds to this, and the hook's thread reads it."""

    def __init__(self, calls: Calls) -> None:
        # By group: the collectives that replays have launched, and the number of the last one captured.
        self.launched: dict[str, int] = {}
        self.captured_until: dict[str, int] = {}
        self.replays: deque[Replay] = deque(maxlen=KEPT // 2)
        self._calls = calls
        self._before_capture: dict[str, int] = {}

    @guarded("following a CUDA graph")
    def capture_begins(self) -> None:
        self._before_capture = counts.entered()
        self._calls.captured.clear()

    @guarded("following a CUDA graph")
    def capture_ends(self, graph: Any) -> None:
        held = dict.fromkeys(self._calls.captured, 0)
        for name, entered in counts.entered().items():
            if count := entered - self._before_capture.get(name, 0):
                held[name], self.captured_until[name] = count, entered
                self.launched.setdefault(name, 0)
        setattr(graph, _HELD, (held, cuda.device_in_use()) if held else None)
        cuda.has_orphans |= bool(held)
        targets = filter(None, map(self._calls.targets.get, held))
        if any(target.has_p2p for target in targets) and recorders.is_legacy_nccl("nccl"):
            stderr.say_once(
                "torch may log a CUDA error when its record of a captured send is read; it is harmless"
            )

    def replay(self, held: dict[str, int], device: int, launch: Callable[[], None]) -> None:
        marks, sites, launched = self._calls.marks, self._calls.sites, self.launched
        site = sites.here() if sites else None
        before, after = Mark(), Mark()
        if marks and device >= 0:
            marks.record(device, before)
        start_ns, at = time.time_ns(), time.monotonic()
        launch()
        if marks and device >= 0:
            marks.record(device, after)
        numbers = {name: count and launched.get(name, 0) + count for name, count in held.items()}
        self.replays.append(Replay(start_ns, at, site, numbers, (before, after)))
        launched.update(item for item in numbers.items() if item[1])


# Set while a session follows graphs.
watching: Graphs | None = None


def _capture_method(original: Callable[..., Any], begins: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        goes_on = False
        if begins:
            cuda.capture_begins(self)
            if watching:
                watching.capture_begins()
        try:
            result = original(self, *args, **kwargs)
            goes_on = begins
            return result
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if not goes_on:
                if watching and id(self) in cuda.capturing:
                    watching.capture_ends(self)
                cuda.capture_ends(self)

    return method


def _replay_method(original: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(original)
    def replay(self: Any) -> None:
        graphs, held = watching, getattr(self, _HELD, None)
        try:
            if graphs and held:
                graphs.replay(held[0], held[1], functools.partial(original, self))
            else:
                original(self)
        except BaseException as error:
            hide_own_frame(error)
            raise

    return replay


@functools.cache
def follow() -> None:
    graph = sys.modules["torch"].cuda.CUDAGraph
    # From 2.14 a capture can also be ended in two halves.
    for name in ("capture_begin", "capture_end", "capture_end_post"):
        if name in vars(graph):
            setattr(graph, name, _capture_method(vars(graph)[name], name == "capture_begin"))
    graph.replay = _replay_method(graph.replay)
