"""Where the hook sees a call that issues an op, a backward pass, or a wait for an op.

From torch 2.14 a process group has hooks, which see every op and leave no frame of ours on the stack. For
earlier releases see `legacy.wrappers`.
"""

import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fr_otel.hook.calls import Call, Calls, Target
from fr_otel.hook.guard import guarded, hide_own_frame, raise_if_the_jobs, swallow
from fr_otel.hook.torch import cuda
from fr_otel.hook.torch.dynamo import never_compiled, never_traced
from fr_otel.hook.torch.state import c10d, tables
from fr_otel.hook.torch.timed_marks import ASYNC_OP, OP, WAIT
from fr_otel.wire import NO_BACKWARD

# Hooks run in the order of their ids, and ours must come before the one with which torch 2.16 records the op.
_HOOK_ID = -int.from_bytes(b"fr-otel", "big")
P2P = ("send", "recv", "recv_anysource")

# Set while a session wants calls to be noted. What is wrapped stays wrapped.
watching: Calls | None = None
followed: "weakref.WeakSet[Any]" = weakref.WeakSet()
_get_ident = threading.get_ident


def has_hooks() -> bool:
    return hasattr(c10d().ProcessGroup, "register_pre_hook")


def watch(calls: Calls, with_gloo: bool) -> None:
    """Follows every group that there is by now. Without `with_gloo`, the probe follows gloo's.

    The hooks' tables have no lock, so this runs on the thread that makes the groups.
    """
    global watching
    watching = calls
    for group in list(tables().pg_names):
        if group in followed:
            continue
        followed.add(group)
        target = Target(group)
        if target.on_gloo and not (with_gloo or target.on_nccl):
            continue
        calls.targets[target.name] = target
        calls.has_works |= target.on_gloo
        if has_hooks():
            _hook(group, target, calls)
        if calls.timed_marks:
            _wrap_wait_tensor()
        if calls.timed_marks or (target.on_gloo and with_gloo):
            _wrap_wait()
    _wrap_backward()


@guarded("following calls")
def unhook() -> None:
    """Takes our hooks off every group.

    A group that outlived the interpreter could not let go of our functions.
    """
    for group in list(followed) if has_hooks() else ():
        group.unregister_pre_hook(_HOOK_ID)
        group.unregister_post_hook(_HOOK_ID)
    followed.clear()


def describe(call: Call) -> None:
    """Fills in the op and its peer."""
    if (arguments := call.arguments) is not None:
        call.op = arguments.name.name.lower()
        call.peer = arguments.root if call.op in P2P else -1


def _hook(group: Any, target: Target, calls: Calls) -> None:
    """Puts our two hooks on a group.

    Most calls to NCCL take the first branch of `before`, which does what `Calls.begin` would for them.

    The processor's caches are cold here, so each further function costs about a microsecond.
    """
    get_frame, time_ns, latest, capturing = sys._getframe, time.time_ns, calls.latest, cuda.capturing
    marks = calls.op_marks
    timed = (marks and calls.timed_marks) or SimpleNamespace(untimed=math.inf)

    @never_compiled
    def before(arguments: Any) -> None:
        try:
            thread, device = _get_ident(), target.device
            earlier = latest.get(thread)
            if (
                target.unsampled > 0
                and timed.untimed > 0
                and earlier
                and earlier.after_ns
                and earlier.device == device
                and not capturing
                and (not marks or (handle := marks.raw_stream(device)) in marks.streams[device])
            ):
                target.unsampled -= 1
                timed.untimed -= 1
                call = Call()
                call.target, call.device, call.is_detailed = target, device, False
                if marks:
                    call.stream = stream = marks.streams[device][handle]
                    call.event = event = next(marks.events[device])
                    event.record(stream)
                    marks.recent.append(call)
                call.before_ns = time_ns()
                latest[thread] = call
            elif watching is calls:
                call = _begin_in_detail(calls, target, arguments)
            else:
                return
            call.arguments = arguments
            caller = get_frame(1)
            call.code, call.instruction = caller.f_code, caller.f_lasti
        except (ValueError, RuntimeError) as error:
            # Otherwise a thread of torch's, with no other frames; or a failed GPU, as the job will be told.
            raise_if_the_jobs(error)
        except Exception as error:
            swallow("following a call", error)

    @never_compiled
    def after(arguments: Any) -> None:
        call = latest.get(_get_ident())
        if call is None:
            return
        if not call.is_detailed:
            call.after_ns, call.arguments = time_ns(), None
        elif watching is calls:
            _end_in_detail(calls, call, arguments)

    group.register_pre_hook(_HOOK_ID, before)
    group.register_post_hook(_HOOK_ID, after)


def _begin_in_detail(calls: Calls, target: Target, arguments: Any) -> Call:
    device = target.device
    if device < 0 and target.on_nccl:
        device = device_of(arguments.input_tensors or arguments.output_tensors)
    call = calls.begin(target, device)
    if device < 0 or arguments.root >= 0:
        call.arguments = arguments
        describe(call)
        target.has_p2p |= call.op in P2P
    return call


def _end_in_detail(calls: Calls, call: Call, arguments: Any) -> None:
    if call.timed and calls.timed_marks:
        calls.timed_marks.end(call.timed, ASYNC_OP if arguments.async_op or call.op in P2P else OP)
    calls.end(call)
    if call.device < 0 and call.target.on_gloo and (work := arguments.work) is not None:
        calls.works[work], calls.last_work = call, work


def device_of(tensors: Any) -> int:
    """The GPU of a tensor, or of the first in a list; -1 for none, and for one that is only being traced."""
    while type(tensors) is list and tensors:
        tensors = tensors[0]
    torch = sys.modules["torch"]
    return int(tensors.get_device()) if type(tensors) in (torch.Tensor, torch.nn.Parameter) else -1


@functools.cache
def _wrap_wait_tensor() -> None:
    """Where the job's stream waits for a functional collective."""
    packet = sys.modules["torch"].ops._c10d_functional.wait_tensor
    for operator in (packet.default, packet):
        operator._op = _timed_wait(operator._op)


def _timed_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(original)
    def wait_tensor(*args: Any, **kwargs: Any) -> Any:
        marks = watching and watching.timed_marks
        begun = marks.wait_begins() if marks and marks.step else None
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if marks and begun:
                marks.end(begun, WAIT)

    return wait_tensor


@functools.cache
def _wrap_wait() -> None:
    """Wraps `Work.wait`, to see a wait and its failure.

    gloo's recorder shows no send or recv before torch 2.16, and from then on no failure.

    On NCCL, this is where the job's stream waits for an op.
    """
    original = c10d().Work.wait

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by this name.
    @never_traced
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls = watching
        call = calls.works.get(self) if calls and calls.has_works else None
        marks = calls and calls.timed_marks
        begun = marks.wait_begins() if marks and marks.step and not call else None
        if calls and call:
            calls.last_work = None
            calls.waited_for[_get_ident()] = call, time.monotonic()
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            # A wait can time out while its op goes on.
            if calls and call and self.is_completed():
                text = f"{type(error).__name__}: {str(error)[:400]}"
                calls.failures.append((call.before_ns, call.after_ns, time.time_ns(), text))
            hide_own_frame(error)
            raise
        finally:
            if calls and call:
                calls.waited_for.pop(_get_ident(), None)
            if marks and begun:
                marks.end(begun, WAIT)

    wait.__doc__ = original.__doc__
    c10d().Work.wait = wait


@never_compiled
def _note_backward(begins: bool, began_ns: int) -> None:
    if calls := watching:
        if not begins and calls.timed_marks:
            calls.timed_marks.backward_ends(began_ns)
        if sites := calls.sites:
            site = sites.here() if begins else NO_BACKWARD
            sites.backwards.append((time.time_ns(), -1 if site is None else site))
        if begins and calls.op_marks and not has_hooks():
            calls.mark_backward()


@functools.cache
def _wrap_backward() -> None:
    """Wraps the start of a backward pass, to note its line.

    A GPU's backward pass runs on a thread that has none of the user's frames.
    """
    autograd: Any = sys.modules["torch.autograd"]
    original = getattr(autograd, "_engine_run_backward", None)
    if original is None:
        return
    running: list[None] = []

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing runs one pass inside another, and the outer one is the user's.
        began_ns = time.time_ns()
        if not running:
            _note_backward(True, began_ns)
        running.append(None)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            running.pop()
            if not running:
                _note_backward(False, began_ns)

    autograd._engine_run_backward = never_compiled(run_backward, callees=False)
