"""What makes a dump with stacks safe to take, and the names of FSDP's modules for its ops.

Such a dump is the one that torch's watchdog takes at a timeout. It copies the ring and queries the GPU with
no GIL, and takes the GIL only to turn code objects into lines.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from fr_otel import config

T = TypeVar("T")

_MOST_MODULES = 2000


def has_cpp_frames() -> bool:
    """Whether the ring keeps C++ frames. To name them torch starts addr2line, which can take minutes."""
    names = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
    return any(config.torch_switch(os.environ, name, False) for name in names)


def without_imports(dump: Callable[[], T]) -> T:
    """Runs `dump`, which asks for `torch._inductor`, without the lazy import that this would start.

    The import takes seconds, changes the job's process, and can deadlock with an import of the job's own.
    """
    names, thread = vars(sys.modules["torch"]), threading.get_ident()
    lazily = names.get("__getattr__")
    if lazily is None or "_inductor" in names:
        return dump()

    def for_other_threads(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    names["__getattr__"] = for_other_threads
    try:
        return dump()
    finally:
        names["__getattr__"] = lazily


def sharded_modules() -> list[tuple[str, int]]:
    """Returns each module that `fully_shard` has wrapped: its name, and the size of this rank's shard."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    found = []
    # `keyrefs` copies, so the job may wrap more modules meanwhile.
    for reference in states.keyrefs()[:_MOST_MODULES] if states else ():
        module = reference()
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        # One group for each module up to torch 2.12.
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            elements = sum(param.padded_sharded_param_size.numel() for param in group.fsdp_params)
            found.append((group._module_fqn or type(module).__name__.removeprefix("FSDP"), elements))
    return found
