"""Runs the Python text in its first argument on a rank, with the usual names at hand."""

import os
import sys
import textwrap
import time

import torch
import torch.distributed as dist


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def show(*words):
    print(" ".join(map(str, words)) + "\n", end="", flush=True)


if __name__ == "__main__":
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    names = {"os": os, "sys": sys, "time": time, "torch": torch, "dist": dist, "rank": rank, "world": world}
    exec(
        compile(textwrap.dedent(sys.argv[1]), "job.py", "exec"), {**names, "wait_for": wait_for, "show": show}
    )
