"""Shows each rank's work in a step, stage by stage. Only the ranks that the verdict names have a colour."""

from statistics import fmean, median

from fr_otel.performance.steps import step_table
from fr_otel.text import duration
from fr_otel.views.overview import Overview, Role
from fr_otel.views.report.markup import Markup, hint, join, tag

_MOST_CELLS = 16_384
# A rank with this much more work than the median rank has the darkest shade.
_DARKEST_AT = 0.5


def _cell(view: Overview, rank: int, more: float) -> Markup:
    role, figures = view.roles[rank], (tag("b", f"{round(100 * more):+}%"), f" rank {rank}")
    if role in (Role.CULPRIT, Role.COSTLY):
        return tag("li", *figures, class_=role.name.lower())
    return tag("li", *figures, style=f"--shade:{min(max(more, 0) / _DARKEST_AT, 1) * 40:.0f}%")


def section(view: Overview) -> Markup | None:
    lost = view.verdict.lost_time
    if not (lost and lost.steps and (table := step_table(view.indexed))):
        return None
    # The verdict rests on the last steps: where a rank is slow, those since it has been.
    table = table.only(range(len(table.numbers))[-lost.steps :])
    stages = sorted(table.stages.items())
    work = {rank: fmean(table.work(rank, stage)) for (_, stage), ranks in stages for rank in ranks}
    usual_us = max(median(work.values()), 1.0)
    shown = set([rank for rank in view.by_interest() if rank in work][:_MOST_CELLS])
    blocks = []
    for (depth, stage), ranks in stages:
        cells = (_cell(view, rank, work[rank] / usual_us - 1) for rank in ranks if rank in shown)
        blocks += [tag("h3", f"Stage {stage}") if depth > 1 else None, tag("ul", *cells)]
    text = (
        f"Each figure is a rank's time outside waits, over {lost.steps} steps, against the median rank's "
        f"{duration(usual_us / 1e6)}. Only the ranks that the verdict names have a colour."
    )
    return join(
        [hint(text), tag("div", *blocks, class_="scroll heat", tabindex=0, aria_label="Work by rank")]
    )
