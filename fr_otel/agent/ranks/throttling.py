"""Why the node's GPUs run below their usual clocks. It goes with the paces to whoever names a slow GPU."""

from collections.abc import Iterator
from dataclasses import replace

from fr_otel.host import nvml
from fr_otel.host.background import Background
from fr_otel.model.snapshot import RankSnapshot

_EVERY_S = 10.0


class Throttling:
    """Holds NVML's latest answers. It asks on another thread, and never waits."""

    def __init__(self) -> None:
        self._asking: Background[dict[str, tuple[str, ...]]] = Background("throttle-reasons")
        self._reasons: dict[str, tuple[str, ...]] = {}
        self._due_at = 0.0

    def added_to(self, ranks: tuple[RankSnapshot, ...], now: float) -> tuple[RankSnapshot, ...]:
        # A GPU whose rank has ended is idle, and keeps the reasons that it had.
        gpus = {rank.gpu for rank in ranks if rank.gpu and rank.pace and not rank.ending}

        def ask() -> Iterator[dict[str, tuple[str, ...]]]:
            yield {gpu: nvml.throttle_reasons(gpu) for gpu in gpus}

        for answers in self._asking.result(0.0):
            self._reasons |= answers
        if gpus and now >= self._due_at and self._asking.start(ask, 0.0):
            self._due_at = now + _EVERY_S
        return tuple(
            replace(rank, pace=replace(rank.pace, throttled=reasons))
            if rank.pace and (reasons := self._reasons.get(rank.gpu or ""))
            else rank
            for rank in ranks
        )
