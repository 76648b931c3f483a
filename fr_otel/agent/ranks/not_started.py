"""The node's ranks that have no hook to speak for them, as they have yet to import torch or to be placed."""

from collections.abc import Callable

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.movement import Movement, Signs
from fr_otel.agent.ranks.sample_idle_ranks import IdleSampler
from fr_otel.agent.ranks.silent_ranks import SilentRankReader
from fr_otel.config import Settings
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankSnapshot, RankState

_SPY_BEFORE_S = 3.0


class NotStarted:
    """Holds such ranks' pids, stacks and movement, once the start-up limit is near."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        find_pids: Callable[[], dict[int, int]],
        sampler: IdleSampler,
        reader: SilentRankReader,
    ) -> None:
        self.began_at = loop.outside.now()
        self.pids: dict[int, int] | None = None
        self._settings = settings
        self._find_pids = find_pids
        self._sampler = sampler
        self._reader = reader
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._movements: dict[int, Movement] = {}

    def snapshot(self, rank: int, host: str, agent: str, now: float, is_awaited: bool) -> RankSnapshot:
        def keep(found: tuple[Frame, ...] | str) -> None:
            self._stacks[rank] = () if isinstance(found, str) else found

        settings, waited_s = self._settings, now - self.began_at
        left_s = settings.init_limit_s - waited_s
        if self.pids is None and left_s < settings.stall_seconds + _SPY_BEFORE_S:
            self.pids = self._find_pids()
        pid, stack = (self.pids or {}).get(rank), self._stacks.get(rank, ())
        source = "py-spy" if stack else None
        found = RankSnapshot(
            rank, RankState.NOT_STARTED, host, pid, agent, quiet_s=waited_s, stack=stack, stack_source=source
        )
        if pid is None:
            return found
        movement = self._movements.setdefault(rank, Movement(settings.stall_seconds, None, self.began_at))
        if is_awaited:
            # It has never trained, so all that it does is new.
            self._sampler.sample(pid, movement, lambda: Signs(pid), now)
            if left_s < _SPY_BEFORE_S:
                self._reader.spy(pid, keep, now)
        return movement.added_to(found, movement.still_s(now))
