"""Turns on what follows a rank's groups, ops and steps, as its groups come, and off as they go."""

import sys
from typing import Any

from fr_otel.config import Settings
from fr_otel.hook import graphs, in_hand, steps
from fr_otel.hook.groups import backends_of, backends_of_group, is_nccl
from fr_otel.hook.guard import guarded
from fr_otel.hook.session import Session
from fr_otel.hook.torch import intercepts, marks, new_groups, pauses, recorders, timed_marks
from fr_otel.hook.torch.legacy import wrappers
from fr_otel.hook.torch.probe import kernels
from fr_otel.hook.torch.probe.ops import Probe
from fr_otel.hook.torch.state import tables


def _splits_default_group(backend: str) -> bool:
    """Whether `new_group` splits the default group's communicator, as it does once that has a `device_id`."""
    default = tables().default_pg
    if default is None or default.bound_device_id is None or recorders.runs_on_torchcomms():
        return False
    return is_nccl(backends_of_group(default)) and (backend == "undefined" or is_nccl(backends_of(backend)))


def _is_all_gloo(session: Session) -> bool:
    groups = session.groups
    return groups.backends == {"gloo"} and len(groups.live) == len(tables().pg_names)


def group_begins(session: Session, arguments: dict[str, Any], ranks: Any, rank: int | None) -> None:
    splits, is_member = _splits_default_group(str(arguments["backend"])), rank in ranks
    if splits:
        # A rank outside the new group takes part too, and torch's binding for that keeps the GIL.
        session.unrecorded.split_begins(tables().default_pg.group_name, "new_group", not is_member)
        if not is_member:
            session.report_now()
    if is_member:
        new_groups.adding_begins()
        timeout = arguments.get("timeout")
        session.groups.creating(
            arguments["group_name"],
            arguments.get("group_desc") or "undefined",
            ranks,
            timeout.total_seconds() if timeout else None,
            splits,
        )


@guarded("timing ops")
def follow_training(session: Session, settings: Settings) -> None:
    in_hand.follow_threads()
    steps.follow_optimizers()
    pauses.follow()
    wanted = session.groups.backends == {"gloo"} if settings.probe is None else settings.probe
    if (
        wanted
        and session.reporter.probe is None
        and recorders.has_gloo_recorder()
        and not (recorders.has_recorder_per_backend() or recorders.runs_on_torchcomms())
    ):
        session.reporter.probe = Probe(session.groups, session.calls.sites, session.last_op)
        kernels.install(session.reporter.probe)


@guarded("following calls")
def follow_calls(session: Session, settings: Settings) -> None:
    """Follows the calls on all groups.

    It runs for each new one, since a job that began on gloo alone may make others later.
    """
    calls = session.calls
    if session.reporter.probe and intercepts.watching is calls and _is_all_gloo(session):
        return  # The probe follows these, and a job that remakes its groups comes here often.
    on_nccl = session.groups.has_nccl or any(is_nccl(backends_of_group(g)) for g in list(tables().pg_names))
    if on_nccl and graphs.watching is None:
        calls.marks = marks.of_process() if settings.gpu_marks else None
        calls.op_marks = None if recorders.times_ops() else calls.marks
        if calls.marks and not recorders.measures_durations() and (timed := timed_marks.of_process()):
            calls.timed_marks = pauses.timed_marks = timed
            steps.listener = timed.step_begins
        graphs.watching = session.graphs
    if on_nccl or "torchcomms" in sys.modules:
        graphs.follow()
    if _splits_default_group("nccl"):
        session.unrecorded.may_split(tables().default_pg.group_name)
    if on_nccl or settings.call_sites:
        intercepts.watch(calls, with_gloo=not session.reporter.probe)
        if not intercepts.has_hooks():
            wrappers.wrap(calls)


def forget_groups(session: Session) -> None:
    """The next default group's names start again, and nothing of ours may keep the old one's sockets open."""
    intercepts.unhook()
    session.groups.destroy_all()
    session.calls.forget_groups()
    session.unrecorded.forget_groups()
    if session.reporter.probe:
        session.reporter.probe.let_go()


def stop() -> None:
    kernels.active = intercepts.watching = graphs.watching = None
    steps.stop_following()
    pauses.stop_following()
