"""What a simulated job is made of. Its program is a generator that yields what each rank does next.

It is ordinary Python, so its branches, loops, functions and exceptions are real, and so are its stacks:

    def main(me):
        for step in range(20):
            yield Step()
            yield Work(60 if (me.rank, step) == (0, 9) else 0.1, "upload")
            yield Op("all_reduce")
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fr_otel.model.record import Frame

# The ways to spend time. `thread` and `child` wait for one that computes, and `gil` computes in native code.
MOVING = ("compute", "write", "read", "upload", "thread", "child", "gil")
# `reply` waits on a socket, `poll` wakes up to try again, and `stop` is SIGSTOP.
STILL = ("sleep", "poll", "reply", "lock", "stop")


@dataclass(frozen=True, slots=True)
class Work:
    seconds: float = math.inf
    # One of MOVING and STILL, or `kernel`, which on NCCL is queued on the GPU and on gloo is `compute`.
    how: str = "compute"
    # Frames above the program's own, innermost first.
    inside: tuple[Frame, ...] = ()
    # It is in an `expected_wait` block with this limit.
    declared_s: float | None = None
    # How long the host takes to launch a kernel, if that is not in proportion to its time.
    launch_s: float | None = None


@dataclass(frozen=True, slots=True)
class Op:
    name: str = "all_reduce"
    # The description of one of the rank's groups.
    group: str = "default_pg"
    shape: tuple[int, ...] = (64,)
    # The other end of a send or recv.
    peer: int | None = None
    dtype: str = "Float"
    # Otherwise `Wait` waits for it.
    blocks: bool = True
    # From when all have come until it ends. With `math.inf` the network has lost it.
    transfer_s: float = 0.001
    # On gloo it raises after this long, as if a connection had broken.
    fails_after_s: float | None = None
    inside: tuple[Frame, ...] = ()


class Step(NamedTuple):
    """A training step begins."""


class Wait(NamedTuple):
    """Waits for the thread's ops that did not block."""


class Sync(NamedTuple):
    """The host waits for its GPU, as in `.item()`. On gloo it does nothing."""

    inside: tuple[Frame, ...] = ()


class Spawn(NamedTuple):
    """Starts a daemon thread that issues ops."""

    main: Callable


class Killed(BaseException):
    """Raise it to die of SIGKILL."""


class Me(NamedTuple):
    rank: int
    size: int
    # The members of each of its groups, by the group's description.
    groups: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """A mesh: tensor x data x pipeline parallel, from the innermost."""

    tp: int = 1
    pp: int = 1
    dp: int = 4
    # For `training`: whether it has experts, and how many steps it takes.
    moe: bool = False
    steps: int = 3
    # The descriptions of more groups of all ranks.
    more: tuple[str, ...] = ()

    @property
    def size(self):
        return self.tp * self.pp * self.dp

    def groups(self):
        """name -> (description, members), in the order of creation."""
        found = [("default_pg", tuple(range(self.size)))]
        dimensions = (("tp", 1, self.tp), ("dp", self.tp, self.dp), ("pp", self.tp * self.dp, self.pp))
        for desc, stride, length in dimensions:
            firsts = (first for first in range(self.size) if length > 1 and first // stride % length == 0)
            found += ((f"mesh_{desc}", tuple(range(n, n + stride * length, stride))) for n in firsts)
        found += ((desc, found[0][1]) for desc in self.more)
        return {str(name): group for name, group in enumerate(found)}


@dataclass(frozen=True)
class Program:
    # Anything with `size` and `groups()`.
    layout: Layout
    main: Callable
    # What goes on in every rank all the time: `logger`, `monitor` and `proxy`.
    background: tuple[str, ...] = ()
    # The ranks that were given a fault.
    faulty: frozenset[int] = field(default_factory=frozenset)
    # Two sets of ranks. The links between their nodes are dead during an op that takes over a second.
    cut: tuple[tuple[int, ...], ...] = ()
