"""Metrics that count what the job did, and the exporter's own health."""

from fr_otel.catalog.metric import Metric

# The value of `group`, `op` or `counter` once a rank has more of them than may become series.
OVERFLOW = "_other"

COLLECTIVES = Metric(
    "fr_collectives_total",
    "counter",
    ("rank", "group", "op"),
    "Collectives, sends and recvs that ended, traced or not.",
)
BYTES = Metric(
    "fr_collective_bytes_total",
    "counter",
    ("rank", "group", "op"),
    "Bytes in ops that ended; for each op, the larger of its input and output.",
)
FAILURES = Metric("fr_collective_failures_total", "counter", ("rank",), "Ops that ended in an error.")
WAIT = Metric(
    "fr_collective_wait_seconds_total",
    "counter",
    ("rank", "group", "op"),
    "Sum of the measured durations of ops that ended. Upper bounds are left out; ops that overlap add up.",
)
BUSY = Metric(
    "fr_rank_collective_seconds_total",
    "counter",
    ("rank",),
    "Time with at least one measured op unfinished. Its rate is the share of time spent in collectives.",
)
DURATION = Metric(
    "fr_collective_duration_seconds",
    "histogram",
    ("agent", "group", "op", "source"),
    "Durations on one node, with trace exemplars. source is gpu, gpu_marks, host or upper_bound.",
)
BUS_BYTES = Metric(
    "fr_collective_bus_bytes_total",
    "counter",
    ("agent", "group", "op"),
    "Bytes of GPU-timed ops times the bus factor of nccl-tests. "
    "Divide by the sum of durations with source gpu for bus bandwidth.",
)
STEP = Metric("fr_step", "gauge", ("rank",), "The current training step. Absent until one is known.")
STEPS = Metric("fr_steps_total", "counter", ("rank",), "Training steps that were timed.")
STEP_TIME = Metric("fr_step_seconds_total", "counter", ("rank",), "The time that the timed steps took.")
STEP_WAIT = Metric(
    "fr_step_collective_seconds_total",
    "counter",
    ("rank",),
    "Time within steps with at least one measured op unfinished.",
)

COUNTER_TIME = Metric(
    "fr_wait_counter_seconds_total",
    "counter",
    ("rank", "counter"),
    "Time in a torch wait counter. torch adds a wait when it ends.",
)
COUNTER_CALLS = Metric(
    "fr_wait_counter_calls_total", "counter", ("rank", "counter"), "Waits begun in a torch wait counter."
)
COUNTER_ACTIVE = Metric(
    "fr_wait_counter_active", "gauge", ("rank", "counter"), "Waits now in progress in a torch wait counter."
)
COUNTER_MAX = Metric(
    "fr_wait_counter_max_seconds",
    "gauge",
    ("rank", "counter"),
    "The longest finished wait of a torch wait counter since the process began.",
)

INCIDENTS = Metric(
    "fr_incidents_total",
    "counter",
    ("agent", "verdict", "cause", "domain"),
    "Hangs and crashes. Only the agent that tells one counts it, so the sum over agents is the job's.",
)
HUNG = Metric(
    "fr_hung_rank_seconds_total",
    "counter",
    ("agent",),
    "Time that the node's ranks have stood still in hangs, times their number: GPU-seconds lost.",
)

RECORDS_LOST = Metric(
    "fr_records_lost_total",
    "counter",
    ("rank",),
    "Records that were overwritten in the recorder's ring, or dropped, before the agent saw them.",
)
EXPORTED = Metric(
    "fr_exported_total",
    "counter",
    ("agent", "signal"),
    "Spans, log records and metric batches that the receiver accepted. signal is traces, logs or metrics.",
)
EXPORT_FAILURES = Metric(
    "fr_export_failures_total",
    "counter",
    ("agent", "signal"),
    "Export calls that failed. signal is traces, logs, metrics or evidence.",
)
EXPORT_DROPPED = Metric(
    "fr_export_dropped_total",
    "counter",
    ("agent", "signal"),
    "Spans and log records that were given up, because the queue was full or the receiver refused them. "
    "With signal stderr: messages that found the job's log blocked.",
)
AGENT_FAILURES = Metric(
    "fr_agent_failures_total",
    "counter",
    ("agent", "stage"),
    "Errors in fr-otel's own code, by the stage of the agent's work. The run's folder has their tracebacks.",
)
ATTEMPTS_SKIPPED = Metric(
    "fr_attempts_skipped_total",
    "counter",
    ("rank",),
    "Earlier attempts of the rank's process that went unreported, since they came too fast for agents.",
)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
