"""The ranks of one node: who is there, who should be, and who has left."""

import os
from collections.abc import Callable
from dataclasses import replace

from fr_otel import stderr
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.call_paths import CallPaths
from fr_otel.agent.ranks.departures import Departures
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.links import Links
from fr_otel.agent.ranks.machine_health import MachineHealth
from fr_otel.agent.ranks.nccl_status import NcclStatus
from fr_otel.agent.ranks.not_started import NotStarted
from fr_otel.agent.ranks.sample_idle_ranks import IdleSampler
from fr_otel.agent.ranks.silent_ranks import SilentRankReader
from fr_otel.agent.ranks.source_blocks import branches_around
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.config import Settings
from fr_otel.host.cores import Cores
from fr_otel.host.processes import Process, children_by_rank, kill
from fr_otel.host.worker_server import remove_socket
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.model.step_time import StepTime
from fr_otel.performance.step_times import mean_of
from fr_otel.wire import Message

# A tick this late means that the agent itself was stopped or starved.
_HELD_UP_S = 1.25
# A rank whose exit status is unknown failed alone if another outlived it by this much.
_OUTLIVED_S = 0.3
# Deaths that are noticed this close together were noticed in one go, and their order says nothing.
_AT_ONCE_S = 0.002


class LocalRanks:
    """Holds a tracker for each rank that has said hello. Only the loop's thread calls it."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        first: Hello,
        in_process: bool,
        on_death: Callable[[], None],
        now: float,
    ) -> None:
        self.trackers: dict[int, RankTracker] = {}
        self.expected = () if in_process else first.local_ranks
        self.departures = Departures(self.trackers.values())
        self._loop = loop
        self._outside = loop.outside
        self._guard = loop.failures.guard
        self._settings = settings
        self._first = first
        self._in_process = in_process
        self._on_death = on_death
        self._silent_reader = SilentRankReader(loop, settings.stall_seconds)
        self._sampler = IdleSampler(loop, settings.stall_seconds)
        self.health = MachineHealth(loop, settings.stall_seconds)
        self.nccl_status = NcclStatus(loop, settings.ras)
        has_other_hosts = not first.one_host and len(self.expected) < first.world_size
        self._links = Links(loop, settings.stall_seconds, first.store_port) if has_other_hosts else None
        self._cores = Cores()
        self._observed_at = now
        self._not_started = NotStarted(
            loop, settings, self._pids_not_started, self._sampler, self._silent_reader
        )

    @property
    def _most_inits(self) -> int:
        return max((tracker.presence.inits for tracker in self.trackers.values()), default=0)

    @property
    def had_no_rank(self) -> bool:
        return all(tracker.was_no_rank for tracker in self.trackers.values())

    @property
    def never_began(self) -> bool:
        """Whether each process was no rank, or was cancelled before it reached init_process_group."""
        return all(
            tracker.was_no_rank or (tracker.state is RankState.CANCELLED and not tracker.presence.inits)
            for tracker in self.trackers.values()
        )

    @property
    def point(self) -> str:
        """Where the ranks of the latest world meet."""
        return max(self.trackers.values(), key=lambda tracker: tracker.presence.inits).point

    @property
    def any_left(self) -> bool:
        return any(tracker.departure for tracker in self.trackers.values())

    @property
    def all_left(self) -> bool:
        return all(tracker.departure for tracker in self.trackers.values())

    @property
    def any_exiting(self) -> bool:
        return any(tracker.exiting for tracker in self.trackers.values())

    @property
    def any_waits_to_leave(self) -> bool:
        return any(tracker.departure and not tracker.released for tracker in self.trackers.values())

    def is_settled(self, now: float) -> bool:
        """Whether nothing more is about to be learned, so that a verdict can be told."""
        trackers = self.trackers.values()
        overdue = any(tracker.is_overdue(now) for tracker in trackers)
        looks = not self.any_left and (overdue or self._sampler.is_behind(trackers, now))
        # An unsettled node alerts the others, so a wait that is not yet due to be told does not count.
        due_at = now - self._settings.stall_seconds + 0.5
        looks |= any(
            t.call_paths.is_awaited(now) and (self.any_left or t.progress_at < due_at) for t in trackers
        )
        return self.departures.is_settled(now) and not (looks or self.health.awaits_health(now))

    def join(
        self, hello: Hello, send: Callable[[Message], None], process: Process | None, now: float
    ) -> RankTracker:
        tracker = RankTracker(hello, self._settings, send, process, now, self._outside)
        if earlier := self.trackers.get(hello.rank):
            # Another process with the rank's variables, such as a monitor that a wrapper has started.
            if hello.before_init and earlier.connected and earlier.hello.pid != hello.pid:
                return tracker
            tracker.take_over_from(earlier)
        for gone in [one.rank for one in self.trackers.values() if one.was_no_rank]:
            del self.trackers[gone]
        self.trackers[hello.rank] = tracker
        return tracker

    def take_deaths(self, now: float) -> None:
        inits = self._most_inits
        for tracker in list(self.trackers.values()):
            if tracker.take_death(now, inits):
                self._on_death()
                if tracker.hello.worker_socket:
                    self._outside.call(remove_socket, tracker.hello.worker_socket)
            if tracker.was_no_rank:
                self._drop(tracker)

    def withdraw(self, tracker: RankTracker, now: float) -> None:
        """A process that was watched before init_process_group belongs to another agent, or to none.

        Unless some rank here has entered that call, the others' start was foreseen as wrongly as this one's.
        """
        for one in [tracker] if self._most_inits else list(self.trackers.values()):
            if not one.departure:
                one.leave(RankState.ENDED, now, self._outside.now_ns()).reason = "stop"
                one.send({"type": "dismissed"})
                self._drop(one)

    def _drop(self, tracker: RankTracker) -> None:
        """The last one stays, so that the node has a rank to end with."""
        if len(self.trackers) > 1:
            del self.trackers[tracker.rank]
        elif tracker.departure:
            tracker.departure.state, tracker.departure.reason = RankState.ENDED, "stop"

    def observe(self, now: float) -> None:
        since, self._observed_at = self._observed_at, now
        if now - since > _HELD_UP_S:
            presences = [tracker.presence for tracker in self.trackers.values()]
            for presence in presences:
                presence.note_hold_up(since, now)
            for start, end in self._loop.suspensions(since, now):
                suspended = [presence.note_suspension(start, end) for presence in presences]
                self._not_started.began_at += end - start if all(suspended) else 0.0
        self.take_deaths(now)
        for tracker in self.trackers.values():
            with self._guard("ranks"):
                if tracker.process or self._in_process:
                    tracker.notice_giving_up(now)
                tracker.observe(now)
                self._silent_reader.read_if_silent(tracker, now)
                self._read_source(tracker.call_paths)
        with self._guard("ranks"):
            self.health.read(self.trackers.values(), now)
        with self._guard("ranks"):
            alive = [t for t in self.trackers.values() if t.process or (self._in_process and not t.departure)]
            self._sampler.look(alive, now)
        self._judge_unknown(now)
        if not self._in_process:
            self._outside.call(
                self._cores.avoid, [t.process.pid for t in self.trackers.values() if t.process]
            )

    def _read_source(self, paths: CallPaths) -> None:
        if (lines := paths.lines_to_read()) is not None:
            self._loop.in_background(lambda: self._outside.call(branches_around, lines), paths.keep_branches)

    def _judge_unknown(self, now: float) -> None:
        ends = sorted(
            tracker.departure.at if tracker.departure else now for tracker in self.trackers.values()
        )
        for tracker in self.trackers.values():
            left = tracker.departure
            is_first = left and left.at == ends[0] < ends[-1] - _OUTLIVED_S and ends[1] - ends[0] > _AT_ONCE_S
            if left and is_first and not (left.reason or left.status_known):
                tracker.fail_alone()

    def _pids_not_started(self) -> dict[int, int]:
        known = tuple(tracker.hello.pid for tracker in self.trackers.values())
        missing = tuple(rank for rank in self.expected if rank not in self.trackers)
        return self._outside.call(children_by_rank, self._first.launcher_pid, known, missing)

    def kill(self) -> None:
        """Ends the ranks with SIGKILL, which a rank that is stopped or holds the GIL cannot put off."""
        processes = [tracker.process for tracker in self.trackers.values() if tracker.process]
        pids = [process.pid for process in processes if not process.gone]
        if self._in_process:
            pids = [os.getpid()]
        elif self._not_started.pids:
            pids += self._pids_not_started().values()
        for pid in pids:
            self._outside.call(kill, pid)

    def say_notes(self, hosting: Hosting) -> None:
        trackers = self.trackers.values()
        if not hosting.restarted and (not hosting.in_process or self._first.rank == 0):
            for text in (*hosting.warnings, *(note for tracker in trackers for note in tracker.notes)):
                stderr.say_once(text)
        if lost := next((tracker for tracker in trackers if tracker.op_log.overrun), None):
            stderr.say_once(
                f"rank {lost.rank} overran its Flight Recorder, so records are lost and counted in "
                f"fr_records_lost_total; a TORCH_FR_BUFFER_SIZE above {lost.hello.ring_size} keeps more",
                key="overrun",
            )

    def usual_step(self) -> StepTime | None:
        steps = [step for tracker in self.trackers.values() if (step := tracker.records.step_watch.usual)]
        return mean_of(steps) if steps else None

    def snapshots(self, host: str, agent: str, now: float) -> tuple[list[RankSnapshot], bool]:
        """The ranks, and whether some are left out because they run on without fr-otel."""
        found: list[RankSnapshot] = []
        all_left = self.all_left
        goes_on = self._most_inits > 1 and not self.any_left
        for tracker in self.trackers.values():
            with self._guard("ranks"):
                tracker.collect(now)
                if all_left or not (tracker.departure and tracker.departure.reason == "stop"):
                    snapshot = tracker.snapshot(host, agent, now, goes_on)
                    # What RAS says is about the whole job, so one rank carries it.
                    health = self.health.health_of(tracker) + (() if found else self.nccl_status.signals)
                    found.append(replace(snapshot, health=health) if health else snapshot)
        with self._guard("ranks"):
            found = self._links.added_to(found, now) if self._links else found
        left_out = any(w.departure and w.departure.reason == "stop" for w in self.trackers.values())
        # A rank whose snapshot has failed must not pass for one that has gone silent.
        left_out |= len(found) < len(self.trackers)
        absent = [] if self.had_no_rank else [rank for rank in self.expected if rank not in self.trackers]
        # Once an op has finished, a rank that never said hello must be running without us.
        if any(tracker.op_log.history for tracker in self.trackers.values()):
            return sorted(found, key=lambda rank: rank.rank), left_out or bool(absent)
        found += (self._not_started.snapshot(rank, host, agent, now, not all_left) for rank in absent)
        return sorted(found, key=lambda rank: rank.rank), left_out
