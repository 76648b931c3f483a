"""Ops issued in many ways. A comment marks the line that each should be traced to, with the op's size."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils.checkpoint import checkpoint


def direct():
    dist.all_reduce(torch.ones(11))  # issues 11


def under_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Linear(12, 1, bias=False))
    loss = model(torch.ones(12)).sum()
    loss.backward()  # issues 12


def under_checkpointing():
    class Model(nn.Linear):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=True)

    model = nn.parallel.DistributedDataParallel(Model(13, 1, bias=False))
    loss = model(torch.ones(13, requires_grad=True)).sum()
    loss.backward()  # issues 13


def under_compiled_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Linear(14, 1, bias=False))

    @torch.compile(backend="aot_eager")
    def forward_and_backward():
        model(torch.ones(14)).sum().backward()  # issues 14

    forward_and_backward()


def in_a_graph():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def reduce(values):
        return functional.all_reduce(values * 2, "sum", dist.group.WORLD) + 1

    reduce(torch.ones(15))  # issues 15


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for issue in (direct, under_ddp, under_checkpointing, under_compiled_ddp, in_a_graph):
        issue()
    dist.destroy_process_group()
