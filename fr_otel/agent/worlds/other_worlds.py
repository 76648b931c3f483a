"""What the rest of the agent knows of the run's other worlds. A place may hang, so turns run on a thread."""

from collections.abc import Mapping
from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.worlds.exchange import Turn, WorldExchange
from fr_otel.agent.worlds.posts import MOST_RANKS_TOLD
from fr_otel.config import Settings
from fr_otel.model.snapshot import Job, World

# A turn that takes longer has left what is known of the others out of date.
_LONGEST_TURN_S = 30.0


class OtherWorlds:
    """Holds when the next turn is due. The node's tick gives it the job, and reads `others` and `tokens`."""

    def __init__(self, loop: Loop, settings: Settings, first: Hello) -> None:
        self._loop = loop
        self._first = first
        self._exchange = WorldExchange(settings.evidence_dir, settings.store, loop.outside)
        self._began_at: float | None = None
        self._due_at = 0.0
        self._has_left = False

    def others(self, now: float) -> tuple[World, ...]:
        is_stuck = self._began_at is not None and now - self._began_at > _LONGEST_TURN_S
        found = self._exchange.others
        return tuple(replace(world, unheard=True) for world in found) if is_stuck else found

    @property
    def tokens(self) -> Mapping[str, str | None]:
        """The token of each shared group, by its key.

        It is None where there is none, and absent until the store has been asked.
        """
        return self._exchange.tokens

    @property
    def idle(self) -> bool:
        return self._began_at is None

    def update(self, own: Job, seen: Job, speaks: bool, last: bool, now: float) -> None:
        """Starts an exchange with the other worlds if one is due.

        `own` has this node's ranks, and `seen` as much of the job as this node sees.
        """
        if self._began_at is not None or self._has_left:
            return
        views = (view for rank in own.ranks for view in rank.groups if view.shared)
        has_news = any(view.key not in self.tokens for view in views)
        if not (has_news or last or (speaks and now >= self._due_at)):
            return
        # The cost of a turn grows with the ranks that are told and heard.
        ranks = min(len(seen.ranks), MOST_RANKS_TOLD) + sum(len(w.ranks) for w in self._exchange.others)
        period_s = max(min(2.0, own.limits.stall_s / 10), ranks / 200)
        self._began_at, self._due_at, self._has_left = now, now + 0.9 * period_s, last
        program = dict(self._first.attributes).get("service.name", "")
        turn = Turn(
            seen if speaks else own, speaks, own.ranks, self._first.launcher_pid, program, period_s, last
        )
        try:
            self._loop.in_background(lambda: self._turn(turn), self._end_turn)
        except RuntimeError:
            self._began_at = None  # The host has no thread to spare now.

    def _turn(self, turn: Turn) -> None:
        with self._loop.failures.guard("other_nodes"):
            self._exchange.turn(turn)
        if turn.last:
            self._exchange.close()

    def _end_turn(self, _: object) -> None:
        self._began_at = None
