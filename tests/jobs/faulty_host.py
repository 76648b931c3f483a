"""Usage: faulty_host.py FAULT HOST. A job that fails on the host which Slurm or Kubernetes calls that."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import fr_otel

ILLEGAL = RuntimeError("CUDA error: an illegal memory access was encountered")
ERRORS = {
    "gpu": RuntimeError("CUDA error: uncorrectable ECC error encountered"),
    "flaky_gpu": ILLEGAL,
    "bad_batch": ILLEGAL,
    "link": RuntimeError("NET/IB: Got completion with error 12, IBV_WC_RETRY_EXC_ERR"),
    "bug": ValueError("bad batch"),
}

fault, host = sys.argv[1:]
here = host in (os.environ.get("SLURMD_NODENAME"), os.environ.get("NODE_NAME"))
folder = Path(os.environ["FR_OTEL_DIR"])
failures = len(list(folder.glob("*/*/failure.json")))
reports = set(folder.glob("*/*/nodes/*.gz"))
dist.init_process_group("gloo")
# The agents start some seconds after the ranks, and then have to meet.
while not set(folder.glob("*/*/nodes/*.gz")) - reports:
    time.sleep(0.1)
# A bad GPU fails at another step each time, while a bad batch has its one step.
last_step = 50 - 5 * failures if fault == "flaky_gpu" else 50
is_hit = here and int(os.environ["LOCAL_RANK"]) == int(os.environ["LOCAL_WORLD_SIZE"]) - 1
for step in range(60):
    fr_otel.step(step)
    dist.all_reduce(torch.ones(4))
    time.sleep(0.1)
    if is_hit and step == last_step:
        if fault == "lone_call":
            dist.broadcast(torch.ones(1), 0)
        else:
            raise ERRORS[fault]
dist.destroy_process_group()
print("trained", flush=True)
