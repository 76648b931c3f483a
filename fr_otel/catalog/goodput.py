"""Metrics on where an attempt's time went. Only the agent of rank 0 exports them."""

from fr_otel.catalog.metric import Metric

GPU_SECONDS = Metric(
    "fr_gpu_seconds_total",
    "counter",
    ("part",),
    "The attempt's seconds times its number of ranks. part is steps, startup, checkpoint, evaluation, wait, "
    "hang, gap, repeated or other. Rank 0's agent exports it.",
)
PROCESS_START = Metric(
    "fr_process_start_time_seconds", "gauge", (), "When the attempt's processes started, by rank 0's clock."
)
STEP_RANGE = Metric(
    "fr_attempt_step",
    "gauge",
    ("edge",),
    "The attempt's first and last step, or -1 unless the numbers are the job's own and only rise.",
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
