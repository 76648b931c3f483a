"""What the jobs of tests/gpu are made of."""

import ctypes

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

__all__ = [
    "busy_kernel",
    "capture",
    "ddp_model",
    "exchange",
    "fsdp2_model",
    "functional",
    "grid",
    "init_device_mesh",
    "synchronize_with_the_gil",
]


def busy_kernel(seconds=900):
    """The stand-in counts nanoseconds. A GPU counts its cycles, and so takes about half as long."""
    torch.cuda._sleep(int(seconds * 1e9))


def grid():
    """The rank's two groups in a 2 x 2 layout."""
    rank = dist.get_rank()
    tp = [dist.new_group(ranks, group_desc="tp") for ranks in ([0, 1], [2, 3])][rank // 2]
    dp = [dist.new_group(ranks, group_desc="dp") for ranks in ([0, 2], [1, 3])][rank % 2]
    return tp, dp


def exchange(tensor):
    """One batch along a pipeline: to the next rank, and from the one before."""
    rank = dist.get_rank()
    ops = [dist.P2POp(dist.isend, tensor, rank + 1)] if rank + 1 < dist.get_world_size() else []
    ops += [dist.P2POp(dist.irecv, torch.empty_like(tensor), rank - 1)] if rank else []
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def capture(function):
    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def ddp_model():
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 4, device="cuda"))


def fsdp2_model(layers=12, width=256, between=torch.nn.ReLU):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    blocks = (torch.nn.Sequential(torch.nn.Linear(width, width), between()) for _ in range(layers))
    model = torch.nn.Sequential(*blocks).cuda()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def synchronize_with_the_gil():
    """As an extension does that blocks in CUDA and has not released the GIL."""
    ctypes.PyDLL(None).cudaDeviceSynchronize()
