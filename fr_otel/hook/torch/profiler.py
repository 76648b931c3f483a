"""A few seconds of torch's profiler, for `fr-otel inspect profile`.

It is started and stopped on the training thread. From another thread it would need `profile_all_threads`,
which on torch 2.13 frees its events under a running op and crashes the rank.
"""

import atexit
import contextlib
import functools
import gc
import gzip
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from fr_otel import runtime
from fr_otel.hook import expected, main_thread
from fr_otel.hook.torch.dynamo import never_compiled
from fr_otel.wire import PROFILE_START_S

# gloo writes an op's end into the profiler's memory, so that must outlive the ops that began meanwhile.
_DRAIN_S = 0.5
_LONGEST_PAUSE_S = 120.0
_HANDOVER_S = 10.0
_MOST_BYTES = 256 << 20
# Each of the job's own profilers begins with one of these.
_ENTRANCES = (
    ("torch.autograd.profiler", "_prepare_profiler"),
    ("torch.autograd.profiler", "_enable_profiler"),
    ("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)


class Refused(Exception):
    """The message says why there is no trace."""


class _Profile:
    def __init__(self, gpu: bool) -> None:
        torch = sys.modules["torch"]
        if gpu and not torch.cuda.is_initialized():
            raise Refused("it does not use CUDA; leave out --gpu")
        self._native = torch._C._autograd
        self._python = torch.autograd.profiler
        # Shapes would make the profiler hold on to tensors.
        template = self._python.profile(use_kineto=True, use_device="cuda" if gpu else None)
        self._config, self._activities = template.config(), template.kineto_activities
        self._replaced: list[tuple[Any, str, Any]] = []
        self._collecting = self.running = False
        self.path = os.path.join(runtime.socket_folder(), f"{os.getpid()}-{os.urandom(4).hex()}.trace")
        self.displaced = threading.Event()
        self.stopped = threading.Event()
        self.wanted: Callable[[], bool] = lambda: True

    def _job_has_one(self) -> bool:
        if self._python._is_profiler_enabled or self._native._profiler_enabled():
            return True
        # One that is warming up has set no flag.
        kind = self._python.profile
        found = (other for other in gc.get_referrers(kind) if type(other) is kind)
        return any(getattr(other, "entered", False) and other.kineto_results is None for other in found)

    def start(self) -> None:
        if self._job_has_one():
            raise Refused("the job's own profiler is running, and there can be only one")
        self._native._prepare_profiler(self._config, self._activities)
        self._native._enable_profiler(self._config, self._activities)
        self._collecting = self.running = True
        for module_name, name in _ENTRANCES:
            if original := getattr(module := sys.modules.get(module_name), name, None):
                self._replaced.append((module, name, original))
                setattr(module, name, self._making_way(original))

    def _making_way(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @never_compiled
        def enter(*args: Any, **kwargs: Any) -> Any:
            self.displaced.set()
            if threading.current_thread() is threading.main_thread():
                with contextlib.suppress(RuntimeError):
                    self.stop()
            else:
                self.stopped.wait(_HANDOVER_S)
            return original(*args, **kwargs)

        return enter

    def pause(self) -> None:
        if self._collecting:
            self._collecting = False
            self._native._toggle_collection_dynamic(False, self._activities)

    def stop(self) -> None:
        if not self.running:
            return
        self._collecting = self.running = False
        for module, name, original in self._replaced:
            setattr(module, name, original)
        try:
            with expected.block("fr-otel inspect profile", _LONGEST_PAUSE_S):
                result = self._native._disable_profiler()
                if self.wanted():
                    result.save(self.path)
        finally:
            self.stopped.set()


_current: _Profile | None = None
_busy = threading.Lock()


def _on_main(action: Callable[[_Profile], None]) -> None:
    if _current and threading.current_thread() is threading.main_thread():
        with contextlib.suppress(RuntimeError):
            action(_current)


def _after_fork() -> None:
    """Stops the profiler in a forked child, which would otherwise collect events for as long as it lives."""
    global _current
    if _current and _current.running:
        sys.modules["torch"].autograd._enable_record_function(False)
        _current.running = False
        _current.stopped.set()
    _current = None


def _at_exit(profile: _Profile) -> None:
    profile.wanted = lambda: False
    profile.stop()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_on_main, _at_exit)


def capture(
    seconds: float, gpu: bool, patience_s: float, has_open_ops: Callable[[int, int], bool]
) -> tuple[bytes, str | None]:
    """Returns a gzipped trace, and a note on it.

    It blocks until the profiler is off, however long a hang lasts. `has_open_ops` says whether an op that
    began between two readings of `time.monotonic_ns` is open.
    """
    global _current
    if not _busy.acquire(blocking=False):
        raise Refused("an earlier profile has not ended")
    try:
        _current = profile = _Profile(gpu)
        began_at, began_ns = time.monotonic(), time.monotonic_ns()
        profile.wanted = lambda: time.monotonic() < began_at + patience_s
        if not main_thread.run(profile.start, lambda: time.monotonic() > began_at + PROFILE_START_S):
            raise Refused("its training thread is inside one long call; see `fr-otel inspect stacks`")
        cut_short = profile.displaced.wait(seconds)
        main_thread.run(profile.pause, profile.stopped.is_set)
        paused_ns = time.monotonic_ns()
        while not profile.displaced.wait(_DRAIN_S) and has_open_ops(began_ns, paused_ns):
            pass
        main_thread.run(profile.stop, profile.stopped.is_set)
        return _take(profile.path), "cut short: the job started its own profiler" if cut_short else None
    finally:
        _current = None
        _busy.release()


def _take(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            os.unlink(path)
            data = file.read()
    except FileNotFoundError:
        raise Refused(f"torch wrote no trace; is there room in {os.path.dirname(path)}?") from None
    if len(packed := gzip.compress(data, 1)) > _MOST_BYTES:
        raise Refused("the trace is too large; ask for fewer --seconds")
    return packed
