"""A training script that knows nothing of fr-otel, with a fault injected by rank and step."""

import argparse
import datetime
import os
import time

import device
import faults
import torch
import torch.distributed as dist
import workloads


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--fault", choices=faults.FAULTS)
    parser.add_argument("--culprits", type=int, nargs="*", default=[])
    parser.add_argument("--at", type=int, default=3, help="the step of the fault")
    parser.add_argument("--delay", type=float, default=0.3, help="seconds that a late rank adds to each step")
    parser.add_argument("--step-seconds", type=float, default=0.0, help="sleep that stands in for compute")
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--no-destroy", action="store_true")
    args = parser.parse_args()

    rank = int(os.environ["RANK"])
    print(f"rank {rank} has pid {os.getpid()}\n", end="", flush=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    fault = faults.Fault(args, rank)
    fault.before_init()
    # Groups that are made later take torch's default, and not the timeout of the first.
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, name, datetime.timedelta(seconds=args.timeout))
    device.init()
    train_step = workloads.keep_for_good(workloads.WORKLOADS[args.workload](rank, dist.get_world_size()))
    fault.after_init()
    losses = []
    for step in range(args.steps):
        fault.before_step(step)
        time.sleep(args.step_seconds)
        loss = train_step(step)
        losses.append(float(loss).hex())
        fault.average(step, loss)
        if step == 0:
            print(f"rank {rank} is training\n", end="", flush=True)
        if args.steps > 1000 and fault.is_told_to("finish"):
            break
    print(f"rank {rank} losses {' '.join(losses[:20])}\n", end="", flush=True)
    if not args.no_destroy:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
