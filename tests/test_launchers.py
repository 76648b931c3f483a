"""Where a rank stands, from the variables of each launcher."""

import pytest

from fr_otel.launchers import find_place, is_batch_script

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1"
SRUN = "SLURM_JOB_ID=812 SLURM_STEP_ID=0 SLURM_NODEID=1"
POD = "KUBERNETES_SERVICE_HOST=k HOSTNAME=llama-worker-0"
# All are rank 5 of 8, the second on the second node. Then: the job's id, and its restarts.
LAUNCHERS = {
    "torchrun": (f"{TORCHRUN} TORCHELASTIC_RUN_ID=none", None, 0),
    "torchrun, elastic": (f"{TORCHRUN} TORCHELASTIC_RUN_ID=llama TORCHELASTIC_RESTART_COUNT=2", "llama", 2),
    "srun": (f"{SRUN} SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1", "812", 0),
    "srun torchrun": (f"{SRUN} SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0 {TORCHRUN}", "812", 0),
    "a later step, requeued": (
        f"{TORCHRUN} SLURM_JOB_ID=812 SLURM_STEP_ID=3 SLURM_RESTART_COUNT=1",
        "812.3",
        1,
    ),
    "PyTorchJob": (f"{POD} {TORCHRUN} MASTER_ADDR=llama-master-0", "llama", 0),
    "Kubeflow Trainer": (f"{POD} {TORCHRUN} PET_MASTER_ADDR=llama-node-0-0.llama", "llama", 0),
    "DeepSpeed": ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1 CROSS_SIZE=2", None, 0),
    "Accelerate": (f"{TORCHRUN} ACCELERATE_MIXED_PRECISION=no", None, 0),
    "Ray Train": ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 NODE_RANK=1", None, 0),
    "paddle": (
        "PADDLE_GLOBAL_RANK=5 PADDLE_GLOBAL_SIZE=8 PADDLE_LOCAL_RANK=1 PADDLE_JOB_ID=ernie",
        "ernie",
        0,
    ),
    "paddle, older": (
        "PADDLE_TRAINER_ID=5 PADDLE_TRAINERS_NUM=8 PADDLE_RANK_IN_NODE=1 PADDLE_JOB_ID=default",
        None,
        0,
    ),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=4711",
        "4711",
        0,
    ),
}


def environ(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize("name", LAUNCHERS)
def test_rank_world_job_and_restarts(name):
    text, job_id, restarts = LAUNCHERS[name]
    place = find_place(environ(text))
    assert (place.rank, place.world_size, place.local_rank) == (5, 8, 1)
    assert (place.job_id, place.restarts) == (job_id, restarts)
    assert place.node_rank == (None if name.startswith(("paddle", "Open MPI")) else 1)
    assert place.local_ranks in (None, range(4, 8))


def test_lightning_sets_no_rank_and_gives_torch_its_own():
    place = find_place(environ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8"), 5, 8)
    assert (place.rank, place.local_rank, place.node_rank) == (5, 1, 1)


def test_the_variables_of_a_launcher_that_started_only_the_parent_are_not_the_ranks():
    place = find_place(environ(f"{SRUN} SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0"), 3, 4)
    assert (place.rank, place.world_size, place.local_rank) == (3, 4, None)


def test_schedulers_become_resource_attributes():
    found = find_place(environ(f"{SRUN} {POD} POD_NAMESPACE=speech")).attributes
    assert found == {
        "slurm.job.id": "812",
        "slurm.step.id": "0",
        "k8s.pod.name": "llama-worker-0",
        "k8s.namespace.name": "speech",
    }


@pytest.mark.parametrize("text", ["RANK=x WORLD_SIZE=8", "RANK=-1 WORLD_SIZE=8", "RANK=1"])
def test_unusable_variables_give_no_place(text):
    assert find_place(environ(text)).rank is None


@pytest.mark.parametrize(
    ("more", "expected"),
    [("", True), ("SLURM_STEP_ID=4294967290", True), ("SLURM_STEP_ID=0", False), (TORCHRUN, False)],
    ids=["sbatch", "salloc's shell", "srun", "torchrun in a batch script"],
)
def test_a_batch_script_has_a_ranks_variables_and_is_none(more, expected):
    assert is_batch_script(environ(f"SLURM_PROCID=0 SLURM_NTASKS=8 {more}")) is expected
