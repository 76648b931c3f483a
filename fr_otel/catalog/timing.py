"""Metrics on who makes others wait. They hold durations only, so nodes' clocks need not agree."""

from fr_otel.catalog.metric import Metric

GROUP_WAIT = Metric(
    "fr_pace_group_wait_seconds_total",
    "counter",
    ("rank", "group", "stage", "basis"),
    "Time that the rank waited for the other members, in its 4 busiest groups whose members do like work. "
    "Among those of one stage, the lowest rate comes last. stage is first, middle or last for a rank that "
    "sends or receives, else empty. basis is host, gpu or arrival.",
)
WAIT = Metric(
    "fr_pace_wait_seconds_total",
    "counter",
    ("rank", "basis"),
    "Time that was not the rank's own doing: waits in any group, and the work next to an all_to_all. "
    "A rank that comes last is the source only if this rate is low too.",
)
THRESHOLD = Metric(
    "fr_pace_threshold_ratio",
    "gauge",
    ("rank",),
    "The least difference between those rates that counts: 0.05, or more where measuring is coarse.",
)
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
