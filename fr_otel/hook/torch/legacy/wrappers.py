"""Before torch 2.14 a process group has no hooks, so its methods and the functional collectives are wrapped.

That leaves out DDP's ops, which it issues from C++.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fr_otel.hook.calls import Calls, Target
from fr_otel.hook.guard import hide_own_frame, raise_if_the_jobs, swallow
from fr_otel.hook.torch import intercepts
from fr_otel.hook.torch.dynamo import never_compiled, never_traced
from fr_otel.hook.torch.intercepts import P2P, device_of
from fr_otel.hook.torch.state import c10d, tables
from fr_otel.hook.torch.timed_marks import ASYNC_OP, OP

_METHODS = (
    "allreduce allreduce_coalesced allgather _allgather_base all_gather_single allgather_coalesced "
    "allgather_into_tensor_coalesced all_gather_single_coalesced reduce_scatter _reduce_scatter_base "
    "reduce_scatter_single reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall "
    "alltoall_base all_to_all_single barrier broadcast gather scatter reduce send recv recv_anysource"
).split()
_FUNCTIONAL = (
    "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ all_gather_into_tensor "
    "all_gather_into_tensor_out all_gather_into_tensor_coalesced reduce_scatter_tensor "
    "reduce_scatter_tensor_coalesced all_to_all_single broadcast broadcast_"
).split()


def wrap(calls: Calls) -> None:
    """Wraps what the groups that are followed need."""
    if calls.targets:
        _wrap_methods()
    if any(target.on_nccl for target in calls.targets.values()):
        _wrap_functional_collectives()


def _target_named(calls: Calls, name: str) -> Target | None:
    """Starts to follow the group of this name, since `split_group` makes its groups unseen."""
    group = next((group for group, its in list(tables().pg_names.items()) if its == name), None)
    if group is None or group in intercepts.followed:
        return None
    intercepts.followed.add(group)
    return calls.targets.setdefault(name, Target(group))


@functools.cache
def _wrap_methods() -> None:
    group_type = c10d().ProcessGroup
    for name in _METHODS:
        if hasattr(group_type, name):
            setattr(group_type, name, _wrapped_method(name, getattr(group_type, name)))


def _wrapped_method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    is_p2p = name in P2P

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls, call = intercepts.watching, None
        try:
            if calls and (
                target := calls.targets.get(self.group_name) or _target_named(calls, self.group_name)
            ):
                device = target.device
                if device < 0 and target.on_nccl and args:
                    device = device_of(args[0])
                call = calls.begin(target, device)
                call.op = name
                if is_p2p:
                    target.has_p2p = True
                    call.peer = args[1] if len(args) > 2 else -1
        except RuntimeError as error:
            raise_if_the_jobs(error)  # Otherwise a group that was made without torch's tables has no name.
        except Exception as error:
            swallow("following a call", error)
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            if calls and call:
                calls.raised(call)
            hide_own_frame(error)
            raise
        if calls and call:
            if call.timed and calls.timed_marks:
                calls.timed_marks.end(call.timed, OP if work is None else ASYNC_OP)
            calls.end(call)
            if is_p2p and call.device < 0 and work is not None:
                calls.works[work] = call
        return work

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by its name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__, method.__doc__ = name, original.__doc__
    return never_traced(method)


@functools.cache
def _wrap_functional_collectives() -> None:
    """Wraps the operators that DTensor and compiled code call.

    The operator objects stay, since Dynamo knows them.
    """
    operators = sys.modules["torch"].ops._c10d_functional
    for name in _FUNCTIONAL:
        if packet := getattr(operators, name, None):
            for operator in (packet.default, packet):
                operator._op = _wrapped_operator(name, operator._op)


def _wrapped_operator(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(original)
    def operator(*args: Any, **kwargs: Any) -> Any:
        calls, call = intercepts.watching, None
        try:
            if calls and args and type(group := args[-1]) is str and (device := device_of(args[0])) >= 0:
                target = calls.targets.get(group) or _target_named(calls, group)
                if target and target.on_nccl:
                    call = calls.begin(target, device)
                    call.op = name
        except Exception as error:
            swallow("following a call", error)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if calls and call:
                if call.timed and calls.timed_marks:
                    calls.timed_marks.end(call.timed, ASYNC_OP)
                calls.end(call)

    return operator
