"""What the machine says about its own health."""

from dataclasses import dataclass
from typing import Literal

# An Xid is the driver's error number. Only those count that another machine would cure. 13, 31, 43, 45 and
# others follow from an application's own bug, such as a bad address, and an unlisted one may do so too.
# 63 says that a bad row of memory has been dealt with.
MACHINE_XIDS = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    62: "its microcontroller halted",
    64: "a bad row of memory could not be remapped",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    109: "a context switch timed out",
    110: "a security fault",
    119: "its GSP firmware timed out",
    120: "its GSP firmware failed",
    136: "an NVLink failed to train",
    140: "an unrecovered ECC error",
    143: "it failed to initialize",
    **dict.fromkeys((*range(144, 151), 155), "an NVLink error"),
    156: "a part of it was retired",
    158: "a fatal timeout",
}


@dataclass(frozen=True, slots=True)
class HealthSignal:
    # `gpu` and `network` are faults of the host that was read. `ras` is NCCL's word about any process of the
    # job, and no proof of a bad machine: a process that was stopped or killed does not answer either.
    kind: Literal["gpu", "network", "ras"]
    # A clause for the user: "GPU 3 reported Xid 79 (it fell off the bus)".
    text: str
    # The GPU's UUID, spelled as the caller spelled it.
    gpu: str | None = None
    # Global ranks, where the source can tell them.
    ranks: tuple[int, ...] = ()
