"""Starts a session when the process becomes a rank, and ends it when the rank leaves. Owns fork and exit."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fr_otel import config, runtime, stderr
from fr_otel.hook import graphs, guard, in_hand, introduction, sites, steps
from fr_otel.hook.groups import backends_of, backends_of_group, is_nccl
from fr_otel.hook.guard import guarded
from fr_otel.hook.link import Connector
from fr_otel.hook.session import Session
from fr_otel.hook.spawn import Spawner
from fr_otel.hook.store import Proposal, job_id
from fr_otel.hook.torch import (
    control_plane,
    dynamo,
    intercepts,
    marks,
    native,
    new_groups,
    patches,
    pauses,
    recorders,
    timed_marks,
)
from fr_otel.hook.torch.legacy import wrappers
from fr_otel.hook.torch.probe import kernels
from fr_otel.hook.torch.probe.ops import Probe
from fr_otel.hook.torch.state import has_distributed, tables
from fr_otel.launchers import find_place
from fr_otel.wire import EXIT_BUDGET_S, Message


@dataclass(frozen=True, slots=True)
class Options:
    # Settings from code, as variables; they outrank the environment.
    overrides: Mapping[str, str] = field(default_factory=dict)
    # Starts a pipeline in this process and connects to it. None: the node's agent.
    in_process: Callable[[config.Settings], Connector] | None = None


def _describe(error: BaseException | None) -> Message:
    # torch.multiprocessing turns a rank's exception into sys.exit(1).
    while isinstance(error, SystemExit) and error.code and error.__context__:
        error = error.__context__
    if error is None or isinstance(error, SystemExit):
        return {}
    try:
        text = str(error)[:1000]
    except Exception:
        text = ""
    return {
        "exception": f"{type(error).__name__}: {text}" if text else type(error).__name__,
        "traceback": sites.frames_of(error.__traceback__),
        "interrupted": isinstance(error, KeyboardInterrupt),
    }


def _known(number: object) -> int | None:
    return number if isinstance(number, int) and number >= 0 else None


def _splits_default_group(backend: str) -> bool:
    """Whether `new_group` splits the default group's communicator, as it does once that has a `device_id`."""
    default = tables().default_pg
    if default is None or default.bound_device_id is None or recorders.runs_on_torchcomms():
        return False
    return is_nccl(backends_of_group(default)) and (backend == "undefined" or is_nccl(backends_of(backend)))


class _Rank:
    """This process. It stays inert until it calls `init_process_group`, which only a rank does."""

    def __init__(self) -> None:
        self.options: Options | None = None
        self.session: Session | None = None
        self._settings = config.Settings()
        self._installed = False
        self._recorder_was_unset = False
        self._leaving: list[Session] = []
        self._generation = 0
        self._run: str | None = None
        self._ended: Session | None = None
        self._watched: Session | None = None
        self._worker_socket: str | None = None
        self._spent_s = 0.0
        self._pid = 0
        self._first_node_key = ""
        self._skipped_attempts = 0

    def arm(self, options: Options) -> None:
        self.options = options
        if not has_distributed():
            return  # A build without torch.distributed.
        dynamo.torch_is_loaded()
        self._recorder_was_unset = recorders.turn_on()
        if not self._installed:
            self._installed = True
            patches.install(self)
            os.register_at_fork(after_in_child=self._after_fork)
        if (group := tables().default_pg) is not None:
            self.default_group_changed(group)

    @guarded("starting")
    def rendezvous_begins(self, arguments: dict[str, Any]) -> None:
        if tables().default_pg is None:
            point = introduction.meeting_point(arguments.get("url"))
            self._begin(point, _known(arguments.get("rank")), _known(arguments.get("world_size")))

    @guarded("following groups")
    def group_begins(self, arguments: dict[str, Any]) -> None:
        ranks = arguments["global_ranks_in_group"]
        if tables().default_pg is None:
            if str(arguments["backend"]) == "fake":
                return
            rank, size = _known(arguments["group_rank"]), _known(arguments["group_size"])
            self._begin(introduction.meeting_point(None, arguments["store"]), rank, size, arguments["store"])
            ranks = range(size or 0)
        if not self.session or self.session.over:
            return
        splits = _splits_default_group(str(arguments["backend"]))
        is_member = self.session.hello["rank"] in ranks
        if splits:
            # A rank outside the new group takes part too, and torch's binding for that keeps the GIL.
            self.session.unrecorded.split_begins(tables().default_pg.group_name, "new_group", not is_member)
            if not is_member:
                self.session.report_now()
        if is_member:
            new_groups.adding_begins()
            timeout = arguments.get("timeout")
            self.session.groups.creating(
                arguments["group_name"],
                arguments.get("group_desc") or "undefined",
                ranks,
                timeout.total_seconds() if timeout else None,
                splits,
            )

    @guarded("following groups")
    def group_ends(self, arguments: dict[str, Any], group: Any) -> None:
        new_groups.adding_ends()
        if self.session:
            self.session.groups.created(arguments["group_name"], group)
            self.split_ends()
            self.group_registered()

    @guarded("following groups")
    def group_registered(self) -> None:
        if self.session and not self.session.over and self.session.reporter.initialized_at is not None:
            self._follow_calls(self.session)

    @guarded("following groups")
    def split_begins(self, parent: Any) -> None:
        if self.session and is_nccl(backends_of_group(parent)):
            self.session.unrecorded.split_begins(parent.group_name, "split_group")

    @guarded("following groups")
    def split_ends(self) -> None:
        if self.session:
            kept_gil = self.session.unrecorded.keeps_gil
            self.session.unrecorded.split_ends()
            if kept_gil:
                self.session.report_now()

    @guarded("starting")
    def default_group_changed(self, group: Any) -> None:
        if group is None:
            self._end("destroy", sys.exc_info()[1])
            self._generation += 1
            self._ended = None
            return
        backend, store = tables().pg_map.get(group, (None, None))
        if str(backend) == "fake":
            return
        # torch has put the group's prefix before that of the store which it was given.
        given = getattr(store, "underlying_store", store)
        self._begin(introduction.meeting_point(None, store), group.rank(), group.size(), given)
        if self.session and not self.session.over and self.session.reporter.initialized_at is None:
            self.session.groups.scan()
            self._instrument(self.session)
            self._follow_calls(self.session)
            self.session.initialized(store, self._ended.identity if self._ended else None)

    def _begin(self, point: str, rank: int | None, world_size: int | None, store: Any = None) -> None:
        if self.options is None or self.session is not None:
            return
        self._end_watch()
        settings, problems = config.load({**os.environ, **self.options.overrides})
        place = find_place(os.environ, rank, world_size)
        if settings.sdk_disabled or place.rank is None or place.world_size is None:
            return
        if not settings.on:
            # FR_OTEL is neither on nor off. Every other bad setting is reported by the agent.
            if place.rank == 0:
                stderr.say(f"off: {problems[0]}")
            self.options = None
            return
        self._settings, guard.strict, native.enabled = settings, settings.strict, settings.native_dumps
        late = tables().default_pg is not None
        # torchrun's variables describe the whole job, whichever way the script passed them on.
        if late and "MASTER_PORT" in os.environ and point.endswith(f":{os.environ['MASTER_PORT']}"):
            point = introduction.meeting_point(None)
        run = settings.run or place.job_id or self._run
        if place.world_size > 1 and (job := job_id(store, self._generation)):
            point, run = f"{point}#{job}", run or f"run-{job}"
        hello = introduction.introduce(place, point, run, self._generation)
        if self.options.in_process:
            connector = self.options.in_process(settings)
        else:
            self._first_node_key = self._first_node_key or hello["node_key"]
            slots = self._first_node_key if self._generation else None
            connector = Spawner(hello["node_key"], settings.agent_python, self.options.overrides, slots)
            hello["worker_socket"] = self._start_worker_server() if settings.worker_server else None
        proposal = Proposal(run, place.rank, place.world_size, self._generation, place.restarts)
        self.session = session = Session(connector, hello, proposal, settings)
        # The ring still holds earlier attempts' entries.
        hello["since_ns"] = 0 if late and not self._generation else time.time_ns()
        if self._ended:
            session.reporter.sent_until_ns = self._ended.reporter.sent_until_ns
        hello["notes"] = introduction.shortcomings(
            session.reporter.has_counters, late and self._recorder_was_unset
        )
        hello["skipped_attempts"] = self._skipped_attempts
        self._watch_for_exit()
        session.start()

    @guarded("torch's worker server")
    def _start_worker_server(self) -> str | None:
        if self._worker_socket is None:
            path = os.path.join(runtime.socket_folder(), f"{os.getpid()}-{os.urandom(4).hex()}.rank")
            self._worker_socket = path if control_plane.start_worker_server(path) else None
        return self._worker_socket

    @guarded("timing ops")
    def _instrument(self, session: Session) -> None:
        in_hand.follow_threads()
        steps.follow_optimizers()
        pauses.follow()
        wanted = self._settings.probe
        if wanted is None:
            wanted = session.groups.backends == {"gloo"}
        if (
            wanted
            and recorders.has_gloo_recorder()
            and not (recorders.has_recorder_per_backend() or recorders.runs_on_torchcomms())
        ):
            session.reporter.probe = Probe(
                session.groups, session.sites if self._settings.call_sites else None, session.last_op
            )
            kernels.install(session.reporter.probe)

    @guarded("following calls")
    def _follow_calls(self, session: Session) -> None:
        """Again for each new group: a job that began on gloo alone may make others later."""
        calls, settings = session.calls, self._settings
        on_nccl = any(is_nccl(backends_of_group(group)) for group in list(tables().pg_names))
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

    def _watch_for_exit(self) -> None:
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        # A child of multiprocessing runs its finalizers while its exception is still in flight; one that
        # was forked then leaves by os._exit, past atexit.
        process = sys.modules.get("multiprocessing.process")
        if process and process.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, self._at_exit, exitpriority=-100)
        atexit.register(self._at_exit)

    def _detach(self) -> None:
        self.session = kernels.active = intercepts.watching = graphs.watching = None
        steps.stop_following()
        pauses.stop_following()

    def _end(self, reason: str, error: BaseException | None) -> None:
        session = self.session
        if session is None:
            return
        began = time.monotonic()
        self._detach()
        intercepts.unhook()
        session.leave({"reason": reason, "at_ns": time.time_ns(), **_describe(error)})
        self._leaving = [*(s for s in self._leaving if not s.finished), session]
        session.wait_until_flushed(EXIT_BUDGET_S)
        if session.was_skipped:
            self._skipped_attempts += 1
            if session.hello["local_rank"] in (0, None):
                stderr.say_once(
                    "init_process_group is called too often to report each attempt; short ones are skipped"
                )
        self._ended = self._watched = session
        self._run = session.identity.run if session.identity else self._run
        self._spent_s = time.monotonic() - began

    def _end_watch(self) -> None:
        if self._watched:
            self._watched.end_watch()
        self._watched = None

    def _join(self) -> None:
        deadline = time.monotonic() + max(0.1, EXIT_BUDGET_S - self._spent_s)
        while self._leaving:
            self._leaving.pop().join(deadline)

    def stop(self) -> None:
        self.options = None
        self._end("stop", None)
        self._end_watch()
        # Whoever calls stop() wants the data, and a pipeline in this process has it only by then.
        self._spent_s = 0.0
        self._join()

    @guarded("the last report")
    def _at_exit(self) -> None:
        if self._pid != os.getpid():
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        # It was destroyed with an exception in flight; the agent waits to hear whether that was the end.
        for session in self._leaving:
            session.leave({"reason": "exit", "at_ns": time.time_ns(), **_describe(error)})
        with contextlib.suppress(KeyboardInterrupt):
            self._end("exit", error)
            self._join()
        if self._worker_socket:
            with contextlib.suppress(OSError):
                os.unlink(self._worker_socket)

    def _after_fork(self) -> None:
        """The child has none of our threads. Its copy of the socket would hide the parent's death."""
        for session in filter(None, (self.session, self._watched, *self._leaving)):
            session.close_descriptors()
        self._detach()
        self._leaving = []
        self._worker_socket = self._ended = self._watched = None
        if tables().default_pg is not None:
            self.options = None


_rank = _Rank()


def arm_from_environment() -> None:
    _rank.arm(Options())


def is_armed() -> bool:
    return _rank.options is not None


def start(options: Options) -> None:
    if options != _rank.options:
        _rank.stop()
        _rank.arm(options)


def stop() -> None:
    _rank.stop()
