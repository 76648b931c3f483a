"""Each kind of op that NCCL records, once. Run as a script, it saves torch's own dumps of them."""

import json
import os
import time
from pathlib import Path

import device
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional


def ones(size=256):
    return torch.ones(size, device="cuda")


def issue(rank, world):
    after, before = (rank + 1) % world, (rank - 1) % world
    dist.all_reduce(ones())
    dist.broadcast(ones(), 0)
    dist.reduce(ones(), 0)
    dist.all_gather_into_tensor(ones(256 * world), ones())
    dist.all_gather([ones() for _ in range(world)], ones())
    dist.reduce_scatter_tensor(ones(), ones(256 * world))
    dist.all_to_all_single(ones(256 * world), ones(256 * world))
    dist.all_to_all([ones() for _ in range(world)], [ones() for _ in range(world)])
    dist.gather(ones(), [ones() for _ in range(world)] if rank == 0 else None, 0)
    dist.scatter(ones(), [ones() for _ in range(world)] if rank == 0 else None, 0)
    dist.barrier()
    # Uneven, so torch makes it a batch of broadcasts.
    dist.all_gather([ones(8 + member) for member in range(world)], ones(8 + rank))
    with dist._coalescing_manager():
        dist.all_reduce(ones())
        dist.all_reduce(ones(8))
    functional.all_reduce(ones(), "sum", dist.group.WORLD).sum()
    if rank < 2:
        (dist.recv if rank else dist.send)(ones(), 1 - rank)
    batch = [dist.P2POp(dist.isend, ones(), after), dist.P2POp(dist.irecv, ones(), before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    dist.all_reduce(ones(), async_op=True).wait()
    torch.cuda.synchronize()


def save(rank):
    c10d = torch._C._distributed_c10d
    while not json.loads(c10d._dump_nccl_trace_json())["entries"][-1]["retired"]:
        time.sleep(0.1)
    for folder, data in (("pickle", c10d._dump_nccl_trace()), ("json", c10d._dump_nccl_trace_json())):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"comm_lib_trace_rank_{rank}").write_bytes(data)


if __name__ == "__main__":
    device.init()
    issue(dist.get_rank(), dist.get_world_size())
    save(int(os.environ["RANK"]))
    dist.destroy_process_group()
