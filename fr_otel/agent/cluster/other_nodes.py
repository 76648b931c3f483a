"""What the rest of the agent knows of the other nodes. A board may hang, so turns run on a thread."""

from collections.abc import Callable

from fr_otel import stderr
from fr_otel.agent.cluster.exchange import Exchange, View
from fr_otel.agent.cluster.posts import Told
from fr_otel.agent.cluster.publisher import Update
from fr_otel.agent.cluster.store_link import StoreLink, timeout_s
from fr_otel.agent.loop import Loop
from fr_otel.config import Settings
from fr_otel.model.snapshot import Job, RankState
from fr_otel.runfolder.writer import attempt_folder

_WATCH_S = 15.0
_WITHOUT = "Without a shared FR_OTEL_DIR, each node's verdict covers its own ranks"
# What every node would say alike, only the first four log.
_NODES_THAT_SPEAK = 4


def is_among_first_nodes(job: Job) -> bool:
    return job.ranks[0].rank < _NODES_THAT_SPEAK * len(job.ranks)


class OtherNodes:
    """Holds the update that waits for its turn. The loop gives it one at each tick, and reads `view`."""

    def __init__(
        self, loop: Loop, settings: Settings, node: int, point: str, wake: Callable[[], None]
    ) -> None:
        """`point` is where the ranks meet. `wake` is called after each turn."""
        self._loop = loop
        self._settings = settings
        self._wake = wake
        self._is_tcp = point.startswith("tcp://")
        use_store = settings.store and self._is_tcp
        self._link = StoreLink(point, timeout_s(settings.stall_seconds), loop.outside) if use_store else None
        self._exchange = Exchange(node, self._link, self._on_garbage, loop.outside)
        self._update: Update | None = None
        self._world = self._followed = point, 1
        self._told: Told | None = None
        self._busy = self._closed = self._aloud = False
        self._watch_until = 0.0
        self._world_size = 0
        self._first_at: float | None = None
        self._failing_since: float | None = None

    @property
    def view(self) -> View | None:
        return self._exchange.view

    @property
    def told(self) -> Told | None:
        """The latest message of any node's."""
        known = (self._exchange.told, self._told)
        return max(filter(None, known), key=lambda told: told.number, default=None)

    def is_in_reach(self, now: float) -> bool:
        """Whether a view is there, or about to come."""
        view, limit_s = self.view, timeout_s(self._settings.stall_seconds) + 1
        if view is None:
            return self._first_at is None or now - self._first_at < (limit_s if self._busy else 1.0)
        return self._exchange.over or now - view.at < limit_s + 2 + self._world_size / 1000

    @property
    def store_problem(self) -> str | None:
        link = self._link
        return (
            f"the job's store at {link.address} does not answer ({link.problem})"
            if link and link.problem
            else None
        )

    @property
    def posted(self) -> bool:
        """The latest update is on the board, if that can be."""
        return self._update is None and not self._busy

    @property
    def over(self) -> bool:
        return self._first_at is None or self._closed or self._exchange.over

    def update(self, update: Update, now: float) -> None:
        if self._first_at is None and update.report.job.partial:
            self._first_at, self._world_size = now, update.report.job.world_size or 0
        if not self.over:
            self._update = update
            self._start_turn()

    def follow(self, point: str, inits: int) -> None:
        """Takes where the ranks of the latest world meet, and that world's number."""
        self._world = point, inits

    def tell(self, told: Told) -> None:
        self._told = told

    def watch(self, now: float) -> None:
        """For a while, read all nodes' reports here, and have them sent often."""
        self._watch_until = now + _WATCH_S

    def close(self) -> None:
        self._closed = True
        self._start_turn()

    def _start_turn(self) -> None:
        """Starts a turn with the latest update, unless one is running."""
        if self._busy:
            return
        update, self._update = self._update, None
        if update and not self._exchange.over:
            self._busy = True
            try:
                self._loop.in_background(lambda: self._guarded_turn(update), self._end_turn)
            except RuntimeError:
                self._busy = False  # The host has no thread to spare now.
        elif self.over and self._link:
            self._link.close()

    def _end_turn(self, _: object) -> None:
        self._busy = False
        self._wake()
        self._start_turn()

    def _guarded_turn(self, update: Update) -> None:
        with self._loop.failures.guard("other_nodes"):
            self._turn(update)

    def _turn(self, update: Update) -> None:
        job, now = update.report.job, self._loop.outside.now()
        # At the start a node may not yet know that it has all the job's ranks.
        if len(job.ranks) == job.world_size:
            self._exchange.withdraw()
            self._exchange.over = True
            return
        if (world := self._world) != self._followed and world[1] > 1:
            self._followed, self._failing_since = world, None
            if self._link and world[0].startswith("tcp://"):
                self._link.follow(world[0])
        self._aloud = is_among_first_nodes(job)
        folder = attempt_folder(self._settings.evidence_dir, job.run or "", job.attempt or "")
        self._exchange.turn(update, self._told, now < self._watch_until, folder)
        self._say_what_is_lacking(job, now)

    def _say_what_is_lacking(self, job: Job, now: float) -> None:
        """Says once that the nodes cannot meet.

        It does so only while the job goes on, since a store is not there yet at its start and goes at its
        end.
        """
        problem = self.store_problem if self._is_tcp else "the job's store is not a TCPStore"
        self._failing_since = (self._failing_since or now) if problem and self._settings.store else None
        running = [rank.quiet_s or 0.0 for rank in job.ranks if rank.state is RankState.RUNNING]
        moved_at = now - min(running, default=now)
        if self._aloud and self._failing_since and moved_at > self._failing_since + 2:
            stderr.say_once(f"{problem}. {_WITHOUT}", key="store")

    def _on_garbage(self) -> None:
        if self._aloud:
            stderr.say_once(
                "values under fr_otel/ in the job's store are damaged, and are ignored", key="store"
            )
