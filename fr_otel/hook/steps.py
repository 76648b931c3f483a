"""The training step: counted from the optimizer, or given by `fr_otel.step()`."""

import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from fr_otel.hook.guard import swallow
from fr_otel.hook.torch.dynamo import never_compiled

# An optimizer that stands still while another takes this many steps belongs to a phase that is over.
_TAKEOVER_STEPS = 16
# Their methods that step the optimizer, and the attribute of `self` that has `global_step`.
_TRAINERS_LOOPS = {"_inner_training_loop": "state", "_optimizer_step": "trainer"}

# (step that begins, wall clock, monotonic clock), until the hook's thread sends them.
marks: deque[tuple[int, int, float]] = deque(maxlen=20_000)
latest: tuple[int, int, float] | None = None
# The thread that began it.
thread: int | None = None
# The count began at 1 for lack of the job's own number, which differs after a resume.
is_counted = False
# Called on the training thread with each step that begins. It must not raise.
listener: Callable[[int], None] | None = None

_explicit: int | None = None
_optimizer: "weakref.ref[Any] | None" = None
# Since that one's last step: how often each other optimizer has stepped.
_others: dict[int, int] = {}
_handle: Any = None


def _begin(number: int) -> None:
    global latest, thread
    if latest is None or latest[0] != number:
        thread = threading.get_ident()
        latest = (number, time.time_ns(), time.monotonic())
        marks.append(latest)
        if listener:
            listener(number)


@never_compiled
def step(number: int | None) -> None:
    global _explicit, is_counted
    is_counted = number is None and (is_counted or _explicit is None)
    _explicit = (_explicit or 0) + 1 if number is None else number
    _begin(_explicit)


def _frameworks_step() -> int | None:
    """How many steps Hugging Face's Trainer, or Lightning's, has finished before this one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _TRAINERS_LOOPS:
            names = frame.f_locals
            owner = names.get("self")
            # Before Python 3.13 this is a copy that stays with the frame, and would keep its tensors alive.
            if type(names) is dict:
                names.clear()
            count = getattr(getattr(owner, _TRAINERS_LOOPS[frame.f_code.co_name], None), "global_step", None)
            if type(count) is int:
                return count
        frame = frame.f_back
    return None


def _first_step(optimizer: Any) -> int:
    global is_counted
    before = _frameworks_step()
    known = _steps_taken(optimizer) if before is None else before + 1
    is_counted = known is None
    return known or 1


def _steps_taken(optimizer: Any) -> int | None:
    """Returns the optimizer's own count of steps.

    A count on a GPU is not read, since that would make the host wait.
    """
    state = getattr(optimizer, "state", None)
    first = next(iter(state.values()), None) if isinstance(state, dict) else None
    count: Any = first.get("step") if isinstance(first, dict) else None
    if type(count) is sys.modules["torch"].Tensor and count.is_cpu and count.numel() == 1:
        count = count.item()
    return int(count) if isinstance(count, int | float) and 1 <= count < 1e15 else None


def _is_inner(wrapper: FrameType | None) -> bool:
    """Whether this step() runs inside another, as with super().step(). torch then runs its hooks twice."""
    frame = wrapper
    for _ in range(8):
        frame = frame.f_back if frame else None
        if frame and wrapper and frame.f_code is wrapper.f_code:
            return True
    return False


def _count(optimizer: Any) -> None:
    """Counts a step. A job with several optimizers steps each of them, so only the first one counts."""
    global _optimizer
    followed = _optimizer() if _optimizer else None
    taken = 1
    if followed is not None and followed is not optimizer:
        taken = _others[id(optimizer)] = _others.get(id(optimizer), 0) + 1
        if taken < _TAKEOVER_STEPS:
            return
    _others.clear()
    if followed is not optimizer:
        _optimizer = weakref.ref(optimizer)
    _begin(latest[0] + taken if latest else _first_step(optimizer))


def follow_optimizers() -> None:
    global _handle
    if _handle is not None:
        return
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling

    @never_compiled
    def after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        # Inlined into a compiled step, this must trace to nothing. The step is then unknown.
        if is_traced() or _explicit is not None:
            return
        try:
            if not _is_inner(sys._getframe(1)):
                _count(optimizer)
        except Exception as error:
            swallow("counting steps", error)

    _handle = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)


def stop_following() -> None:
    global _handle, listener
    listener = None
    if _handle is not None:
        _handle.remove()
        _handle = None
