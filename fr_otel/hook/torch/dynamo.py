"""Keeps Dynamo away from our frames."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# A script may import fr_otel before torch.
_before_torch: list[tuple[Callable[..., Any], bool]] = []


def never_compiled(function: F, callees: bool = True) -> F:
    """Keeps Dynamo out of a function and, with `callees`, all that it calls.

    `torch.compiler.disable` does the same, but importing Dynamo for it costs seconds.
    """
    if "torch" not in sys.modules:
        _before_torch.append((function, callees))
        return function
    with contextlib.suppress(AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        below = skip if callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, below))
    return function


def torch_is_loaded() -> None:
    while _before_torch:
        never_compiled(*_before_torch.pop())


def never_traced(function: F) -> F:
    """Keeps Dynamo from inlining a stand-in for a native method, as it could not inline the original."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)
