"""A job that hangs, fails and resumes from a checkpoint. Rank 0 writes down when each phase begins."""

import time

STARTED_S = time.time()

import os  # noqa: E402

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

STEP_S, PHASE_S, HANG_S = 0.15, 2.0, 9.0
SAVED, EVALUATED, FAILED, LAST = (20, 40), 30, 60, 80
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def begin(part, at_s=None):
    with open("phases", "a") as file:
        file.write(f"{attempt} {part} {at_s or time.time()}\n" * (rank == 0 or part == "gap"))


def save_checkpoint(state):
    if rank == 0:
        time.sleep(PHASE_S)
        torch.save(state, "saved.pt")
    dist.barrier()


def evaluate():
    for _ in range(10):
        time.sleep(PHASE_S / 10)
        dist.all_reduce(torch.ones(1))


def main():
    begin("startup", STARTED_S)
    # gloo would find the last attempt's addresses in torchrun's store.
    store = dist.PrefixStore(str(attempt), next(dist.rendezvous("env://"))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if attempt:
        done, state = torch.load("saved.pt")
        optimizer.load_state_dict(state)
    time.sleep(PHASE_S)
    for step in range(done + 1, LAST + 1):
        begin("repeated" if not attempt and step > SAVED[-1] else "steps")
        time.sleep(STEP_S)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if step in SAVED:
            begin("checkpoint")
            save_checkpoint((step, optimizer.state_dict()))
        if step == EVALUATED:
            begin("evaluation")
            evaluate()
        if step == FAILED and not attempt:
            begin("hang")
            if rank == 1:
                time.sleep(HANG_S)
                begin("gap")
                os._exit(1)
            dist.barrier()
    begin("end")
    dist.destroy_process_group()
    # Python can take seconds to end, which the job cannot time.
    os._exit(0)


main()
