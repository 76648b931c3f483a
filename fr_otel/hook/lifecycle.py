"""Arms a process, and sees it through its forks to its exit."""

import atexit
import contextlib
import functools
import os
import sys

from fr_otel.hook import attempt, following
from fr_otel.hook.attempt import Options
from fr_otel.hook.group_events import GroupEvents
from fr_otel.hook.guard import guarded
from fr_otel.hook.rank import Rank, bye_with
from fr_otel.hook.torch import dynamo, new_groups, patches, recorders
from fr_otel.hook.torch.state import has_distributed, tables

__all__ = ["Options", "arm_from_environment", "is_armed", "start", "stop"]


@functools.cache
def _install() -> None:
    attempt.variables_at_import()
    patches.install(_events)
    os.register_at_fork(after_in_child=_after_fork)


def _arm(options: Options) -> None:
    rank = _events.rank
    rank.options = options
    if not has_distributed():
        return  # A build without torch.distributed.
    dynamo.torch_is_loaded()
    rank.recorder_was_unset = recorders.turn_on()
    _install()
    if (group := tables().default_pg) is not None:
        _events.default_group_changed(group)
    elif not (options.in_process or rank.session):
        rank.watch_start()


@functools.cache
def _watch_for_exit(pid: int) -> None:
    # A child of multiprocessing runs its finalizers while its exception is still in flight; one that
    # was forked then leaves by os._exit, past atexit.
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, (pid,), exitpriority=-100)
    atexit.register(_at_exit, pid)


@guarded("the last report")
def _at_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    rank = _events.rank
    with contextlib.suppress(KeyboardInterrupt):
        rank.end(bye_with("exit", sys.exc_info()[1] or getattr(sys, "last_value", None)))
    if rank.worker_socket:
        with contextlib.suppress(OSError):
            os.unlink(rank.worker_socket)


def _new_rank(options: Options | None) -> Rank:
    return Rank(lambda: _watch_for_exit(os.getpid()), options)


def _after_fork() -> None:
    """The child has none of our threads. Its copy of the socket would hide the parent's death."""
    parent = _events.rank
    if parent.session:
        parent.session.close_descriptors()
    following.stop()
    new_groups.after_fork()
    _events.rank = _new_rank(parent.options if tables().default_pg is None else None)
    _events.rank.recorder_was_unset = parent.recorder_was_unset


_events = GroupEvents(_new_rank(None))


def arm_from_environment() -> None:
    _arm(Options())


def is_armed() -> bool:
    return _events.rank.options is not None


def start(options: Options) -> None:
    rank = _events.rank
    if options != rank.options:
        # Before init_process_group the session follows a change of settings by itself.
        if rank.attempt or options.in_process:
            rank.stop()
        _arm(options)


def stop() -> None:
    _events.rank.stop()
