"""Two ranks started by torch.multiprocessing, with no launcher's variables."""

import sys
import threading

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))


if __name__ == "__main__":
    mp.start_processes(train, (sys.argv[2],), nprocs=2, start_method=sys.argv[1])
    print(f"the parent has {threading.active_count()} thread")
