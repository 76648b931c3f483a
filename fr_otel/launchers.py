"""Where a process stands in its job, from the variables that launchers and schedulers set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fr_otel.text import printable


class _Launcher(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    # Only for launchers that give a node's ranks consecutive numbers.
    local_sizes: tuple[str, ...] = ()


# The innermost launcher comes first: srun may start torchrun, and then its variables describe torchrun.
_LAUNCHERS = (
    # torchrun, Accelerate, Ray Train, Kubeflow and DeepSpeed
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")),
    _Launcher("PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_RANK", ("PADDLE_LOCAL_SIZE",)),
    _Launcher("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_RANK_IN_NODE", ("PADDLE_LOCAL_SIZE",)),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
# DeepSpeed's CROSS_RANK is the node's rank, as its launcher sets it.
_NODE_RANKS = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "PET_NODE_RANK", "SLURM_NODEID")
_RESTARTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_ATTRIBUTES = {
    "owner": ("POD_OWNER", "SLURM_JOB_ACCOUNT", "SLURM_JOB_USER", "PBS_ACCOUNT", "PBS_O_LOGNAME"),
    "slurm.job.id": ("SLURM_JOB_ID",),
    "slurm.job.name": ("SLURM_JOB_NAME",),
    "slurm.step.id": ("SLURM_STEP_ID",),
    "slurm.array.job.id": ("SLURM_ARRAY_JOB_ID",),
    "slurm.array.task.id": ("SLURM_ARRAY_TASK_ID",),
    "slurm.partition": ("SLURM_JOB_PARTITION",),
    "slurm.cluster.name": ("SLURM_CLUSTER_NAME",),
}
_KUBERNETES_ATTRIBUTES = {
    "k8s.pod.name": ("K8S_POD_NAME", "POD_NAME", "HOSTNAME"),
    "k8s.namespace.name": ("K8S_NAMESPACE_NAME", "POD_NAMESPACE"),
    "k8s.node.name": ("K8S_NODE_NAME", "NODE_NAME"),
}
# Kubeflow names the first pod after the job: PyTorchJob, elastic PyTorchJob, and Trainer v2.
_KUBEFLOW_MASTER = re.compile(r"([a-z0-9-]+)-(?:master-0|worker-0|node-0-0)(?:[.:].*)?")
# Slurm numbers its batch, extern and interactive steps from here.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True, slots=True)
class Place:
    rank: int | None
    world_size: int | None
    local_rank: int | None = None
    # The ranks that this process's launcher starts on this host, where it says so.
    local_ranks: range | None = None
    node_rank: int | None = None
    restarts: int = 0
    job_id: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)


def _whole(environ: Mapping[str, str], *names: str) -> int | None:
    texts = (environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,10}", text)), None)


def _job_id(environ: Mapping[str, str]) -> str | None:
    if slurm := environ.get("SLURM_JOB_ID"):
        # Steps of one allocation can run side by side.
        step = _whole(environ, "SLURM_STEP_ID") or 0
        return f"{slurm}.{step}" if 0 < step < _SLURM_SPECIAL_STEPS else slurm
    if "KUBERNETES_SERVICE_HOST" in environ:
        for name in ("PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "MASTER_ADDR"):
            if match := _KUBEFLOW_MASTER.fullmatch(environ.get(name, "")):
                return match[1]
    for name in ("PADDLE_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"):
        if environ.get(name, "") not in ("", "none", "default"):
            return environ[name]
    return None


def find_allocation(environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Returns what the launches of one job have in common: on any host, and only among one host's jobs."""
    slurm, ray = environ.get("SLURM_JOB_ID"), environ.get("RAY_JOB_ID")
    return slurm and f"slurm {slurm[:40]}", ray and f"ray {ray[:40]} {environ.get('RAY_RAYLET_PID', '')[:10]}"


def _attributes(environ: Mapping[str, str]) -> dict[str, str]:
    table = _ATTRIBUTES | (_KUBERNETES_ATTRIBUTES if "KUBERNETES_SERVICE_HOST" in environ else {})
    found = {key: next(filter(None, map(environ.get, names)), None) for key, names in table.items()}
    return {key: printable(value, 200) for key, value in found.items() if value}


def is_batch_script(environ: Mapping[str, str]) -> bool:
    """Whether this is a Slurm batch script, which has the first task's variables though it is no task."""
    has_other_launcher = any(launcher.rank in environ for launcher in _LAUNCHERS[:-1])
    step = _whole(environ, "SLURM_STEP_ID")
    return not has_other_launcher and (step is None or step >= _SLURM_SPECIAL_STEPS)


def find_place(environ: Mapping[str, str], rank: int | None = None, world_size: int | None = None) -> Place:
    """Returns the process's place in its job.

    `rank` and `world_size` are what the script itself gave torch, and outrank any variable.
    """
    local_rank, local_ranks = _whole(environ, "LOCAL_RANK"), None
    for launcher in _LAUNCHERS:
        its_rank, its_size = _whole(environ, launcher.rank), _whole(environ, launcher.world_size)
        if its_rank is None or its_size is None:
            continue
        if rank not in (None, its_rank) or world_size not in (None, its_size):
            continue
        rank, world_size = its_rank, its_size
        local_rank = _whole(environ, launcher.local_rank, "LOCAL_RANK")
        local_size = _whole(environ, *launcher.local_sizes)
        if local_rank is not None and local_size and local_rank <= min(rank, local_size - 1):
            local_ranks = range(rank - local_rank, min(world_size, rank - local_rank + local_size))
        break
    job_id = _job_id(environ)
    return Place(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_ranks=local_ranks,
        node_rank=_whole(environ, *_NODE_RANKS),
        restarts=sum(_whole(environ, name) or 0 for name in _RESTARTS),
        job_id=printable(job_id, 200) if job_id else None,
        attributes=_attributes(environ),
    )
