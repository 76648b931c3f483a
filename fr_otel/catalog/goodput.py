"""Metrics on where an attempt's time went. Only the agent of rank 0 exports them."""

from fr_otel.catalog.metric import Metric

GPU_SECONDS = Metric(
    "fr_gpu_seconds_total",
    "counter",
    ("part",),
    "The attempt's time, times its ranks, by what it went to: steps, startup, checkpoint, evaluation, wait, "
    "hang, other, the gap before it, and steps that it repeated. Rank 0's agent exports it.",
)
PROCESS_START = Metric(
    "fr_process_start_time_seconds", "gauge", (), "With it, when the attempt's processes started."
)
STEP_RANGE = Metric(
    "fr_attempt_step",
    "gauge",
    ("edge",),
    "With it, the attempt's first and last step. -1 unless the numbers are the job's own and only rise.",
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
