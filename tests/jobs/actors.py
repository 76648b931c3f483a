"""A trainer and a server of two real Ray actors each, driven from outside as RL frameworks do it.

    actors.py SCENE

In `weights` the server's second rank stops before an update. In `rollouts` the server works for long, while
the trainer's first rank waits for it. In `standstill` it never replies. A file named `release` ends each.
"""

import os
import socket
import sys
import time
from datetime import timedelta

import ray

RELEASE = os.path.abspath("release")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def load_weights():
    while not os.path.exists(RELEASE):
        time.sleep(0.05)


@ray.remote(num_cpus=0)
class Worker:
    def join(self, role, rank, port):
        import torch.distributed as dist

        self.rank = rank
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        print(f"{role} {rank} has pid {os.getpid()}", flush=True)

    def share(self, member, port):
        import torch.distributed as dist
        from torch.distributed.distributed_c10d import _new_process_group_helper

        store = dist.PrefixStore("weights", dist.TCPStore("127.0.0.1", port, 3, member == 0))
        options = {"group_name": "weights", "timeout": timedelta(seconds=600)}
        self.group = _new_process_group_helper(3, member, [], "gloo", store, **options)[0]

    def update(self, stops):
        import torch

        if stops:
            load_weights()
        self.group.broadcast(torch.ones(8), 0).wait()

    def generate(self, works):
        while works and not os.path.exists(RELEASE):
            sum(range(100_000))
        load_weights()

    def train(self, server=None, works=False):
        import torch
        import torch.distributed as dist

        if server and self.rank == 0:
            ray.get(server.generate.remote(works))
        weight = torch.ones(4, requires_grad=True)
        weight.sum().backward()
        dist.all_reduce(weight.grad)
        torch.optim.SGD([weight], lr=0.1).step()


def world(role):
    workers, port = [Worker.remote() for _ in range(2)], free_port()
    return workers, [worker.join.remote(role, rank, port) for rank, worker in enumerate(workers)]


def main(scene):
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    (trainers, one), (servers, other) = world("trainer"), world("server")
    ray.get([*one, *other])
    ray.get([trainer.train.remote() for trainer in trainers])
    if scene == "weights":
        members, port = [trainers[0], *servers], free_port()
        ray.get([worker.share.remote(member, port) for member, worker in enumerate(members)])
        for update in range(3):
            ray.get([w.update.remote((member, update) == (2, 2)) for member, w in enumerate(members)])
    else:
        ray.get([trainer.train.remote(servers[0], scene == "rollouts") for trainer in trainers])
    print("DONE", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
