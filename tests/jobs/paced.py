"""Real models whose layers sleep in place of computing, so that a rank can be made slow by a known amount."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from workloads import keep_for_good

WIDTH = 64
LAYERS = 3


class Clock:
    """Spends the step: `layer_s` in each layer's forward, and as much in its backward."""

    layer_s = 0.0
    busy = False

    @classmethod
    def work(cls, layers=1.0):
        if not cls.busy:
            time.sleep(cls.layer_s * layers)
            return
        end = time.thread_time() + cls.layer_s * layers
        while time.thread_time() < end:
            torch.ones(WIDTH, WIDTH) @ torch.ones(WIDTH, WIDTH)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        Clock.work()
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        Clock.work()
        return gradient


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        return self.down(Work.apply(self.up(inputs)))


def layers():
    return nn.Sequential(*(Layer() for _ in range(LAYERS)))


def trainer(model, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train_step():
        optimizer.zero_grad()
        model(torch.ones(8, WIDTH)).mean().backward()
        after_backward()
        optimizer.step()

    return train_step


def mesh_of(*names):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def averaging(model, group):
    def average_gradients():
        gradients = (getattr(p.grad, "_local_tensor", p.grad).flatten() for p in model.parameters())
        dist.all_reduce(torch.cat(list(gradients)), group=group)

    return average_gradients


def ddp():
    # A bucket for each layer.
    return trainer(nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=0.03))


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), layers()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return trainer(model)


def tp_dp():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, model = mesh_of("dp", "tp"), layers()
    for layer in model:
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return trainer(model, averaging(model, mesh["dp"].get_group()))


def pipeline():
    """Two stages, the second with half as much again to do, and a loss that the whole world averages."""
    mesh, rank = mesh_of("dp", "pp"), dist.get_rank()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    activations = torch.ones(8, WIDTH)

    def train_step():
        for forward in (True, False):
            if forward == bool(rank % 2):
                dist.recv(activations, rank ^ 1)
            Clock.work(1.8 if rank % 2 else 1.2)
            if forward != bool(rank % 2):
                dist.send(activations, rank ^ 1)
        dist.all_reduce(torch.ones(WIDTH), group=mesh["dp"].get_group())
        dist.all_reduce(torch.ones(1))
        optimizer.step()

    return train_step


def moe():
    """The expert of rank 1 always gets three times the tokens."""
    rank, world = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    sent = [3 if expert == 1 else 1 for expert in range(world)]
    taken = [sent[rank]] * world
    tokens, mine = torch.ones(sum(sent), WIDTH), torch.ones(sum(taken), WIDTH)

    def train_step():
        Clock.work(2)
        dist.all_to_all_single(mine, tokens, taken, sent)
        Clock.work(sent[rank])
        dist.all_to_all_single(tokens, mine, sent, taken)
        Clock.work()
        dist.all_reduce(torch.ones(WIDTH))
        optimizer.step()

    return train_step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=["ddp", "fsdp2", "tp_dp", "pipeline", "moe"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--step-seconds", type=float, default=0.2)
    parser.add_argument("--busy", action="store_true", help="compute instead of sleeping")
    parser.add_argument("--slow", type=int, help="the slow rank")
    parser.add_argument("--adds", type=float, default=0.1, help="its delay, as a share of its first steps")
    parser.add_argument("--where", choices=["load", "compute"], default="load")
    parser.add_argument("--since", type=int, default=12)
    parser.add_argument("--until", type=int, default=10**9)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    Clock.busy = args.busy
    train_step = keep_for_good(globals()[args.workload]())
    lengths = []
    for step in range(args.steps):
        began = time.monotonic()
        Clock.layer_s = args.step_seconds / (2 * LAYERS)
        if dist.get_rank() == args.slow and args.since <= step < args.until:
            usual = sorted(lengths[: args.since])
            delay_s = args.adds * usual[len(usual) // 2]
            if step == args.since:
                print(f"the delay is {delay_s}\n", end="", flush=True)
            if args.where == "load":
                time.sleep(delay_s)
            else:
                Clock.layer_s += delay_s / (2 * LAYERS)
        train_step()
        lengths.append(time.monotonic() - began)
        if os.environ["RANK"] == "0" and step % 5 == 4:
            print(f"{step + 1} steps done\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
