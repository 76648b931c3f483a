"""A real torchft job: its lighthouse, or one replica of one rank.

    replicas.py lighthouse PORT
    replicas.py NUMBER PORT WHERE

Replica 1 stops at its fifth step with all replicas, `before` or `after` it has asked for that step's quorum.
The others end once a file named `finish` appears.
"""

import os
import sys
import threading
import time
from datetime import timedelta

REPLICAS = int(os.environ.get("REPLICAS", 2))
TIMEOUT = timedelta(seconds=float(os.environ.get("OP_TIMEOUT_S", 600)))


def lighthouse(port):
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(bind=f"127.0.0.1:{port}", min_replicas=2, join_timeout_ms=5000)
    threading.Event().wait()
    server.shutdown()


def load_batch(stops):
    while stops and not os.path.exists("release"):
        time.sleep(0.05)


def replica(number, port, where):
    import torch
    import torchft

    print(f"replica {number} has pid {os.getpid()}", flush=True)
    model = torch.nn.Linear(4, 1)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        replica_id=f"replica_{number}",
        lighthouse_addr=f"http://127.0.0.1:{port}",
        hostname="127.0.0.1",
        timeout=timedelta(seconds=600),
        quorum_timeout=timedelta(seconds=600),
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
    together = 0
    while not os.path.exists("finish"):
        stops = number == 1 and together == 5
        load_batch(stops and where == "before")
        optimizer.zero_grad()
        load_batch(stops and where == "after")
        model(torch.ones(4)).sum().backward()
        manager.allreduce(model.weight.grad).wait()
        optimizer.step()
        together += manager.num_participants() == REPLICAS
        print(f"step with {manager.num_participants()} of {REPLICAS} after {together}", flush=True)
        time.sleep(0.1)
    manager.shutdown(wait=False)


if __name__ == "__main__":
    if sys.argv[1] == "lighthouse":
        lighthouse(int(sys.argv[2]))
    else:
        replica(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
