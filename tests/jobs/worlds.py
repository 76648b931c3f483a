"""One of a trainer and a server, each of which is a world of its own. Start both in one folder.

    worlds.py trainer|server SCENE PORT

A rank that stops does so until a file named `release` appears.
"""

import http.client
import http.server
import os
import socket
import sys
import threading
import time
from datetime import timedelta

import device
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world, rendezvous

ROLE, SCENE, PORT = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK, BACKEND = int(os.environ["RANK"]), os.environ.get("JOB_BACKEND", "gloo")
TIMEOUT = timedelta(seconds=600)
DEVICE = torch.device("cuda", 0) if BACKEND == "nccl" else torch.device("cpu")


def released():
    return os.path.exists("release")


def load_weights():
    while not released():
        time.sleep(0.05)


def generate():
    while not released():
        sum(range(100_000))


def wait_for(name):
    """All ranks go on together, and the job keeps moving meanwhile."""
    found = torch.zeros(1)
    while not found.item():
        time.sleep(0.05)
        dist.all_reduce(found.fill_(os.path.exists(name)), group=ON_THE_HOST)


def weights_group(member):
    """As RL trainers make it: the trainer's first rank is member 0, and the server's ranks follow."""
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    store = dist.PrefixStore("weights", next(rendezvous(f"tcp://127.0.0.1:{PORT}", member, 3))[0])
    if os.environ.get("BARE"):
        if BACKEND == "nccl":
            return dist.ProcessGroupNCCL(store, member, 3)
        return dist.ProcessGroupGloo(store, member, 3, TIMEOUT)
    # torch 2.16 binds the default group to its GPU, and would then split that group in place of making one.
    default = _world.default_pg
    bound, default.bound_device_id = default.bound_device_id, None
    group, _ = _new_process_group_helper(3, member, [], BACKEND, store, group_name="weights", timeout=TIMEOUT)
    default.bound_device_id = bound
    _world.pg_group_ranks[group] = {number: number for number in range(3)}
    return group


def train():
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    torch.optim.SGD([weight], lr=0.1).step()


def send_weights():
    """At the third update the server's second rank stops, works for long or raises."""
    member = RANK + 1 if ROLE == "server" else None if RANK else 0
    group = None if member is None else weights_group(member)
    for update in range(5):
        if ROLE == "trainer":
            train()
        if (member, update) == (2, 2):
            {"stops": load_weights, "works": generate, "raises": lambda: {}["weights"]}[SCENE]()
        if group is not None:
            weights = torch.ones(8, device=DEVICE)
            group.broadcast(weights, 0).wait()
            weights.sum().item()
        dist.barrier()
    wait_for("finish")


def remake_the_group():
    """Each update has a group and a store of its own, on the same port and under the same name."""
    member = RANK + 1 if ROLE == "server" else None if RANK else 0
    for update in range(3 if member is not None else 0):
        while member and not os.path.exists(f"update-{update}"):
            time.sleep(0.02)
        if member == 0:
            # This fails if anything still holds the last store.
            socket.create_server(("127.0.0.1", PORT)).close()
            open(f"update-{update}", "w").close()
        group = weights_group(member)
        group.broadcast(torch.ones(8), 0).wait()
        while not os.path.exists(f"seen-{update}"):
            time.sleep(0.02)
        if not os.environ.get("BARE"):
            dist.destroy_process_group(group)
        del group
    wait_for("finish")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        dist.broadcast_object_list([self.path])
        answer(self.path)
        self.send_response(200)
        self.end_headers()
        if self.path == "/close":
            threading.Thread(target=self.server.shutdown).start()

    def log_message(self, *_):
        pass


def run_sandbox():
    threading.Event().wait()


def ask_the_sandbox():
    worker = threading.Thread(target=run_sandbox, daemon=True)
    worker.start()
    worker.join()


def answer(path):
    if path == "/generate":
        {"replies": generate, "never-replies": ask_the_sandbox}[SCENE]()


def serve():
    if RANK == 0:
        server = http.server.HTTPServer(("127.0.0.1", PORT), Handler)
        open("serving", "w").close()
        server.serve_forever()
    request = [None]
    while RANK and request != ["/close"]:
        dist.broadcast_object_list(request)


def ask(path):
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("GET", path)
    connection.getresponse().read()


def ask_for_rollouts():
    wait_for("serving")
    for path in ("/generate", "/close"):
        train()
        if RANK == 0:
            ask(path)
        dist.barrier()


if __name__ == "__main__":
    if BACKEND == "nccl":
        DEVICE = device.prepare_nccl()
        # Both worlds use the same GPUs, which NCCL allows only on what it takes for different hosts.
        os.environ.update(NCCL_HOSTID=f"{ROLE}-{RANK}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND)
    ON_THE_HOST = dist.new_group(backend="gloo") if BACKEND == "nccl" else None
    print(f"{ROLE} {RANK} has pid {os.getpid()}\n", end="", flush=True)
    if SCENE in ("stops", "works", "raises"):
        send_weights()
    elif SCENE == "remakes":
        remake_the_group()
    else:
        serve() if ROLE == "server" else ask_for_rollouts()
    dist.destroy_process_group()
