"""What the cost benchmarks share: a process's use of the machine, and the noise of a figure."""

import random
import statistics
import time
from pathlib import Path


def cpu_s(pid):
    """Of all its threads, to the nanosecond. The clock's number is what clock_getcpuclockid would give."""
    return time.clock_gettime(~pid << 3 | 2)


def yardstick_ms():
    """The CPU time of a fixed loop. On a shared host it can double from one minute to the next."""
    began = time.thread_time()
    sum(range(1_000_000))
    return (time.thread_time() - began) * 1e3


def status(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0])


def resident_mb(pid):
    return status(pid, "VmRSS") / 1024


def interval(values, statistic=statistics.median):
    """A statistic and its 95% bootstrap interval."""
    draw = random.Random(0)
    found = sorted(statistic(draw.choices(values, k=len(values))) for _ in range(2000))
    return statistic(values), found[50], found[-51]


def student_t(freedom):
    """Its 97.5th percentile, by Fisher's expansion: within 0.01 from 7 degrees of freedom on."""
    z = statistics.NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def shown(values, unit="", digits=1, statistic=statistics.median):
    middle, low, high = interval(values, statistic)
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"
