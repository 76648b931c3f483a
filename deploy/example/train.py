"""A small DDP job that knows nothing of fr-otel. It runs on GPUs where there are any.

To rehearse an incident, set HANG_RANK: that rank stops loading batches at step HANG_STEP.
"""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = int(os.environ.get("STEPS") or 3000)
HANG_RANK = int(os.environ.get("HANG_RANK") or -1)
HANG_STEP = int(os.environ.get("HANG_STEP") or 300)


def load_batch(step: int, device: torch.device) -> torch.Tensor:
    time.sleep(0.1)
    while dist.get_rank() == HANG_RANK and step == HANG_STEP:
        time.sleep(1)
    return torch.randn(32, 256, device=device)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(load_batch(step, device)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
