"""Lets the agent read this process where Yama allows that only to its ancestors, as Ubuntu does."""

import ctypes
import os

_PR_SET_PTRACER = 0x59616D61
_prctl = ctypes.CDLL(None).prctl
_agent_pid = 0


def allow(agent_pid: int) -> None:
    """The right passes to the agent's children, such as py-spy. Without Yama the call does nothing."""
    global _agent_pid
    _agent_pid = agent_pid
    _name_the_agent()


def _name_the_agent() -> None:
    if _agent_pid:
        _prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (_agent_pid, 0, 0, 0)))


# A loader's worker does not inherit what its parent has allowed.
os.register_at_fork(after_in_child=_name_the_agent)
