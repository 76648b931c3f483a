"""Why a rank may keep others waiting: it said so, it is in a named function, or it is compiling.

When the reason ends, the rank still has to reach the op that the others are in. So an excuse lingers for one
stall threshold, as if the wait had begun only then.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from fr_otel.agent.ranks.counters import Counters
from fr_otel.config import Settings
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.model.verdict import Excuse, ExcuseKind
from fr_otel.scrub import scrubbed
from fr_otel.wire import Message

# For releases that report no wait counters.
_COMPILER_FILES = ("torch/_inductor/compile_fx.py", "torch/_dynamo/symbolic_convert.py")


class Excuses:
    """Tracks one rank's expected waits. Its tracker feeds it the rank's reports and stacks."""

    def __init__(self, rank: int, settings: Settings) -> None:
        self._rank = rank
        self._settings = settings
        # (reason, limit, start, end) of its expected_wait blocks.
        self._blocks: list[tuple[str, float, float, float | None]] = []
        self._function: tuple[str, float, float, float | None] | None = None
        self._compiler_seen_at: float | None = None
        self._in_compiler = False

    def set_blocks(self, blocks: Sequence[Message]) -> None:
        self._blocks = [
            (
                scrubbed(block["reason"], 100),
                float(block["seconds"] or self._settings.expected_seconds),
                float(block["began_at"]),
                float(block["ended_at"]) if "ended_at" in block else None,
            )
            for block in blocks
        ]

    @property
    def declared(self) -> str | None:
        """The reason of the block, or the name of the expected function, that the rank is in."""
        waits = (*self._blocks, *filter(None, [self._function]))
        return next((reason for reason, _, _, ended_at in waits if ended_at is None), None)

    def see_stack(self, stack: Sequence[Frame], now: float) -> None:
        patterns = self._settings.expected_functions
        inside = next(
            (
                f.function
                for f in reversed(stack)
                for p in patterns
                if fnmatchcase(f.function.lstrip("_"), p.lstrip("_"))
            ),
            None,
        )
        known = self._function
        if inside and not (known and known[0] == inside and known[3] is None):
            self._function = inside, self._settings.expected_seconds, now, None
        elif not inside and known and known[3] is None:
            self._function = (*known[:3], now)
        was_in, self._in_compiler = self._in_compiler, any(f.file.endswith(_COMPILER_FILES) for f in stack)
        if was_in or self._in_compiler:
            self._compiler_seen_at = now

    def current(
        self, counters: Counters, rank: RankSnapshot, progress_at: float, waited_s: float, now: float
    ) -> Excuse | None:
        """Returns the rank's longest excuse.

        A named function excuses its own work, and not a wait for other ranks or for a loader.
        """
        stall_s = self._settings.stall_seconds
        in_loader = any("torch/utils/data/" in frame.file for frame in rank.stack)
        waits = waited_s >= stall_s / 2 or (in_loader and (rank.idle_s or 0.0) >= stall_s)
        found = [
            excuse
            for excuse in self._all(counters, progress_at, now)
            if excuse.remaining_s > 0 and not (waits and excuse.kind is ExcuseKind.FUNCTION)
        ]
        return max(found, key=lambda excuse: excuse.remaining_s, default=None)

    def _all(self, counters: Counters, progress_at: float, now: float) -> Iterator[Excuse]:
        def excuse(kind: ExcuseKind, reason: str, limit_s: float, start: float, end: float | None) -> Excuse:
            until = start + limit_s
            if end is not None:
                # The extra time ends once the rank has taken part in an op again.
                lingers = end <= until and not end + 1 < progress_at < now - 3
                until = end + self._settings.stall_seconds if lingers else end
            return Excuse(kind, reason, self._rank, until - now)

        for block in self._blocks:
            yield excuse(ExcuseKind.EXPECTED, *block)
        if self._function:
            name, limit_s, start, end = self._function
            yield excuse(ExcuseKind.FUNCTION, name, limit_s, max(start, min(progress_at, end or now)), end)
        if compiled_at := max(counters.compiled_at or 0, self._compiler_seen_at or 0):
            end = None if counters.compiling or self._in_compiler else compiled_at
            limit_s = self._settings.compile_seconds
            yield excuse(ExcuseKind.COMPILING, "torch.compile", limit_s, min(progress_at, end or now), end)
