"""Saves the dumps of real NCCL jobs that run without fr-otel, for use as fixtures.

JOB_BACKEND=nccl python -m tests.gpu.record FOLDER
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.jobs import launcher

HANG = {"culprit": 1, "args": ["--timeout=20"]}
# Those that hang are dumped by torch itself, when its timeout comes.
JOBS = {
    "every-op": {"script": "every_op.py", "ranks": 3},
    "every-op-timed": {"script": "every_op.py", "ranks": 3, "env": {"TORCH_NCCL_ENABLE_TIMING": 1}},
    "tp-dp-sleep": {"workload": "tp_dp", "fault": "sleep", **HANG},
    "pipeline-sleep": {"workload": "pipeline", "fault": "sleep", **HANG},
    "fsdp2-skip": {"workload": "fsdp2", "fault": "skip", **HANG},
    "ddp-opposite-order": {"workload": "ddp", "fault": "opposite_order", **HANG},
}


def record(name, target):
    how = JOBS[name]
    with tempfile.TemporaryDirectory() as scratch, launcher(scratch) as launch:
        job = launch(**{**how, "env": {"FR_OTEL": None, "TORCH_FR_BUFFER_SIZE": 2000, **how.get("env", {})}})
        print(f"{name} ended with {job.wait()}", flush=True)
        for path in job.folder.rglob("comm_lib_trace_rank_*"):
            copy = target / name / path.relative_to(job.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: record(name, Path(sys.argv[1])), JOBS))
