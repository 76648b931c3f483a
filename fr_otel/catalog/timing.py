"""Metrics on who makes others wait, and what that costs."""

from fr_otel.catalog.metric import Metric

COST = Metric(
    "fr_straggler_cost_ratio",
    "gauge",
    ("rank",),
    "For a rank that its own agent names as a straggler: the share of the job's time that it costs.",
)
DELAY = Metric(
    "fr_straggler_step_delay_seconds", "gauge", ("rank",), "For such a rank: what it adds to each step."
)
SLOWDOWN = Metric(
    "fr_slowdown_ratio",
    "gauge",
    (),
    "The step time over that of the same job without its lost time. Rank 0's agent exports it.",
)
LOST = Metric(
    "fr_lost_time_ratio",
    "gauge",
    ("cause",),
    "With it, the share of the job's time that is lost to each cause: slow_worker, slow_input, slow_stage, "
    "uneven_work, gc and slow_network.",
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
