"""A stand-in for CUDA, cuBLAS and NCCL. Preloaded, it lets an unmodified CUDA build of torch run with no GPU.

torch's process group, recorder, watchdog, DDP, DeviceMesh and CUDAGraph are then the real binary.

Modelled: ordered streams, events, a launch queue of 1,024, capture and replay, `torch.cuda._sleep(n)` as n
nanoseconds, communicators that block the host while they connect and order their kernels across streams,
aborts, and the faults of faults.h. A host that waits for its GPU spins, and so does NCCL's proxy thread while
a kernel is unfinished. STANDIN_SPIN=0 makes both sleep, so that many hung jobs can share a few cores.
Not modelled: arithmetic, speed, and other ranks' data (each rank receives a copy of its own).
All of it follows NVIDIA's documentation and NCCL's source. None of it was compared with a GPU.
"""

import ctypes
import os

LIBRARY = "libstandin.so"
# What the stand-in prints when a call would have damaged a real job.
HARM = "STAND-IN HARM"


def is_loaded():
    return LIBRARY in os.environ.get("LD_PRELOAD", "")


def inject(fault, value=1):
    """On a rank: set one of the faults of faults.h."""
    getattr(ctypes.CDLL(None), f"standin_{fault}")(value)
