"""Metrics on how long steps take, who makes others wait, and what that costs."""

from fr_otel.catalog.metric import Metric

COST = Metric(
    "fr_straggler_cost_ratio",
    "gauge",
    ("rank",),
    "The share of the job's time that a straggler costs. The rank's own agent exports it.",
)
DELAY = Metric("fr_straggler_step_delay_seconds", "gauge", ("rank",), "What a straggler adds to each step.")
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
    "The share of the job's time that is lost to each cause: slow_worker, slow_input, slow_stage, "
    "uneven_work, gc and slow_network.",
)
SLOWED_DOWN = Metric(
    "fr_slowed_down_time_seconds",
    "gauge",
    ("grew", "step", "change", "advice"),
    "Since when the job's steps have been longer than they were; 0 once that is over. Rank 0's agent exports "
    "it. grew is compute, input, collective or unknown, and change says so in words.",
)
USUAL_STEP = Metric(
    "fr_usual_step_seconds",
    "gauge",
    ("agent",),
    "The mean of the middle half of the attempt's steps so far, over the node's ranks.",
)
USUAL_STEP_PART = Metric(
    "fr_usual_step_part_seconds",
    "gauge",
    ("agent", "part", "group", "op", "line"),
    "The parts of the usual step. part is compute, input or collective, and group is a description.",
)
NODE_INFO = Metric(
    "fr_node_info", "gauge", ("agent", "host", "torch", "nccl"), "1, with the releases that the node runs."
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
