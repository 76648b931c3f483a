"""Panels on steps, and on the rank that slows them."""

from grafana_foundation_sdk.builders import timeseries

from dashboards.source import states
from dashboards.source.panels import About, graph
from dashboards.source.promql import THIS_RUN, block, by, over_the_range, top

MOST_NAMED = 5

_NO_STEPS = "No step ended. Steps come from the optimizer, or from fr_otel.step()."


def _per_rank(part: str, whole: str) -> str:
    return by("max", "rank", f"{THIS_RUN.rate(part)}\n/ ({THIS_RUN.rate(whole)} > 0)")


def _stragglers() -> timeseries.Panel:
    ever = over_the_range("sum_over_time", THIS_RUN("fr_straggler_cost_ratio"))
    chosen = top(MOST_NAMED, by("max", "rank", ever) + " > 0")
    costs = by("max", "rank, host", states.straggler_costs(THIS_RUN))
    about = About(
        "Who makes others wait",
        "The share of the job's time that a straggler costs, for the five costliest that the agents have "
        "named. A rank that is late because it waited elsewhere is not shown.",
        "No late rank is reported",
    )
    return graph(about, 12, "percentunit", {"{{who}}": states.named(f"{costs}\nand on (rank) {chosen}")})


def _time_in_collectives() -> timeseries.Panel:
    share = by("max", "rank", THIS_RUN.rate("fr_rank_collective_seconds_total"))
    about = About(
        "Time in collectives",
        "The share of time spent in ops that ended. Long waits point at the victims: a late rank waits "
        "least, so look for a gap below the median. Pipeline stages differ by design.",
        "No measured durations. On NCCL, set TORCH_NCCL_ENABLE_TIMING=1.",
    )
    lines = {"median rank": f"quantile(0.5, {share})", "rank that waits least": f"min({share})"}
    return graph(about, 12, "percentunit", lines)


def _lost_time() -> timeseries.Panel:
    about = About(
        "Lost time",
        "The share of the job's time that each cause costs, as the agents have worked it out. "
        "fr-otel diagnose names the ranks and says what to do.",
        "Too few steps are measured. fr-otel diagnose says why.",
    )
    shares = by("max", "cause", THIS_RUN.while_live(THIS_RUN("fr_lost_time_ratio")))
    return graph(about, 24, "percentunit", {"{{cause}}": shares})


def panels() -> list[timeseries.Panel]:
    step_time = _per_rank("fr_step_seconds_total", "fr_steps_total")
    waiting = _per_rank("fr_step_collective_seconds_total", "fr_step_seconds_total")
    return [
        _lost_time(),
        _stragglers(),
        _time_in_collectives(),
        graph(
            About("Step", "The training step that the furthest rank has reached.", _NO_STEPS),
            8,
            "locale",
            {"step": f"max{block(THIS_RUN.while_live(THIS_RUN('fr_step')))}"},
        ),
        graph(
            About("Step time", "The mean time of the steps that ended, on the median rank.", _NO_STEPS),
            8,
            "s",
            {"median rank": f"quantile(0.5, {step_time})"},
        ),
        graph(
            About(
                "Share of a step in collectives",
                "The part of a step with a measured op unfinished, on the median rank. "
                "Communication that overlaps computation counts too.",
                _NO_STEPS,
            ),
            8,
            "percentunit",
            {"median rank": f"quantile(0.5, {waiting})"},
        ),
    ]
