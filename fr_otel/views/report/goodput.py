"""Draws where each attempt's time went, and the share of it that went to steps which were kept."""

from collections.abc import Mapping

from fr_otel.model.goodput import Part
from fr_otel.performance.goodput import goodput
from fr_otel.text import duration, printable
from fr_otel.views.report.markup import Markup, hint, join, tag

# The seconds of each part, for each attempt of a run by its id, the oldest first.
Attempts = Mapping[str, Mapping[Part, float]]

_MOST_BARS = 20
_WORDS = {
    Part.STEPS: "steps",
    Part.STARTUP: "start-up",
    Part.CHECKPOINT: "checkpoints",
    Part.EVALUATION: "evaluation",
    Part.WAIT: "waits",
    Part.HANG: "hangs",
    Part.GAP: "restart",
    Part.REPEATED: "steps made again",
    Part.OTHER: "other",
}


def _total(attempts: Attempts) -> dict[Part, float]:
    return {part: sum(parts.get(part, 0.0) for parts in attempts.values()) for part in Part}


def _figure(parts: Mapping[Part, float]) -> str:
    share, time = goodput(parts), duration(sum(parts.values()))
    return f"no step was seen in {time}" if share is None else f"{share:.0%} of {time}"


def summary(attempts: Attempts) -> str:
    """Gives the run's goodput in one line. Empty where no step was seen."""
    if goodput(total := _total(attempts)) is None:
        return ""
    over = f", over the run's {len(attempts)} attempts" * (len(attempts) > 1)
    return f"{_figure(total)} went to steps that were kept{over}"


def _bar(name: str, parts: Mapping[Part, float]) -> Markup:
    total_s = sum(parts.values())
    shares = {part: parts[part] / total_s for part in Part if parts.get(part, 0.0) >= total_s / 200}
    pieces = (
        tag("span", class_=f"time-{part.value}", style=f"flex:{share:.4f}") for part, share in shares.items()
    )
    legend = (
        tag("span", tag("i", class_=f"time-{part.value}"), f" {_WORDS[part]} {share:.0%}")
        for part, share in shares.items()
    )
    return join(
        [
            tag("h3", f"{name}: {_figure(parts)}"),
            tag("p", *pieces, class_="parts"),
            tag("p", *legend, class_="legend"),
        ]
    )


def section(attempts: Attempts, own: str | None) -> Markup | None:
    """Draws a bar for the run, and for its latest attempts. `own` is the attempt that the report is about."""
    timed = [attempt for attempt, parts in attempts.items() if sum(parts.values()) > 0]
    if not timed:
        return None
    bars = [_bar("The whole run", _total(attempts))] if len(timed) > 1 else []
    for attempt in (one for one in timed if one == own or one in timed[-_MOST_BARS:]):
        name = f"Attempt {printable(attempt.partition('-')[0], 20)}"
        bars.append(_bar(name + " (this report)" * (attempt == own and len(timed) > 1), attempts[attempt]))
    text = "Goodput is the share of the time that went to steps which were kept."
    if goodput(_total(attempts)) is None:
        text += (
            " Only a torch.optim optimizer or fr_otel.step() shows steps; without them, all work is “other”."
        )
    return join([hint(text), *bars])
