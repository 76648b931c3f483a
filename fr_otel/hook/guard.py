"""Being a guest in someone else's process: our errors stay ours, and Dynamo leaves our frames alone."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fr_otel.runtime import say
from fr_otel.text import printable

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

strict = False
_said: set[str] = set()
# A script may import fr_otel before torch.
_before_torch: list[tuple[Callable[..., Any], bool]] = []


def swallow(what: str, error: Exception) -> None:
    """Say once that `what` failed. Under FR_OTEL_STRICT, raise."""
    if strict:
        traceback.print_exception(error)
        raise error
    if what not in _said:
        _said.add(what)
        say(f"{what} failed, and the job goes on without it: {printable(repr(error))}")


def guarded(what: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                swallow(what, error)
                return None

        return call

    return decorate


def never_compiled(function: F, callees: bool = True) -> F:
    """Keep Dynamo out of a function and, with `callees`, all that it calls.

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
    """For a stand-in for a native method: Dynamo must not inline it either, as it could not the original."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


def hide_own_frame(error: BaseException) -> None:
    """Before a bare `raise`: torch's errors should not look as if they came from our wrappers."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
