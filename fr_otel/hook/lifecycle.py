"""Follows a process from `import torch` to its exit: its one session, and the attempts and worlds within it.

A world lasts from init_process_group to its destroy. After a clean destroy, the next world with the same
place and settings is the same attempt, unless another rank has begun a new one.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Any, NamedTuple

from fr_otel import runtime, stderr
from fr_otel.hook import before_init, following, guard, introduction, sites, store
from fr_otel.hook.attempt import Attempt, Options, agents_view, environment
from fr_otel.hook.groups import backends_of_group, is_nccl
from fr_otel.hook.guard import guarded
from fr_otel.hook.session import Session
from fr_otel.hook.torch import (
    control_plane,
    dynamo,
    intercepts,
    native,
    new_groups,
    patches,
    recorders,
    shared_groups,
)
from fr_otel.hook.torch.state import has_distributed, tables
from fr_otel.launchers import find_place
from fr_otel.wire import DESTROYED, WITHDRAW, Message

__all__ = ["Options", "arm_from_environment", "is_armed", "start", "stop"]


class _Init(NamedTuple):
    """A call of init_process_group. Its rank and size are None where the script leaves them to torch."""

    point: str
    rank: int | None
    world_size: int | None
    store: Any = None
    began_ns: int = 0
    # It stands in for a call that has not come, in a process that has only shared groups.
    is_implied: bool = False


def _bye(reason: str, error: BaseException | None) -> Message:
    bye = {"reason": reason, "at_ns": time.time_ns()}
    # torch.multiprocessing turns a rank's exception into sys.exit(1).
    while isinstance(error, SystemExit) and error.code and error.__context__:
        error = error.__context__
    if error is None or isinstance(error, SystemExit):
        return bye
    try:
        text = str(error)[:1000]
    except Exception:
        text = ""
    return {
        **bye,
        "exception": f"{type(error).__name__}: {text}" if text else type(error).__name__,
        "traceback": sites.frames_of(error.__traceback__),
        "interrupted": isinstance(error, KeyboardInterrupt),
    }


def _known(number: object) -> int | None:
    return number if isinstance(number, int) and number >= 0 else None


class _Rank:
    """Holds the process's session, and its latest attempt. torch's calls that make groups change them."""

    def __init__(self) -> None:
        self.options: Options | None = None
        self.session: Session | None = None
        self.attempt: Attempt | None = None
        # The attempt takes no further world: it has met an exception, or fr_otel.stop().
        self._is_closed = True
        # From the entry to init_process_group until its destroy. It holds the job's store.
        self._init: _Init | None = None
        self._follower: store.Follower | None = None
        self._changing = threading.RLock()
        self._view_at_import: dict[str, str] | None = None
        # All that the latest look at the process's place and settings rested on.
        self._seen: object = None
        self._claim: str | None = None
        self._foreseen: Attempt | None = None
        self._recorder_was_unset = False
        self._worker_socket: str | None = None
        self._pid = 0

    def arm(self, options: Options) -> None:
        self.options = options
        if not has_distributed():
            return  # A build without torch.distributed.
        dynamo.torch_is_loaded()
        self._recorder_was_unset = recorders.turn_on()
        if self._view_at_import is None:
            self._view_at_import = agents_view(Options())[2]
            patches.install(self)
            os.register_at_fork(after_in_child=self._after_fork)
        if (group := tables().default_pg) is not None:
            self.default_group_changed(group)
        elif not (options.in_process or self.attempt or self.session):
            self._watch_start()

    def _changes(self, view: dict[str, str]) -> list[tuple[str, str]]:
        return sorted(view.items() ^ (self._view_at_import or {}).items())

    def _watch_start(self) -> None:
        with contextlib.suppress(OSError):  # If there is no folder for sockets, init says so.
            self._claim = before_init.claim()
        if self._claim:
            self._open_session().foresee = self._foresee

    def _foresee(self) -> Attempt | None:
        """On the hook's thread: the attempt that init_process_group would begin if it were called now."""
        options, claim, last = self.options, self._claim, self._foreseen
        if options is None or self._init:
            return last
        if not (claim and os.path.exists(claim)):
            return None
        if self._seen == (seen := (options, environment())):
            return last
        self._seen, (settings, _, view) = seen, agents_view(options)
        place, point = find_place(os.environ), introduction.meeting_point(None)
        if settings.sdk_disabled or not settings.on or place.rank is None or place.world_size is None:
            self._foreseen = None
        elif not last or (last.changes, last.place, last.world.point) != (self._changes(view), place, point):
            run = settings.run or place.job_id
            self._foreseen = new = Attempt(options, settings, self._changes(view), place, point, run)
            assert new.spawner
            new.spawner.is_early = new.hello["before_init"] = True
            new.world.inits = 0
            new.hello["since_ns"] = time.time_ns()
            guard.strict = settings.strict
        return self._foreseen

    def _open_session(self) -> Session:
        if self.session is None or self.session.over:
            assert self.options
            earlier, self.session = self.session, Session(has_agent=not self.options.in_process)
            self.session.on_turn = self._follow_others_from_now
            self.session.reporter.sent_until_ns = earlier.reporter.sent_until_ns if earlier else 0
            self._watch_for_exit()
        return self.session

    def _live(self) -> Session | None:
        """The session, while it follows a world."""
        return self.session if self._init and self.session and not self.session.over else None

    @guarded("starting")
    def rendezvous_begins(self, arguments: dict[str, Any]) -> None:
        if tables().default_pg is None:
            self._drop_implied_world()
            point = introduction.meeting_point(arguments.get("url"))
            init = _Init(point, _known(arguments.get("rank")), _known(arguments.get("world_size")))
            self._enter(init, arguments.get("timeout"))

    @guarded("following groups")
    def group_begins(self, arguments: dict[str, Any]) -> None:
        if shared_groups.is_shared(arguments):
            self.shared_begins(shared_groups.of_helper(arguments))
            return
        ranks = arguments["global_ranks_in_group"]
        if tables().default_pg is None:
            if str(arguments["backend"]) == "fake":
                return
            self._drop_implied_world()
            given, ranks = arguments["store"], range(_known(arguments["group_size"]) or 0)
            if not self._init:
                point, rank = introduction.meeting_point(None, given), _known(arguments["group_rank"])
                self._enter(_Init(point, rank, len(ranks) or None, given), arguments.get("timeout"))
            if self._live() and self.attempt and self.attempt.world.inits == 1 and len(ranks) > 1:
                store.announce_new_attempt(given)
        if (session := self._live()) and self.attempt:
            following.group_begins(session, arguments, ranks, self.attempt.place.rank)

    @guarded("following groups")
    def group_ends(self, arguments: dict[str, Any], group: Any) -> None:
        new_groups.adding_ends()
        if session := self._live():
            session.groups.created(arguments["group_name"], group)
            self.split_ends()
            if self._init and self._init.is_implied and self.attempt and group is not None:
                following.follow_training(session, self.attempt.settings)
            self.group_registered()

    @guarded("following groups")
    def shared_begins(self, group: shared_groups.Begun) -> None:
        """A process may have no other group. It then has its launcher's rank, or is a world of one rank."""
        if not (self._init or self.attempt):
            rank, size = (None, None) if self._claim else (0, 1)
            self._enter(_Init(introduction.meeting_point(None), rank, size, is_implied=True), None)
            if (session := self._live()) and (attempt := self.attempt):
                # A library may make its groups on a thread of its own.
                session.trains_on(threading.main_thread().ident or 0)
                attempt.agree(None, session.report_soon)
                attempt.world.is_ready = True
        if session := self._live():
            new_groups.adding_begins()
            session.groups.creating_shared(*group)
            session.report_soon()

    def _drop_implied_world(self) -> None:
        """init_process_group has come after all, and begins the first attempt here as on the other ranks."""
        if self._init and self._init.is_implied and self.attempt:
            self.attempt.world.inits = 0
            self._init = self.attempt = None

    @guarded("following groups")
    def group_registered(self) -> None:
        if (session := self._live()) and self.attempt and self.attempt.world.is_ready:
            following.follow_calls(session, self.attempt.settings)

    @guarded("following groups")
    def split_begins(self, parent: Any) -> None:
        if (session := self._live()) and is_nccl(backends_of_group(parent)):
            session.unrecorded.split_begins(parent.group_name, "split_group")

    @guarded("following groups")
    def split_ends(self) -> None:
        if session := self._live():
            kept_gil = session.unrecorded.keeps_gil
            session.unrecorded.split_ends()
            if kept_gil:
                session.report_now()

    @guarded("starting")
    def default_group_changed(self, group: Any) -> None:
        if group is None:
            self._destroyed()
            return
        backend, own = tables().pg_map.get(group, (None, None))
        if str(backend) == "fake":
            return
        # torch has put the group's prefix before that of the store which it was given.
        given = getattr(own, "underlying_store", own)
        if not self._init:
            self._enter(_Init(introduction.meeting_point(None, own), group.rank(), group.size(), given), None)
        session, attempt = self._live(), self.attempt
        if session is None or attempt is None or attempt.world.is_ready:
            return
        session.groups.scan()
        following.follow_training(session, attempt.settings)
        following.follow_calls(session, attempt.settings)
        if attempt.identity is None:
            attempt.agree(given, session.report_soon)
        elif attempt.world.inits > 1 and group.size() > 1 and store.has_new_attempt(given, attempt.identity):
            self._follow_others(attempt, given)
        attempt.world.is_ready, attempt.world.changed_at = True, time.monotonic()
        if attempt.world.inits == 1:
            session.report_soon()
        if session.over:
            session.stop_collecting()

    def _enter(self, init: _Init, timeout: Any) -> None:
        """The rank enters init_process_group, or is found to have done so."""
        if self.options is None or self._init:
            return
        last, init = self.attempt, init._replace(began_ns=time.time_ns())
        if last and self.session and not self._is_closed and self._goes_on(last, init):
            last.world.inits += 1
            last.world.is_ready, last.world.destroyed_ns = False, 0
            last.world.point = f"{init.point}{''.join(last.world.point.partition('#')[1:])}"
            last.world.changed_at, self._init = time.monotonic(), init
            self.session.groups.begin_world(last.world.inits)
            self._note(0)
        else:
            self._begin_attempt(init)
        if self._init and self.attempt:
            self.attempt.world.timeout_s = timeout.total_seconds() if timeout else None

    def _goes_on(self, last: Attempt, init: _Init) -> bool:
        assert self.options
        seen = init.rank, init.world_size, environment()
        if seen != self._seen:
            settings, _, view = agents_view(self.options)
            place = find_place(os.environ, init.rank, init.world_size)
            if (place.rank, place.world_size) != (last.place.rank, last.place.world_size):
                return False
            if not settings.on or not last.has_settings(self._changes(view)):
                return False
            self._seen = seen
        return last.identity is not None or bool(self.session and self.session.over)

    def _begin_attempt(self, init: _Init, follows_others: bool = False) -> None:
        assert self.options
        (settings, problems, view), last = agents_view(self.options), self.attempt
        place = find_place(os.environ, init.rank, init.world_size)
        if place.rank is None or place.world_size is None:
            return
        before_init.dismiss_ancestor()
        if settings.sdk_disabled or not settings.on:
            # FR_OTEL is neither on nor off. Every other bad setting is reported by the agent.
            if problems and not (settings.sdk_disabled or place.rank):
                stderr.say(f"off: {problems[0]}")
            self.stop()
            return
        guard.strict, native.enabled = settings.strict, settings.native_dumps
        late, point = tables().default_pg is not None and not follows_others, init.point
        # torchrun's variables describe the whole job, whichever way the script passed them on.
        if late and "MASTER_PORT" in os.environ and point.endswith(f":{os.environ['MASTER_PORT']}"):
            point = introduction.meeting_point(None)
        run = settings.run or place.job_id or (last.identity.run if last and last.identity else None)
        if place.world_size > 1 and (job := store.job_id(init.store, last.count + 1 if last else 0)):
            point, run = f"{point}#{job}", run or f"run-{job}"
        # fr_otel.start() after fr_otel.stop(), with no destroy between them.
        resumed = last if late and last and last.world.is_ready and not last.world.destroyed_ns else None
        attempt = Attempt(self.options, settings, self._changes(view), place, point, run, last, bool(resumed))
        session = self._open_session()
        # The ring still holds earlier attempts' entries.
        attempt.hello["since_ns"] = (
            resumed.hello["since_ns"] if resumed else init.began_ns * bool(last or not late)
        )
        attempt.hello["notes"] = introduction.shortcomings(
            session.reporter.has_counters, late and self._recorder_was_unset
        )
        if attempt.spawner and settings.worker_server:
            attempt.hello["worker_socket"] = self._start_worker_server()
        if last and last.is_skipped and place.local_rank in (0, None):
            stderr.say_once("new attempts begin too often to report each; short ones are skipped")
        self.attempt, self._init, self._is_closed, self._seen = attempt, init, False, None
        self._give_up_claim()
        session.calls.sites = session.sites if settings.call_sites else None
        session.calls.samples_all |= settings.sample_ratio is not None or settings.step_traces
        if not follows_others:
            session.groups.begin_world(attempt.world.inits)
            session.trains_on(threading.get_ident())
        session.enter(attempt, renames_groups=follows_others)
        self._note(0)

    @guarded("starting")
    def _follow_others(self, attempt: Attempt, given: Any) -> None:
        """Another rank has taken this world for a new attempt, so it is one for all."""
        with self._changing:
            if self._init and self.session and self.options and self.attempt is attempt:
                self._begin_attempt(self._init, follows_others=True)
                if self.attempt is not attempt:
                    self.attempt.agree(given, self.session.report_soon)
                    self.attempt.world.is_ready = True

    def _follow_others_from_now(self) -> None:
        """On the hook's thread. NCCL's init waits for no other rank, so one may yet begin a new attempt."""
        attempt, session = self.attempt, self._live()
        if self._follower or not (attempt and session and session.groups.has_nccl):
            return
        world = attempt.world
        if world.inits > 1 and world.is_ready and self._changing.acquire(blocking=False):
            try:
                if self._init and (own := tables().pg_map.get(tables().default_pg)):
                    given = getattr(own[1], "underlying_store", own[1])
                    self._follower = store.Follower(
                        given, attempt.identity, lambda: self._follow_others(attempt, given)
                    )
            finally:
                self._changing.release()

    def _destroyed(self) -> None:
        with self._changing:
            session, self._init = self._live(), None
        self._let_go_of_store()
        if self.attempt:
            self.attempt.world.destroyed_ns, self.attempt.world.changed_at = time.time_ns(), time.monotonic()
        if session is None:
            return
        following.forget_groups(session)
        if "exception" in (bye := _bye("destroy", sys.exc_info()[1])):
            self._is_closed = True
            session.leave(bye)
        else:
            self._note(DESTROYED)
            # While a rank that serves the store is held up here, its peers' next init would connect to it.
            session.flush(waits=bool(self.attempt and self.attempt.place.rank) or store.is_in_launcher())

    def _let_go_of_store(self) -> None:
        """A store that rank 0 serves keeps its port for as long as anything refers to it."""
        follower, self._follower = self._follower, None
        for user in filter(None, (follower, self.attempt.agreement if self.attempt else None)):
            user.close()

    def _note(self, state: int) -> None:
        """For the agent to read if the process dies before its next report."""
        if self.session and self.session.last_op:
            self.session.last_op.memory[0] = state

    @guarded("torch's worker server")
    def _start_worker_server(self) -> str | None:
        if self._worker_socket is None:
            path = os.path.join(runtime.socket_folder(), f"{os.getpid()}-{os.urandom(4).hex()}.rank")
            self._worker_socket = path if control_plane.start_worker_server(path) else None
        return self._worker_socket

    def _give_up_claim(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            before_init.give_up(claim)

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

    def _end(self, bye: Message) -> None:
        with self._changing:
            self._init, self._is_closed = None, True
        if self.session and not self.session.over:
            following.stop()
            intercepts.unhook()
            self.session.end(bye)
        self._let_go_of_store()
        self._give_up_claim()

    def stop(self) -> None:
        self.options = self._foreseen = self._seen = None
        self._end(_bye("stop" if self.attempt else WITHDRAW, None))

    @guarded("the last report")
    def _at_exit(self) -> None:
        if self._pid != os.getpid():
            return
        with contextlib.suppress(KeyboardInterrupt):
            self._end(_bye("exit", sys.exc_info()[1] or getattr(sys, "last_value", None)))
        if self._worker_socket:
            with contextlib.suppress(OSError):
                os.unlink(self._worker_socket)

    def _after_fork(self) -> None:
        """The child has none of our threads. Its copy of the socket would hide the parent's death."""
        if self.session:
            self.session.close_descriptors()
        following.stop()
        new_groups.after_fork()
        self.session = self.attempt = self._init = self._follower = self._foreseen = None
        self._worker_socket = self._claim = self._seen = None
        self._changing = threading.RLock()
        if tables().default_pg is not None:
            self.options = None


_rank = _Rank()


def arm_from_environment() -> None:
    _rank.arm(Options())


def is_armed() -> bool:
    return _rank.options is not None


def start(options: Options) -> None:
    if options != _rank.options:
        # Before init_process_group the session follows a change of settings by itself.
        if _rank.attempt or options.in_process:
            _rank.stop()
        _rank.arm(options)


def stop() -> None:
    _rank.stop()
