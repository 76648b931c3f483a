"""The cause that an error's text shows, and what to do about it."""

import re
from typing import NamedTuple

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.errors import first_line
from fr_otel.model.health import MACHINE_XIDS
from fr_otel.model.verdict import Cause, Domain


class _Row(NamedTuple):
    # None where the text does not tell the code from the machine.
    name: str | None
    pattern: str
    advice: str | None = None


def _cuda(numbers: str) -> str:
    """Returns a pattern for CUDA's errors by number, as NCCL and our hook write them."""
    return rf"(?:CUDA error|Cuda failure) (?:{numbers})\b"


# The driver writes `Xid (PCI:0000:3b:00): 79`, and other tools `Xid 79`.
_XID = rf"\bXid(?: \([^)]{{0,40}}\))?(?: error)?:? ?(?:{'|'.join(map(str, MACHINE_XIDS))})\b"
# The first that matches counts. A failed assert on a GPU is an exception like any other.
_ROWS = (
    _Row("gpu_error", rf"\bECC\b|[Uu]ncorrectable|fallen off the bus|GPU is lost|NVLink error|{_XID}"),
    _Row("gpu_error", r"device\(s\) is/are busy or unavailable|system not yet initialized"),
    _Row("gpu_error", _cuda("214|220")),
    # A kernel's bug and a failing GPU both bring these about.
    _Row("cuda_error", r"an illegal (memory access|instruction)|misaligned address|invalid program counter"),
    _Row("cuda_error", r"unspecified launch failure|hardware stack error|the launch timed out and was term"),
    _Row("cuda_error", r"(CUDA|HIP) error: unknown error|Cuda failure 'unknown error|cudaErrorUnknown"),
    _Row("cuda_error", r"over nvlink|external entity outside of CUDA|MPS client has been terminated"),
    _Row("cuda_error", _cuda("226|70[02]|71[45689]|810|911|999")),
    _Row(
        "out_of_memory",
        r"killed by signal: Bus error|shared memory segment /dev/shm|write to file </torch_",
        "enlarge /dev/shm: --shm-size in Docker, an emptyDir of medium Memory in a pod",
    ),
    _Row(
        "out_of_memory",
        r"node running low on memory|worker .{0,40}killed by signal: Killed|oom[-_]kill event|Out Of Memory",
        "the host's memory ran out, not a GPU's: use fewer loader workers or ranks on it, or ask for more",
    ),
    _Row(
        "out_of_memory",
        r"(?i)out ?of ?memory|\bMemoryError|can(not|'t) allocate memory|ALLOC_FAILED|bad_alloc",
    ),
    # An aborted op leaves its output at zero, which DDP takes for a peer's count.
    _Row(
        "op_mismatch",
        r"Detected mismatch between collectives|DDP expects same model(?!.{0,200}inconsistent 0 )",
    ),
    _Row("skipped_step", r"Expected to have finished reduction in the prior iteration"),
    _Row(
        "link",
        r"IBV_WC_RETRY_EXC|NET/IB ?:.{0,80}(error|port|status=12 )|No route to host|Network is unreachable",
    ),
    _Row("node_lost", r"DUE TO NODE FAILURE|Node failure on "),
    _Row("storage", r"\[Errno (5|28|107|116|122)\]|PytorchStreamWriter failed|unexpected pos \d"),
    _Row("data_loading", r"DataLoader timed out"),
    _Row(
        "exception",
        r"Duplicate GPU detected|invalid device ordinal",
        "start no more ranks on a host than it has GPUs, and call torch.cuda.set_device(local_rank) in each",
    ),
    _Row(
        "exception",
        r"ncclInvalid(Usage|Argument)|, invalid (usage|argument)",
        "NCCL has refused the call: check the NCCL_ variables; NCCL_DEBUG=WARN prints its reason",
    ),
    _Row(
        "exception",
        r"server socket has failed to (listen|bind)",
        "choose another MASTER_PORT, or end the process that still listens on this one",
    ),
    _Row(
        None,
        r"\d{1,7}/\d{1,7} clients joined|world_size=\d+, (worker_count|num_workers_joined)=\d+",
        "check that every rank starts once, with the same MASTER_ADDR, port and size, and on a fresh store",
    ),
    _Row(
        None,
        r"client socket has (timed out|failed to connect)",
        "check that rank 0 has started, and that this host can reach MASTER_ADDR and MASTER_PORT",
    ),
    _Row(
        None,
        r"The (actor|worker) died unexpectedly",
        "read that worker's last lines in Ray's logs, and look for an out-of-memory kill in its host's dmesg",
    ),
    _Row(
        None,
        r"nccl(System|Internal)Error|, (unhandled system|internal) error",
        "run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, the size of /dev/shm and the drivers",
    ),
)
# NCCL's own words, which torch gives in the last line of its error.
_NCCLS_REASON = re.compile(r"Last error:(?:\s|\\n)*(\S.*)")

_SIZE = r"([\d.]{1,12}) (bytes|KiB|MiB|GiB)"
_GIB = {"bytes": 2.0**-30, "KiB": 2.0**-20, "MiB": 2.0**-10, "GiB": 1.0}
_FREE_THE_GPU = (
    "free that GPU: nvidia-smi lists its processes. If they are ranks of this job, "
    "call torch.cuda.set_device(local_rank) first, and load with map_location"
)
_ONE_TENSOR = (
    "check that tensor's shape; inside all_gather_object or broadcast_object_list, "
    "such a size means that the ranks have issued different ops"
)
# The share of a GPU from which other processes count as the cause.
_CROWDED = 0.25


def _gib(pattern: str, text: str) -> list[float]:
    found = re.findall(pattern.format(_SIZE), text)
    return [float(number) * _GIB[unit] for number, unit in found if re.fullmatch(r"\d+(\.\d+)?", number)]


def _gpu_memory(text: str) -> Cause | None:
    """The cases in which a somewhat smaller batch does not help."""
    total = sum(_gib("total capac(?:it|t)y of {}", text)[:1] or _gib("{} total capacity", text)[:1])
    asked = sum(_gib("Tried to allocate {}", text)[:1])
    if 0 < total < asked:
        evidence = f"one tensor needs {asked:.0f} GiB, and the whole GPU has {total:.0f} GiB"
        return cause("out_of_memory", evidence, advice=_ONE_TENSOR)
    return _held_by_others(text, total)


def _held_by_others(text: str, total: float) -> Cause | None:
    """Returns the cause if other processes hold much of the GPU's memory.

    torch's error lists who has the GPU's memory. In a container it lists its own process as another.
    """
    listed = sorted(_gib(r"Process \d+ has {} memory", text))
    own = _gib("this process has {}", text)
    allocated = sum(_gib("{} (?:is allocated by PyTorch|reserved in total)", text)[:1])
    if listed:
        others = sum(listed) - (0.0 if own else next((size for size in listed if size >= allocated), 0.0))
    elif own or allocated or "0 bytes" in text:
        # Without a list, what the process has outside torch's allocator looks like another's.
        others = total - sum(_gib("{} (?:is )?free", text)[:1]) - (own[0] if own else allocated + total / 4)
    else:
        return None
    if not total or others < _CROWDED * total:
        return None
    amount = f"{others:.0f} GiB" if listed or own else "most"
    pids = ", ".join(re.findall(r"Process (\d{1,10}) has", text)[:8]) if own else ""
    evidence = f"other processes hold {amount} of its GPU's {total:.0f} GiB" + (pids and f" (pid {pids})")
    return cause("out_of_memory", evidence, domain=Domain.UNKNOWN, advice=_FREE_THE_GPU)


def cause_in(text: str, evidence: str | None = None) -> Cause | None:
    """Returns the cause that an error's text shows, or None for an error like any other.

    The evidence is by default the words that matched.
    """
    text = text[:4000]
    if "total capac" in text and (full := _gpu_memory(text)):
        return full
    for row in _ROWS:
        if found := re.search(row.pattern, text):
            line = first_line(re.split(r"\n|\\n", text[: found.start()])[-1][-150:] + text[found.start() :])
            reason = _NCCLS_REASON.search(text)
            said = f"NCCL says: {first_line(reason[1])}" if reason else evidence or f"its error says: {line}"
            if row.name is None:
                return Cause(evidence=said, advice=row.advice or "")
            return cause(row.name, said, advice=row.advice)
    return None
