"""Being a guest in someone else's process: our errors stay ours."""

import functools
import traceback
from collections.abc import Callable
from itertools import pairwise
from typing import ParamSpec, TypeVar

from fr_otel import stderr
from fr_otel.scrub import scrubbed

P = ParamSpec("P")
T = TypeVar("T")

strict = False


def raise_if_the_jobs(error: Exception) -> None:
    """The job's signal handlers can run inside our code, and what they raise must reach the job.

    A handler is known by its argument: the frame that it has interrupted.
    """
    for interrupted, frame in pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        values = list(frame.f_locals.values())
        values += (inner for value in list(values) if type(value) is tuple for inner in value)
        if any(value is interrupted for value in values):
            raise error


def swallow(what: str, error: Exception) -> None:
    """Says once that `what` has failed. Under FR_OTEL_STRICT it raises the error."""
    raise_if_the_jobs(error)
    if strict:
        traceback.print_exception(error)
        raise error
    stderr.say_once(f"{what} failed, and the job goes on without it: {scrubbed(repr(error))}", key=what)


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


def hide_own_frame(error: BaseException) -> None:
    """Drops our wrapper's frame before a bare `raise`, so that torch's error does not look like ours."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
