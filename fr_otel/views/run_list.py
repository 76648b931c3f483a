"""Draws the frame of `top` when a Prometheus has several live runs: one row for each."""

from collections.abc import Sequence

from fr_otel.sources.prometheus.live_runs import LiveRun
from fr_otel.text import duration
from fr_otel.views.terminal import BOLD, GREEN, NARROWEST, RED, YELLOW, clip, columns, painter

_HEADS = ("STATE", "FOR", "RUN", "OWNER", "RANKS", "CULPRIT", "AWAITED", "CAUSE", "ATTEMPT")
_COLOURS = {"running": GREEN, "starting": "", "paused": YELLOW, "slow": YELLOW, "unknown": YELLOW}


def run_list(runs: Sequence[LiveRun], width: int, height: int | None, colour: bool, corner: str) -> list[str]:
    """Lists the runs in the given order. Those beyond the height are counted in the last line."""
    paint, width = painter(colour), max(width, NARROWEST)
    title = f"{len(runs)} live run{'s' * (len(runs) != 1)}; watch one with --run NAME  {corner}"
    shown = runs if height is None or len(runs) + 2 <= height else runs[: max(height - 3, 0)]
    lines = [paint(clip(title, width), BOLD)]
    if shown:
        head, *rows = columns([_HEADS, *map(_cells, shown)], width, 40)
        lines += [
            head,
            *(paint(row, _COLOURS.get(run.state, RED)) for run, row in zip(shown, rows, strict=True)),
        ]
    return lines + [f"and {len(runs) - len(shown)} more"] * (len(shown) < len(runs))


def _cells(run: LiveRun) -> tuple[str, ...]:
    lasted, size = duration(max(run.for_s, 1)), str(run.world_size)
    return run.state, lasted, run.run, run.owner, size, run.culprits, run.awaited, run.cause, run.attempt
