"""Imports torch once, and for each line on stdin forks the ranks of a job.

Unlike warm torchrun's, these ranks leave through the interpreter's own shutdown and C++'s destructors, which
is where a guest does harm. Each one's exit code and time go to a file.
"""

import gc
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401


def launch(order):
    """Returns only in a rank."""
    os.setsid()
    os.chdir(order["folder"])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, flags, numbers in ((os.devnull, os.O_RDONLY, (0,)), ("pipe", os.O_WRONLY, (1, 2))):
        opened = os.open(name, flags)
        for number in numbers:
            os.dup2(opened, number)
        os.close(opened)
    ranks = {}
    for rank, env in enumerate(order["envs"]):
        if not (pid := os.fork()):
            os.environ.clear()
            os.environ.update(env)
            return order["argv"]
        ranks[pid] = rank
    while ranks:
        pid, status = os.wait()
        Path("exiting").write_text(json.dumps([os.waitstatus_to_exitcode(status), time.monotonic()]))
        os.rename("exiting", f"exit-{ranks.pop(pid)}")
    os._exit(0)


def serve():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    for line in sys.stdin:
        if not os.fork():
            return launch(json.loads(line))
    os._exit(0)


if __name__ == "__main__":
    sys.argv = serve()
    import fr_otel

    fr_otel._autoload()
    sys.path[:0] = os.path.dirname(sys.argv[0]), str(Path(__file__).parents[2] / "jobs")
    runpy.run_path(sys.argv[0], run_name="__main__")
