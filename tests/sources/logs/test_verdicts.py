"""What logs of each kind of trouble give, and whom they must not blame."""

import itertools

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.errors import InputError
from tests.harness import logs
from tests.harness.logs import answer, read, signal, summary, timeout, traceback

RELEASES = [(2, 1), (2, 2), (2, 3), (2, 4), (2, 5), (2, 8), (2, 14)]
OWN_CODE = (("/job/train.py", 60, "main"), ("/job/data.py", 12, "load_batch"))


def timeouts(ranks, *args, **kwargs):
    return [line for rank in ranks for line in timeout(rank, *args, **kwargs)]


def told(log):
    job = read(log)
    return as_json(job, diagnose(job))


def test_the_rank_that_never_enqueued_the_op_is_named_and_its_line_quoted():
    log = logs.nccl_hang(culprit=1)
    found = told(log)
    assert (found["verdict"], found["culprits"], found["waiting"]) == ("absent", [1], [0, 2, 3])
    assert found["confidence"] == "inferred"
    number = next(n for n, line in enumerate(log, 1) if line.startswith("[rank1]"))
    assert f"line {number}: [rank1]:" in found["message"]
    assert "Last enqueued NCCL work: 90" in found["message"] and "SeqNum=91" in found["message"]
    assert "rank 1 (node-1, pid 101) never entered all_reduce #91" in found["message"]


@pytest.mark.parametrize("release", RELEASES)
def test_every_releases_lines_show_a_mismatch_and_a_job_in_which_all_wait(release):
    odd = timeout(2, op="BROADCAST", release=release)
    assert answer([*timeouts((0, 1, 3), release=release), *odd]) == ("mismatch", [2])
    assert answer(timeouts(range(4), release=release)) == ("all_waiting", [])


@pytest.mark.parametrize("release", RELEASES)
def test_a_rank_without_a_line_is_named_only_if_all_others_timed_out_and_the_launcher_ended_it(release):
    waits = timeouts((0, 1, 3), release=release)
    found = told([*waits, *summary({0: -6, 1: -6, 2: -15, 3: -6})])
    assert (found["verdict"], found["culprits"], found["confidence"]) == ("absent", [2], "inferred")
    found = told(waits)
    assert (found["verdict"], found["culprits"], found["suspects"]) == ("unknown", [], [2])
    assert "FR_OTEL=1" in found["message"]
    assert answer([*waits, *summary({0: -6, 1: -6, 2: -15, 3: -6, 4: -15})]) == ("unknown", [])


def chain():
    tp, dp = "mesh_tp", "mesh_dp"
    return {
        0: [*timeout(0, 21, group=(3, dp), position=0), *signal(0, source="this local rank")],
        1: [*timeout(1, 21, group=(4, dp), position=0), *signal(1, source="this local rank")],
        2: [*timeout(2, 41, group=(2, tp), position=0), *signal(2, source="this local rank")],
        3: signal(3, source=" rank 2"),
    }


def pipeline():
    stages = {rank: timeout(rank, seq, op="COALESCED") for rank, seq in ((0, 21), (2, 41), (3, 21))}
    return {**stages, 1: signal(1, 40, 40, source=" rank 3")}


def stuck_kernel():
    return {rank: timeout(rank, release=(2, 14), started=90 if rank == 2 else 91) for rank in range(4)}


def dead_link():
    return {rank: [*timeout(rank), *signal(rank, 93, 90, source="this local rank")] for rank in range(4)}


@pytest.mark.parametrize(
    ("story", "culprits"), [(chain, [3]), (pipeline, [1]), (stuck_kernel, [2]), (dead_link, [])]
)
def test_no_excerpt_blames_another_rank_than_the_whole_log(story, culprits):
    lines = [line for own in story().values() for line in own]
    assert answer(lines)[1] == culprits
    for parts in itertools.product(*((own[:1], own[-1:], []) for own in story().values())):
        if excerpt := [line for part in parts for line in part]:
            assert answer(excerpt)[1] in ([], culprits), excerpt


def test_a_few_lines_of_a_large_job_make_no_majority():
    log = [*timeouts((0, 1)), *timeout(40, size=(1, 1))]
    assert answer(log) == ("mismatch", [])
    assert answer([*timeouts((0, 1, 2)), *timeout(3, size=(1, 1))]) == ("mismatch", [3])


def test_siblings_that_share_a_number_are_not_compared():
    group = {"release": (2, 3), "group": (1, "")}
    log = [*timeouts((0, 1), **group), *timeout(2, op="BROADCAST", position=0, **group)]
    assert answer(log) == ("unknown", [])


def test_ranks_in_different_ops_of_one_group_are_suspects():
    assert told([*timeout(0, 90), *timeouts((1, 2, 3), 91)])["culprits"] == []


def test_nccl2s_lines_show_who_waits():
    lines = [
        f"E0312 06:24:09.1 77 TorchCommNCCL.cpp:90] [TC][rank={r}][name=0] "
        "Operation timed out after 600000 ms"
        for r in (0, 2)
    ]
    found = told(lines)
    assert (found["waiting"], found["culprits"], found["suspects"]) == ([0, 2], [], [1])


def test_the_stack_of_the_failed_collective_gives_its_line():
    stack = [
        "[rank0]:[E312 06:24:09.1 ProcessGroupNCCL.cpp:733] Stack trace of the failed collective: ",
        f"#0 all_reduce from {logs.C10D}:2968",
        "#1 average from /job/train.py:71",
    ]
    assert "average (train.py:71)" in told([*timeout(0), *stack, *signal(1)])["message"]


def test_on_gloo_the_one_rank_that_did_not_time_out_is_inferred():
    assert answer(logs.gloo_hang(culprit=2)) == ("absent", [2])
    without_summary = logs.gloo_hang(culprit=2)[: -len(summary(dict.fromkeys(range(4), 1)))]
    assert answer(without_summary) == ("unknown", [])
    assert answer([*traceback(0, logs.GLOO_TIMEOUT), *summary({0: 1, 1: -15, 2: -15})]) == ("unknown", [])


def connecting(rank, position=None, error="wait timeout after 600000ms"):
    return traceback(
        rank,
        f"torch.distributed.DistBackendError: [{position or rank}] is setting up NCCL communicator and "
        "retrieving ncclUniqueId from [0] via c10d key-value store by key '0', "
        f"but store->get('0') got error: {error}",
    )


def test_ranks_that_time_out_while_they_connect_wait_for_their_groups_first_rank():
    assert answer([*connecting(1), *connecting(3)]) == ("absent", [0])
    assert answer([*connecting(5, position=1), *connecting(6, position=2)])[1] == []
    assert answer(connecting(1, error="Connection reset by peer"))[1] == []
    assert 0 not in answer([*connecting(1), *connecting(2), *timeout(0, group=(3, "tp"))])[1]


def checked(rank, op="ALLREDUCE", size=4):
    return traceback(
        rank,
        f"RuntimeError: Detected mismatch between collectives on ranks. Rank {rank} is running collective: "
        f"CollectiveFingerPrint(SequenceNumber=7, OpType={op}, TensorShape=[{size}], TensorDtypes=Float, ",
    )


@pytest.mark.parametrize("odd", [{"size": 5}, {"op": "BROADCAST"}])
def test_torchs_own_check_of_collectives_shows_the_minority(odd):
    assert answer([*checked(0), *checked(1), *checked(2, **odd), *checked(3)]) == ("mismatch", [2])
    assert answer([*checked(0), *checked(1, **odd)])[1] == []
    assert answer([*checked(0), *checked(1), *checked(2, **odd)], world_size=8)[1] == []


def test_the_only_rank_without_a_timeout_is_named_if_it_has_logged_an_error_with_a_known_cause():
    def with_logged(error):
        logged = [f"(VllmWorker rank=2 pid=406) {line}" for line in traceback(None, error)]
        return [*logged, *timeouts((0, 1, 3), group=(3, "tp"))]

    found = told(with_logged("torch.OutOfMemoryError: CUDA out of memory"))
    assert (found["culprits"], found["cause"]) == ([2], "out_of_memory")
    assert answer(with_logged("KeyError: 'x'"))[1] == []


def test_a_monitored_barrier_names_the_late_ranks():
    error = "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 5000 ms"
    assert answer(traceback(0, error)) == ("absent", [2, 3])


@pytest.mark.parametrize(
    ("exception", "cause"),
    [
        ("ValueError: bad batch", "exception"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu_error"),
        ("AssertionError: the batch cannot be split over world_size=4", "exception"),
        ("tasks.NoShard: 7", "exception"),
    ],
)
def test_the_rank_with_an_error_of_its_own_is_named_and_not_torchruns_root_cause(exception, cause):
    found = told(logs.crash(2, exception))
    assert (found["verdict"], found["culprits"], found["cause"]) == ("crashed", [2], cause)
    assert "load_batch (data.py:12)" in found["message"]


def test_a_cuda_error_that_the_watchdog_meets_is_the_ranks_own():
    head = "[rank3]:[E312 06:14:09.1 ProcessGroupNCCL.cpp:1896] [PG ID 0 PG GUID 0(default_pg) Rank 3] "
    error = "Process group watchdog thread terminated with exception: CUDA error: an illegal memory access"
    found = told([head + error, *timeouts(range(3))])
    assert (found["verdict"], found["culprits"]) == ("crashed", [3])
    assert "raised CUDA error: an illegal memory access" in found["message"]


def test_a_network_error_names_the_cause_and_no_rank():
    error = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268, remote process exited"
    detail = ["[rank1]: Last error:", "[rank1]: NET/IB: Got completion from peer 10.0.0.9 with error 12"]
    found = told([*traceback(1, error), *detail])
    assert (found["verdict"], found["culprits"], found["cause"]) == ("crashed", [], "link")


@pytest.mark.parametrize(("code", "culprits"), [(-9, [1]), (-11, [1]), (-6, []), (-15, []), (1, [1])])
def test_an_exit_is_a_ranks_own_unless_a_launcher_or_the_watchdog_may_have_caused_it(code, culprits):
    assert answer(summary({1: code, 0: -15}))[1] == culprits


def test_a_rank_that_is_killed_after_the_timeout_did_not_crash():
    assert answer([*timeouts((0, 2)), *summary({0: -6, 1: -9, 2: -6})]) == ("unknown", [])


def test_an_exception_that_was_only_logged_blames_nobody():
    logged = [f" 2: {line}" for line in traceback(None, "OSError: retrying", OWN_CODE)]
    assert answer([*logged, *logs.nccl_hang(culprit=1)]) == ("absent", [1])
    assert answer([*logged, "srun: error: node-3: task 2: Exited with exit code 1"]) == ("crashed", [2])


def test_a_traceback_without_a_prefix_belongs_to_the_only_rank_that_failed():
    log = [*traceback(None, "ImportError: no flash_attn", OWN_CODE), *summary({3: 1, 0: -15, 1: -15, 2: -15})]
    assert answer(log) == ("crashed", [3])


def test_an_op_that_fails_in_a_clean_up_does_not_hide_the_exception_before_it():
    between = ["[rank2]: ", "[rank2]: During handling of the above exception, another exception occurred:"]
    log = [*traceback(2, "KeyError: 'x'", OWN_CODE), *between, *traceback(2, logs.GLOO_TIMEOUT)]
    assert "raised KeyError" in told(log)["message"]


def test_the_tracebacks_of_a_ctrl_c_show_where_the_ranks_stood():
    loading = (("/job/train.py", 60, "main"), ("/venv/torch/utils/data/dataloader.py", 1243, "_get_data"))
    log = [
        line
        for r in range(4)
        for line in traceback(r, "KeyboardInterrupt", loading if r == 1 else logs.IN_AN_OP)
    ]
    found = told(log)
    assert (found["culprits"], found["cause"], found["confidence"]) == ([1], "data_loading", "inferred")


def test_a_log_without_trouble_is_never_healthy():
    assert answer(["[Gloo] Rank 0 is connected to 3 peer ranks.", "step 1"]) == ("unknown", [])
    assert answer(["done"]) == answer({"today.txt": ["step 1 loss 2.3"]}) == ("unknown", [])
    with pytest.raises(InputError, match=r"notes\.txt: no line is about"):
        read({"notes.txt": ["milk", "eggs"]})


def test_the_world_size_is_checked_and_keeps_an_excerpt_from_naming_by_elimination():
    lines = [line for own in chain().values() for line in own]
    assert answer(lines, world_size=16) == answer(["[c10d] world_size=16", *lines]) == ("unknown", [])
    with pytest.raises(InputError, match="at least 4 ranks"):
        read(lines, world_size=2)
