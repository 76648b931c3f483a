"""Where the probe meets torch: a kernel on each `c10d::` operator, and the two ways to wait for an op."""

import sys
from collections.abc import Callable
from typing import Any

from fr_otel.hook.guard import hide_own_frame, swallow
from fr_otel.hook.torch import new_groups
from fr_otel.hook.torch.dynamo import never_compiled, never_traced
from fr_otel.hook.torch.probe.last_op import entry_of, splits_of
from fr_otel.hook.torch.probe.ops import Op, Probe, clock, storage_of
from fr_otel.hook.torch.state import c10d

# Operators whose Work says by itself when it has finished.
_POLLED = (
    "allreduce_ allreduce_coalesced_ allgather_ _allgather_base_ allgather_coalesced_ "
    "allgather_into_tensor_coalesced_ alltoall_ alltoall_base_ barrier broadcast_ gather_ scatter_ reduce_"
).split()
# Operators that finish only inside wait(), and what the user called.
_WAITED = {
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}

# The kernels stay registered, since removing one is not safe while another thread may be inside it.
active: Probe | None = None
_library: list[Any] = []


def install(probe: Probe) -> None:
    global active
    if not _library:
        torch = sys.modules["torch"]
        _library.append(torch.library.Library("c10d", "IMPL"))
        for name in (*_POLLED, *_WAITED, "monitored_barrier_"):
            if hasattr(torch.ops.c10d, name):
                _library[0].impl(name, _kernel(torch, name), "BackendSelect", with_keyset=True)
        _library.append(torch.library.Library("_c10d_functional", "IMPL"))
        _library[1].impl("wait_tensor", _wait_tensor_kernel(torch), "BackendSelect", with_keyset=True)
        c10d().Work.wait = _stamping(c10d().Work.wait)
    active = probe


def _keys_below(torch: Any) -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _kernel(torch: Any, name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    redispatch, below = operator._handle.redispatch_boxed, _keys_below(torch)
    unbox_group, unbox_work = c10d().ProcessGroup.unbox, c10d().Work.unbox
    parameters = [argument.name for argument in operator._schema.arguments]
    group_at = parameters.index("process_group")
    async_at = next((i for i, p in enumerate(parameters) if p in ("async_op", "asyncOp")), len(parameters))
    blocks = name == "monitored_barrier_"
    call = "monitored_barrier" if blocks else _WAITED.get(name)
    entry, sized = entry_of(name)
    has_splits = name == "alltoall_base_"

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        probe, op = active, None
        if probe is not None:
            try:
                group = unbox_group(args[group_at])
                op = probe.begin(
                    group,
                    entry,
                    args[group_at - 1] if sized else None,
                    splits_of(args) if has_splits else b"",
                )
                if op and call:
                    op.call = call
                    if blocks:
                        # Only the group's first rank waits with the call's own timeout.
                        probe.describe_barrier(op, 0 if group.rank() else args[3] / 1000)
            except Exception as error:
                swallow("timing an op", error)
        try:
            result = redispatch(keys & below, *args)
        except BaseException as error:
            if probe and op and blocks:
                probe.finish(op, clock(), True, error)
            hide_own_frame(error)
            raise
        if probe is None or op is None:
            return result
        try:
            if op.is_first:
                new_groups.adding_ends()
            if blocks:
                probe.finish(op, clock(), True)
            # The number stands still where only shapes are traced.
            elif (last := group._get_sequence_number_for_group()) > op.before:
                op.last = last
                if call:
                    tensor = args[0][0] if isinstance(args[0], list) else args[0]
                    op.storage = storage_of(tensor)
                    if call != "reduce_scatter":
                        peer = None if name == "recv_any_source_" else args[2]
                        probe.describe_p2p(op, tensor, peer, args[-1])
                work = unbox_work(result[1] if type(result) is tuple else result)
                # torch leaves out trailing arguments that have their default, and this one's is True.
                probe.issued(op, work, not call and (len(args) <= async_at or args[async_at]))
            else:
                probe.left(op)
        except Exception as error:
            swallow("timing an op", error)
        return result

    return kernel


def _wait_for(probe: Probe, ops: list[Op], work: Any, error: BaseException | None) -> None:
    try:
        for op in ops:
            probe.waited(op, work, error)
    except Exception as failure:
        swallow("timing an op", failure)


def _wait_tensor_kernel(torch: Any) -> Callable[..., Any]:
    """Returns a kernel that notes the waits for functional collectives.

    Functional collectives, which DTensor and compiled code use, are waited for in C++.
    """
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    below = _keys_below(torch)

    @never_compiled
    def kernel(keys: Any, tensor: Any) -> Any:
        probe = active
        ops = probe.ops_writing(tensor) if probe else []
        for op in ops:
            op.waited_since = clock()
        try:
            result = redispatch(keys & below, tensor)
        except BaseException as error:
            if probe:
                _wait_for(probe, ops, None, error)
            hide_own_frame(error)
            raise
        if probe:
            _wait_for(probe, ops, None, None)
        return result

    return kernel


def _stamping(original: Callable[..., Any]) -> Callable[..., Any]:
    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by this name.
    @never_traced
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        probe = active
        op = probe.unfinished.get(id(self)) if probe else None
        if op:
            op.waited_since = clock()
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            if probe and op:
                _wait_for(probe, [op], self, error)
            hide_own_frame(error)
            raise
        if probe and op:
            _wait_for(probe, [op], self, None)
        return result

    wait.__doc__ = original.__doc__
    return wait
