"""Each rank's work in a step, with a row for each pipeline stage and a column for each data rank."""

from statistics import fmean, median

from fr_otel.performance.steps import FEWEST_STEPS, step_table
from fr_otel.text import duration
from fr_otel.views.overview import Overview
from fr_otel.views.report.markup import Markup, hint, join, tag

_MOST_LABELLED, _ACROSS, _MOST_CELLS = 16, 64, 16_384
# This much more work than the median rank has the full colour.
_FULL = 0.5


def _cell(rank: int, work_us: float, usual_us: float, labelled: bool) -> Markup:
    more = work_us / usual_us - 1
    strength = round(70 * min(abs(more) / _FULL, 1) ** 0.7)
    colour = f"color-mix(in srgb, var(--{'culprit' if more > 0 else 'calm'}) {strength}%, var(--page))"
    size = "padding:4px;min-width:52px" if labelled else "padding:0;min-width:14px;height:14px"
    return tag(
        "td",
        *((tag("b", f"{round(100 * more):+}%"), tag("div", f"rank {rank}")) if labelled else ()),
        title=f"rank {rank}: {duration(work_us / 1e6)} of work in a step, {more:+.0%}",
        style=f"background:{colour};border:1px solid var(--panel);text-align:center;{size}",
    )


def _head(text: object) -> Markup:
    return tag("th", text, style="border:0;padding:0 8px;text-align:center;white-space:nowrap")


def section(view: Overview) -> Markup:
    table = step_table(view.indexed)
    if table is None or len(table.numbers) < FEWEST_STEPS:
        return hint("Too few steps were measured.")
    work = {
        rank: fmean(table.work(rank, stage)) for (_, stage), ranks in table.stages.items() for rank in ranks
    }
    usual_us = max(median(work.values()), 1.0)
    depth = max(map(len, table.pipelines))
    pipelines = table.pipelines[: max(1, _MOST_CELLS // depth)]
    labelled = len(pipelines) <= _MOST_LABELLED
    rows = [tag("tr", _head("data rank"), *map(_head, range(len(pipelines))))] if labelled else []
    for first in range(0, len(pipelines), _ACROSS):
        shown = pipelines[first : first + _ACROSS]
        for stage in range(depth):
            ranks = (pipeline[stage] if stage < len(pipeline) else -1 for pipeline in shown)
            cells = (_cell(r, work[r], usual_us, labelled) if r in work else tag("td") for r in ranks)
            columns = "" if labelled else f", data ranks {first}-{first + len(shown) - 1}"
            rows.append(tag("tr", _head(f"stage {stage}{columns}"), *cells))
    return join(
        [
            hint(
                f"Time outside waits, over {len(table.numbers)} steps, against the median rank's "
                f"{duration(usual_us / 1e6)}. A red cell is a slow worker, and a red row a slow stage."
            ),
            tag("div", tag("table", *rows, style="width:auto", class_="heat"), class_="scroll"),
        ]
    )
