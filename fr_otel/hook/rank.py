"""The attempts and worlds of one process. A world lasts from init_process_group to its destroy.

After a clean destroy, the next world with the same place and settings is the same attempt, unless another
rank has begun a new one.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_otel import runtime, stderr
from fr_otel.hook import before_init, following, guard, introduction, sites, store
from fr_otel.hook.attempt import Attempt, Options, read_settings
from fr_otel.hook.guard import guarded
from fr_otel.hook.session import Session
from fr_otel.hook.torch import control_plane, intercepts, native
from fr_otel.hook.torch.state import default_store, environment, tables
from fr_otel.launchers import find_place
from fr_otel.wire import DESTROYED, WITHDRAW, Message

# A remade world that lasts less than this is left to the next report, since a flush takes some 50 ms.
_BRIEF_S = 5.0


class Init(NamedTuple):
    """A call of init_process_group. Its rank and size are None where the script leaves them to torch."""

    point: str
    rank: int | None
    world_size: int | None
    store: Any = None
    began_ns: int = 0
    # It stands in for a call that has not come, in a process that has only shared groups.
    is_implied: bool = False


def bye_with(reason: str, error: BaseException | None) -> Message:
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


class Rank:
    """Holds the process's session, and its latest attempt. The thread that makes groups changes them."""

    def __init__(self, on_session: Callable[[], None], options: Options | None = None) -> None:
        self.options = options
        self.session: Session | None = None
        self.attempt: Attempt | None = None
        # From the entry to init_process_group until its destroy. It holds the job's store.
        self.init: Init | None = None
        # Until the first such entry, if the process seems to be a rank.
        self.start: before_init.Start | None = None
        self.recorder_was_unset = False
        self.worker_socket: str | None = None
        self._on_session = on_session
        # The attempt takes no further world: it has met an exception, or fr_otel.stop().
        self._is_closed = True
        self._follower: store.Follower | None = None
        self._changing = threading.RLock()
        # All that the latest look at the process's place and settings rested on.
        self._seen: object = None

    def watch_start(self) -> None:
        with contextlib.suppress(OSError):  # If there is no folder for sockets, init says so.
            self.start = start = before_init.claim()
            if start:
                self._open_session().foresee = lambda: start.foresee(self.options)

    def _open_session(self) -> Session:
        if self.session is None or self.session.over:
            assert self.options
            earlier, self.session = self.session, Session(has_agent=not self.options.in_process)
            self.session.on_turn = self._follow_others_from_now
            self.session.reporter.sent_until_ns = earlier.reporter.sent_until_ns if earlier else 0
            self._on_session()
        return self.session

    def live(self) -> Session | None:
        """The session, while it follows a world."""
        return self.session if self.init and self.session and not self.session.over else None

    def enter(self, init: Init, timeout: Any) -> None:
        """The rank enters init_process_group, or is found to have done so."""
        if self.options is None or self.init:
            return
        last, init = self.attempt, init._replace(began_ns=time.time_ns())
        if last and self.session and not self._is_closed and self._goes_on(last, init):
            last.world.remake(init.point)
            self.init = init
            self.session.groups.begin_world(last.world.inits)
            self._note(0)
        else:
            self._begin_attempt(init)
        if self.init and self.attempt:
            self.attempt.world.timeout_s = timeout.total_seconds() if timeout else None

    def _goes_on(self, last: Attempt, init: Init) -> bool:
        assert self.options
        seen = init.rank, init.world_size, environment()
        if seen != self._seen:
            settings, _, changes = read_settings(self.options)
            place = find_place(os.environ, init.rank, init.world_size)
            if (place.rank, place.world_size) != (last.place.rank, last.place.world_size):
                return False
            if not settings.on or not last.has_settings(changes):
                return False
            self._seen = seen
        return last.identity is not None or bool(self.session and self.session.over)

    def _begin_attempt(self, init: Init, follows_others: bool = False) -> None:
        assert self.options
        (settings, problems, changes), last = read_settings(self.options), self.attempt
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
        attempt = Attempt(self.options, settings, changes, place, point, run, last, bool(resumed))
        session = self._open_session()
        # The ring still holds earlier attempts' entries.
        attempt.hello["since_ns"] = (
            resumed.hello["since_ns"] if resumed else init.began_ns * bool(last or not late)
        )
        attempt.hello["notes"] = introduction.shortcomings(
            session.reporter.has_counters, late and self.recorder_was_unset
        )
        if attempt.spawner and settings.worker_server:
            attempt.hello["worker_socket"] = self._start_worker_server()
        if last and last.is_skipped and place.local_rank in (0, None):
            stderr.say_once("new attempts begin too often to report each; short ones are skipped")
        self.attempt, self.init, self._is_closed, self._seen = attempt, init, False, None
        self._end_start()
        session.calls.sites = session.sites if settings.call_sites else None
        session.calls.samples_all |= bool(settings.sample_ratio) or settings.step_traces
        if not follows_others:
            session.groups.begin_world(attempt.world.inits)
            session.trains_on(threading.get_ident())
        session.enter(attempt, renames_groups=follows_others)
        self._note(0)

    def initialized(self, given: Any) -> None:
        """Notes that init_process_group has made its group, on this store."""
        session, attempt = self.live(), self.attempt
        if session is None or attempt is None or attempt.world.is_ready:
            return
        session.groups.scan()
        following.follow_training(session, attempt.settings)
        following.follow_calls(session, attempt.settings)
        if attempt.identity is None:
            attempt.agree(given, session.report_soon)
        elif (
            attempt.world.inits > 1
            and attempt.place.world_size != 1
            and store.has_new_attempt(given, attempt.identity)
        ):
            self._follow_others(attempt, given)
        attempt.world.is_ready, attempt.world.changed_at = True, time.monotonic()
        if attempt.world.inits == 1:
            session.report_soon()
        if session.over:
            session.stop_collecting()

    def drop_implied_world(self) -> None:
        """Forgets the implied world, so that init_process_group begins the first attempt."""
        if self.init and self.init.is_implied and self.attempt:
            self.attempt.world.inits = 0
            self.init = self.attempt = None

    @guarded("starting")
    def _follow_others(self, attempt: Attempt, given: Any) -> None:
        """Begins a new attempt, because another rank has taken this world for one."""
        with self._changing:
            if self.init and self.session and self.options and self.attempt is attempt:
                self._begin_attempt(self.init, follows_others=True)
                if self.attempt is not attempt:
                    self.attempt.agree(given, self.session.report_soon)
                    self.attempt.world.is_ready = True

    def _follow_others_from_now(self) -> None:
        """Looks out, from the hook's thread, for a rank that begins a new attempt.

        NCCL's init waits for no other rank, so one may yet do so.
        """
        attempt, session = self.attempt, self.live()
        if self._follower or not (attempt and session and session.groups.has_nccl):
            return
        if attempt.world.inits > 1 and attempt.world.is_ready and self._changing.acquire(blocking=False):
            try:
                if self.init and (given := default_store()) is not None:
                    follow = functools.partial(self._follow_others, attempt, given)
                    self._follower = store.Follower(given, attempt.identity, follow)
            finally:
                self._changing.release()

    def destroyed(self) -> None:
        with self._changing:
            session, self.init = self.live(), None
        self._let_go_of_store()
        if self.attempt is None:
            return
        world, now = self.attempt.world, time.monotonic()
        is_brief = world.inits > 1 and now - world.changed_at < _BRIEF_S
        world.destroyed_ns, world.changed_at = time.time_ns(), now
        if session is None:
            return
        following.forget_groups(session)
        if "exception" in (bye := bye_with("destroy", sys.exc_info()[1])):
            self._is_closed = True
            session.leave(bye)
            return
        self._note(DESTROYED)
        if not is_brief:
            # While a rank that serves the store is held up here, its peers' next init would connect to it.
            session.flush(waits=bool(self.attempt.place.rank) or store.is_in_launcher())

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
        if self.worker_socket is None:
            path = os.path.join(runtime.socket_folder(), f"{os.getpid()}-{os.urandom(4).hex()}.rank")
            self.worker_socket = path if control_plane.start_worker_server(path) else None
        return self.worker_socket

    def _end_start(self) -> None:
        start, self.start = self.start, None
        if start:
            start.end()

    def end(self, bye: Message) -> None:
        with self._changing:
            self.init, self._is_closed = None, True
        if self.session and not self.session.over:
            following.stop()
            intercepts.unhook()
            self.session.end(bye)
        self._let_go_of_store()
        self._end_start()

    def stop(self) -> None:
        self.options = self._seen = None
        self.end(bye_with("stop" if self.attempt else WITHDRAW, None))
