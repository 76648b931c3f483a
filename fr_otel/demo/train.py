"""The demo's job: plain PyTorch, which knows nothing of fr-otel. Run it with torchrun.

Rank 2 is slow to load its batches, and after a while rank 3 stops loading altogether.
"""

import signal
import time

import torch
import torch.distributed as dist

SLOW_RANK, DELAY_S = 2, 0.2
HUNG_RANK, HANG_AT_STEP = 3, 30


def load_batch(rank: int, step: int) -> torch.Tensor:
    time.sleep(0.05 + DELAY_S * (rank == SLOW_RANK))
    if rank == HUNG_RANK and step == HANG_AT_STEP:
        time.sleep(3600)
    return torch.randn(32, 256)


def train_step(model: torch.nn.Linear, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    model.weight.data -= 0.01 * model.weight.grad


def main() -> None:
    model = torch.nn.Linear(256, 256, bias=False)
    dist.init_process_group("gloo")
    signal.alarm(60)  # The job ends even if whatever started it is killed.
    for step in range(HANG_AT_STEP + 1):
        train_step(model, load_batch(dist.get_rank(), step))


if __name__ == "__main__":
    main()
