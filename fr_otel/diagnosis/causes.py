"""Every cause, with its domain and what to do about it. docs/hangs.md says what each means."""

from fr_otel.model.verdict import Cause, Domain

_CODE, _DATA, _MACHINE = Domain.CODE, Domain.DATA, Domain.MACHINE

# The advice has no text of the job's, so that it can be a metric's label.
_ROWS = {
    "lone_call": (_CODE, "make every rank of the group make this call, or none"),
    "skipped_step": (_CODE, "make all ranks issue this op, or none"),
    "group_mismatch": (_CODE, "call new_group on every rank for every group, in one order, member or not"),
    "op_mismatch": (_CODE, "make all ranks issue the same ops in one order"),
    "exception": (_CODE, "fix that exception; any errors of other ranks follow from it"),
    "out_of_memory": (_CODE, "use a smaller batch or fewer loader workers, or ask for more memory"),
    "lock": (_CODE, "find who holds the lock; remove a lock file that a killed job has left"),
    "debugger": (_CODE, "remove the breakpoint, or continue in the debugger"),
    "exit_hang": (_CODE, "the training is over; end the process, and fix what it waits for on its way out"),
    "data_loading": (_DATA, "check the data set's code and the storage that this host reads"),
    "storage": (_DATA, "check that file system from the culprit's host"),
    "gpu_error": (_MACHINE, "drain the culprit's host, and restart without it"),
    "node_lost": (_MACHINE, "check whether that host or pod is still up, and restart without it"),
    "cuda_error": (
        Domain.UNKNOWN,
        "run again, since one attempt cannot tell a kernel's bug from a bad GPU; "
        "CUDA_LAUNCH_BLOCKING=1 finds the kernel, and that host's dmesg shows any Xid",
    ),
    "gpu_stuck": (Domain.UNKNOWN, "check the culprit's GPU, and the kernels that it runs before this op"),
    "link": (Domain.NETWORK, "check that host's port and cable, and restart without the host"),
}
NAMES = frozenset(_ROWS)
# These leave no traceback to read.
AFTER_SIGNAL = {
    "SIGKILL": "look for an out-of-memory kill in that host's dmesg, or in the pod's status",
    "SIGSEGV": "native code has crashed; PYTHONFAULTHANDLER=1 prints the call that it crashes in",
    "SIGBUS": "check whether /dev/shm is full, or a file that it had mapped has gone or shrunk",
}


def usual_domain(name: str) -> Domain:
    return _ROWS[name][0] if name in _ROWS else Domain.UNKNOWN


def cause(name: str, evidence: str, *, domain: Domain | None = None, advice: str | None = None) -> Cause:
    return Cause(name, domain or usual_domain(name), evidence, advice or _ROWS[name][1])
