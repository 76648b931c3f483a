"""The demo's job: plain PyTorch, which knows nothing of fr-otel. Run it with torchrun.

Rank 2 is slow to load its batches, and after a while rank 3 stops loading altogether. After a restart the job
goes on from its checkpoint.
"""

import os
import signal
import time

import torch
import torch.distributed as dist

SLOW_RANK, DELAY_S = 2, 0.2
HUNG_RANK, HANG_AT_STEP = 3, 30
RESTARTS = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
CHECKPOINT = "checkpoint.pt"


def load_batch(rank: int, step: int) -> torch.Tensor:
    time.sleep(0.05 + DELAY_S * (rank == SLOW_RANK))
    if rank == HUNG_RANK and step == HANG_AT_STEP and RESTARTS == "0":
        time.sleep(3600)
    return torch.randn(32, 256)


def train_step(model: torch.nn.Linear, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    model.weight.data -= 0.01 * model.weight.grad


def main() -> None:
    model = torch.nn.Linear(256, 256, bias=False)
    first = 0
    if RESTARTS != "0":
        first, model.weight.data = torch.load(CHECKPOINT)
    # torchrun's store outlives a restart, and gloo would find the old addresses in it.
    store, rank, world_size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(RESTARTS, store), rank=rank, world_size=world_size)
    signal.alarm(120)  # The job ends even if whatever started it is killed.
    for step in range(first, HANG_AT_STEP + 3):
        train_step(model, load_batch(rank, step))
        if rank == 0 and first and step == first:
            print(f"resumed from the checkpoint of step {first}", flush=True)
        if rank == 0 and step == HANG_AT_STEP - 3:
            torch.save((step + 1, model.weight.data), CHECKPOINT)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
