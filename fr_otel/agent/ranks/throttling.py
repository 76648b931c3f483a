"""Why the node's GPUs run below their usual clocks. It goes with the paces to whoever names a slow GPU."""

from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.host import nvml
from fr_otel.model.snapshot import RankSnapshot

_EVERY_S = 10.0


class Throttling:
    """Holds NVML's latest answers. It asks on another thread, and never waits."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._asking = False
        self._reasons: dict[str, tuple[str, ...]] = {}
        self._due_at = 0.0

    def added_to(self, ranks: tuple[RankSnapshot, ...], now: float) -> tuple[RankSnapshot, ...]:
        # A GPU whose rank has ended is idle, and keeps the reasons that it had.
        gpus = {rank.gpu for rank in ranks if rank.gpu and rank.pace and not rank.ending}

        def ask() -> dict[str, tuple[str, ...]]:
            return {gpu: self._loop.outside.call(nvml.throttle_reasons, gpu) for gpu in gpus}

        def keep(answers: dict[str, tuple[str, ...]] | None) -> None:
            self._reasons |= answers or {}
            self._asking = False

        if gpus and now >= self._due_at and not self._asking:
            self._due_at, self._asking = now + _EVERY_S, True
            self._loop.in_background(ask, keep)
        return tuple(
            replace(rank, pace=replace(rank.pace, throttled=reasons))
            if rank.pace and (reasons := self._reasons.get(rank.gpu or ""))
            else rank
            for rank in ranks
        )
