"""What is known of a rank only while it stands still, and how that goes into its snapshot."""

import math
from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.ranks.movement import Movement, Signs
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Block, Child, Ending, KernelView, Listening, RankSnapshot
from fr_otel.recorder.context import frames
from fr_otel.scrub import scrubbed
from fr_otel.text import printable
from fr_otel.wire import Message

# A rank that has stood still for this long is where its last report says, and its stack means something.
STILL_S = 1.0
# A rank that has gone on for this long after one of its threads died did not need that thread.
_OUTLIVED_S = 60.0


def _as_ending(raised: Message, now_ns: int) -> Ending:
    exception, signal = raised.get("exception"), raised.get("signal")
    return Ending(
        now_ns,
        signal=printable(signal, 20) if signal else None,
        exception=scrubbed(exception, 1000) if exception else None,
        traceback=frames(raised["traceback"]),
    )


class Surroundings(NamedTuple):
    """What was found around a rank that stood still with this stack."""

    stack: tuple[Frame, ...] = ()
    blocks: tuple[Block, ...] = ()
    kernel: KernelView | None = None
    children: tuple[Child, ...] = ()
    listening: Listening | None = None


class Standstill:
    """Holds one rank's signs of life, threads, exception in hand, movement and surroundings.

    Its tracker feeds it the hook's reports, and the sampler what it finds from outside.
    """

    def __init__(self, pid: int, movement: Movement) -> None:
        self.movement = movement
        self.signs = Signs(pid)
        self.surroundings = Surroundings()
        # When the hook last saw the training thread with another stack.
        self.stack_changed_at = -math.inf
        self._threads: tuple[tuple[str, tuple[Frame, ...]], ...] = ()
        self._helpers: tuple[tuple[Frame, ...], ...] = ()
        self._handling: Ending | None = None
        self._exit_handler: Frame | None = None
        self._dead_thread: tuple[str, Ending] | None = None
        self._died_at = self._progress_at = 0.0

    def see_step(self, at: float) -> None:
        self.signs = self.signs._replace(step_at=at)

    def take_report(self, report: Message, stack: tuple[Frame, ...], now: float, now_ns: int) -> None:
        """Takes in a hook's report, which has only what has changed since the last."""
        signs = self.signs
        if stack != signs.stack:
            self.stack_changed_at = now
        behind_since = report.get("gpu_behind_since", signs.gpu_behind_since)
        gpu_moved = signs.gpu_behind_since is not None and behind_since not in (None, signs.gpu_behind_since)
        self.signs = signs._replace(
            thread=int(report.get("thread") or signs.thread),
            own_threads=tuple(map(int, report.get("own_threads", signs.own_threads))),
            python_threads=tuple(map(int, report.get("python_threads", signs.python_threads))),
            random_at=float(report.get("random_at", signs.random_at)),
            stack=stack,
            ran_python_at=now if "position" in report or stack != signs.stack else signs.ran_python_at,
            gpu_behind_since=None if behind_since is None else float(behind_since),
            gpu_moved_at=now if gpu_moved else signs.gpu_moved_at,
        )
        if "threads" in report:
            self._threads = tuple((scrubbed(name, 60), frames(rows)) for name, rows in report["threads"][:4])
        if "helpers" in report:
            self._helpers = tuple(map(frames, report["helpers"][:4]))
        if "handling" in report:
            held = report["handling"]
            self._handling = _as_ending(held, now_ns) if held else None
            self._exit_handler = next(iter(frames(held.get("exit_handler", ()))), None) if held else None
        if died := report.get("dead_thread"):
            self._dead_thread = scrubbed(died["name"], 60), _as_ending(died, now_ns)
            self._died_at = float(died["at"])
        self._progress_at = float(report["progress_at"])

    def added_to(self, snapshot: RankSnapshot) -> RankSnapshot:
        near = self.surroundings
        same_place = users_frames(near.stack)[:1] == users_frames(snapshot.stack)[:1]
        return replace(
            snapshot,
            blocks=tuple(block for block in near.blocks if block.frame in snapshot.stack),
            kernel=near.kernel if same_place else None,
            children=near.children if same_place else (),
            listening=near.listening if same_place else None,
            threads=self._threads,
            helpers=() if snapshot.longest_wait_s else self._helpers,
            handling=snapshot.handling if snapshot.ending else self._handling,
            exit_handler=self._exit_handler,
            dead_thread=self._dead_thread if self._progress_at - self._died_at < _OUTLIVED_S else None,
        )
