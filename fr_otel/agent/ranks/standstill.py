"""What is known of a rank only while it stands still, and how that goes into its snapshot."""

from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.ranks.activity import Activity
from fr_otel.config import Settings
from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.stacks import users_frames, with_site_of_wait
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Block, BlockKind, Child, Ending, KernelView, RankSnapshot
from fr_otel.recorder.context import frames
from fr_otel.text import printable
from fr_otel.wire import Message

# A rank that has stood still for this long is where its last report says, and its stack means something.
STILL_S = 1.0
# On a busy host a rank that works may show no sign of it for a couple of seconds.
_LEAST_WINDOW_S = 4.0


class Surroundings(NamedTuple):
    """What a close look has found of a rank that stood still with this stack."""

    stack: tuple[Frame, ...] = ()
    blocks: tuple[Block, ...] = ()
    kernel: KernelView | None = None
    children: tuple[Child, ...] = ()


class Standstill:
    """Holds one rank's threads, exception in hand, activity and surroundings.

    Its tracker feeds it the hook's reports, and the close look what it finds from outside.
    """

    def __init__(self, settings: Settings, pid: int, now: float) -> None:
        self.activity = Activity(now)
        self.surroundings = Surroundings()
        # The kernel's id of its training thread.
        self.thread = pid
        self._settings = settings
        self._threads: tuple[tuple[str, tuple[Frame, ...]], ...] = ()
        self._handling: Ending | None = None

    def take_report(self, report: Message, stack: tuple[Frame, ...], now: float, now_ns: int) -> None:
        self.thread = int(report.get("thread") or self.thread)
        if "position" in report:
            self.activity.see_change(stack, now)
        if "threads" in report:
            self._threads = tuple((printable(name, 60), frames(rows)) for name, rows in report["threads"][:4])
        if raised := report.get("handling"):
            exception, traceback = printable(raised["exception"], 1000), frames(raised["traceback"])
            self._handling = Ending(now_ns, exception=exception, traceback=traceback)
        elif "handling" in report:
            self._handling = None

    def added_to(self, snapshot: RankSnapshot, quiet_s: float, now: float) -> RankSnapshot:
        activity, near = self.activity, self.surroundings
        same_place = users_frames(near.stack)[:1] == users_frames(snapshot.stack)[:1]
        blocks = tuple(block for block in near.blocks if block.frame in snapshot.stack)
        spins = any(block.kind is BlockKind.SPIN for block in blocks)

        def lately(at: float, within_s: float) -> bool:
            """Its work before its last op says nothing of now."""
            recent = activity.counted_at - at < max(_LEAST_WINDOW_S, within_s)
            return not spins and recent and now - at < quiet_s - STILL_S

        return replace(
            snapshot,
            records=with_site_of_wait(snapshot.records, snapshot.stack, alone=not self._threads),
            idle_s=max(0.0, min(quiet_s, now - (activity.arrived_at if spins else activity.moved_at))),
            working=lately(activity.worked_at, self._settings.stall_seconds / 2),
            busy=lately(activity.busy_at, self._settings.stall_seconds),
            looping=activity.wakes,
            stood_before_s=activity.stood_before_s(snapshot.stack),
            blocks=blocks,
            kernel=near.kernel if same_place else None,
            children=near.children if same_place else (),
            threads=self._threads,
            handling=None if snapshot.ending else self._handling,
        )

    def hangs(self, snapshot: RankSnapshot, waited_s: float) -> bool:
        """A rank that polls may wait for an upload, unlike one that is idle in a loader, a lock or an op."""
        settings, idle_s = self._settings, snapshot.idle_s or 0.0
        held = idle_s >= settings.stall_seconds and what_holds(snapshot) is not None
        return held or waited_s >= settings.stall_seconds / 2 or idle_s >= settings.pause_limit_s
