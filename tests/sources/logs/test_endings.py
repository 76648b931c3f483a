"""Logs of jobs that a scheduler ended, or whose failure names no rank."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.sources.logs.reader import add_logs
from tests.diagnosis import live
from tests.harness import logs
from tests.harness.logs import GLOO_CLOSED, answer, read, summary, timeout, traceback

OWN_CODE = (("/job/train.py", 60, "main"),)
WATCHDOG = "Process group watchdog thread terminated with exception: CUDA error: an illegal memory access"


def told(log):
    job = read(log)
    return as_json(job, diagnose(job))


def stop(why, at="06:30:00"):
    due = f" DUE TO {why}" if why else ""
    return f"slurmstepd: error: *** STEP 42.0 ON node-1 CANCELLED AT 2026-03-12T{at}{due} ***"


@pytest.mark.parametrize("why", ["TIME LIMIT", "PREEMPTION", ""])
@pytest.mark.parametrize(
    "teardown",
    [
        summary({2: -9, 0: -15}, at="06:30:30"),
        traceback(1, "OSError: [Errno 9] Bad file descriptor", OWN_CODE),
        [
            " 1: [rank1]: saving",
            "srun: error: node-1: task 0: Terminated",
            "srun: error: node-1: task 1: Killed",
        ],
    ],
)
def test_what_follows_the_schedulers_stop_blames_nobody(why, teardown):
    found = told([stop(why), *teardown])
    assert (found["verdict"], found["culprits"]) == ("unknown", [])
    assert "the scheduler ended the job" in found["message"] and why.lower() in found["message"]


def test_what_came_before_the_stop_still_counts():
    assert answer([*logs.crash(2), stop("")]) == ("crashed", [2])
    assert answer([*logs.nccl_hang(1), stop("TIME LIMIT")]) == ("absent", [1])
    assert answer({"a.log": [stop("TIME LIMIT")], "b.log": summary({9: -9, 8: -15})}) == ("unknown", [])


@pytest.mark.parametrize("start", [0, 1])
def test_a_requeued_job_is_a_new_attempt_with_or_without_a_launchers_line(start):
    first = [*traceback(3, "ValueError: x", OWN_CODE), stop("JOB REQUEUE", "05:00:00")]
    assert answer([*first, *logs.nccl_hang(1)[start:]]) == ("absent", [1])


def test_a_failure_that_a_restart_followed_says_so():
    assert "may have gone on" in told([*logs.crash(2), logs.LAUNCH, "done"])["message"]
    assert "may have gone on" not in told(logs.crash(2))["message"]


def test_the_files_of_two_slurm_jobs_are_not_mixed():
    found = told({"slurm-99.out": logs.crash(2), "slurm-100.out": logs.nccl_hang(1)})
    assert found["culprits"] == [1] and "left out: slurm-99.out" in found["message"]


def test_a_task_may_be_a_launcher_unless_something_shows_that_it_is_a_rank():
    killed = [*traceback(0, GLOO_CLOSED), "srun: error: node-2: task 1: Out Of Memory"]
    found = told(killed)
    assert (found["verdict"], found["culprits"], found["cause"]) == ("crashed", [], "out_of_memory")
    assert "node-2" in found["message"]
    assert answer([*killed, "srun: error: node-2: tasks 2-3: Terminated"]) == ("crashed", [1])


def test_a_checkpoints_failure_belongs_to_the_rank_that_it_names():
    relayed = "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([3])"
    begin, *rest = traceback(None, "OSError: [Errno 28] No space left on device", OWN_CODE)
    own = [*traceback(None, relayed), f"{begin} (RANK 3)", *rest]
    log = [f"[rank{rank}]: {line}" for rank in range(4) for line in own]
    found = told([*log, *summary(dict.fromkeys(range(4), 1))])
    assert (found["culprits"], found["cause"]) == ([3], "storage")
    assert "before it" not in found["message"]


@pytest.mark.parametrize(
    ("log", "culprits", "cause", "words"),
    [
        ([f"  what():  [PG ID 0 PG GUID 0(default_pg) Rank 2] {WATCHDOG}"], [2], "cuda_error", "illegal"),
        ([f"  what():  [PG ID 2 PG GUID 7 Rank 1] {WATCHDOG}"], [], "cuda_error", "illegal memory"),
        (["[rank: 1] Child process with PID 77 terminated with code -9. Forcefully"], [1], "unknown", "KILL"),
        (
            ["mpirun noticed that process rank 5 with PID 0 on node n2 exited on signal 11"],
            [5],
            "unknown",
            "n2",
        ),
        (
            ["[ERROR] ['python', 't.py', '--local_rank=7'] exits with return code = -9"],
            [],
            "unknown",
            "dmesg",
        ),
        (logs.failed(-9, 2), [], "unknown", "local rank 2"),
        (["srun: error: Node failure on node-7", stop("NODE FAILURE")], [], "node_lost", "node-7"),
        (
            traceback(
                None, "torch.distributed.DistStoreError: Timed out after 9 seconds. 4/8 clients joined."
            ),
            [],
            "unknown",
            "4 processes joined where 8 were due",
        ),
        (traceback(None, GLOO_CLOSED), [], "unknown", "Connection closed"),
        (
            [
                f"(VllmWorker rank=2 pid=81) ERROR 03-12 06:24:09 [executor.py:470] {line}"
                for line in traceback(None, "torch.OutOfMemoryError: CUDA out of memory.", OWN_CODE)
            ],
            [],
            "out_of_memory",
            "CUDA out of memory",
        ),
        (
            traceback(1, "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running"),
            [],
            "op_mismatch",
            "Detected mismatch",
        ),
        (
            logs.crash(2, "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error."),
            [2],
            "out_of_memory",
            "/dev/shm",
        ),
        (
            [line for rank in range(3) for line in traceback(rank, f"KeyError: 'shard{rank}'", OWN_CODE)],
            [],
            "exception",
            "ranks 0-2 failed in the same way",
        ),
    ],
)
def test_a_crash_is_told_as_far_as_the_log_shows_it(log, culprits, cause, words):
    found = told(log)
    assert (found["verdict"], found["culprits"], found["cause"]) == ("crashed", culprits, cause)
    assert words in found["message"]


def test_timeouts_and_a_stuck_watchdog_are_told_though_they_name_no_rank():
    twice = [*timeout(0, 5, release=(2, 1)), *timeout(0, 9, release=(2, 1))]
    assert "do not say on which ranks" in told(twice)["message"]
    stuck = "[rank1]:[E312 06:24:09.1 ProcessGroupNCCL.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 s"
    found = told([stuck])
    assert found["culprits"] == [] and "ranks that only wait" in found["message"]


@pytest.mark.parametrize("log", [logs.nccl_hang(1), traceback(None, GLOO_CLOSED), logs.failed(-9, 2)])
def test_records_without_trouble_do_not_hide_the_trouble_in_a_log(log):
    calm = live.job(*map(live.idle, range(4)))
    assert not diagnose(calm).alarming
    assert diagnose(add_logs(calm, logs.streams({"job.out": log}))).alarming


def test_a_traceback_that_was_caught_is_no_crash_if_the_rank_times_out_later():
    caught = traceback(1, "OSError: image file is truncated", (("/job/data.py", 51, "__getitem__"),))
    assert answer([*caught, *(line for rank in range(4) for line in timeout(rank))]) == ("all_waiting", [])


def test_a_monitored_barrier_names_the_late_rank_without_torchs_prefix():
    error = "RuntimeError: [Rank 0]: Rank 2 failed to pass monitoredBarrier in 1800000 ms"
    assert answer(traceback(None, error)) == ("absent", [2])


def test_the_cause_may_be_in_an_earlier_exception_of_a_chain():
    killed = "RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error."
    log = [
        *traceback(2, killed, OWN_CODE),
        "[rank2]: The above exception was the direct cause of the following exception:",
        *traceback(2, "RuntimeError: DataLoader worker (pid(s) 5) exited unexpectedly", OWN_CODE),
    ]
    assert "/dev/shm" in told(log)["advice"]


@pytest.mark.parametrize(("count", "cause"), [(0, "unknown"), (290, "op_mismatch")])
def test_a_count_of_no_parameters_only_follows_from_the_aborted_op(count, cause):
    error = f"RuntimeError: DDP expects same model, but rank 0 has inconsistent {count} "
    assert told([*timeout(1, 1), *traceback(1, f"{error}params.")])["cause"] == cause


def test_nccls_warning_gives_the_cause_of_a_network_error():
    warning = "n1:31:33 [0] NCCL WARN NET/IB : Got completion from peer 10.1.0.3 with status=12 opcode=1"
    found = told(
        [warning, *traceback(0, "torch.distributed.DistBackendError: NCCL error: remote process exited")]
    )
    assert (found["cause"], found["culprits"]) == ("link", [])


def test_a_culprits_host_is_that_of_its_slurm_task():
    log = [
        f"1: {line}" for line in traceback(5, "RuntimeError: CUDA error: uncorrectable ECC error", OWN_CODE)
    ]
    assert told([*log, "srun: error: node-42: task 1: Exited with exit code 1"])["hosts"] == ["node-42"]


def test_slurms_word_on_memory_is_the_cause_of_a_kill():
    event = "slurmstepd: error: Detected 1 oom_kill event in StepId=7712.batch."
    assert told([*summary({5: -9}), event])["cause"] == "out_of_memory"
    assert "dmesg" in told(summary({5: -9}))["advice"]
    assert "PYTHONFAULTHANDLER" in told([*summary({5: -11}), event])["advice"]


def test_an_abort_before_the_schedulers_stop_is_not_put_down_to_the_scheduler():
    error = (
        "[rank6]:[E312 06:24:09.3 ProcessGroupNCCL.cpp:542] [Rank 6] Collective WorkNCCL(SeqNum=881, "
        "OpType=ALLREDUCE, Timeout(ms)=1800000) raised the following async exception: NCCL error: remote "
        "process exited or there was a network error"
    )
    assert answer([error, *summary({6: -6}), stop("")]) == ("crashed", [])
    assert "before any rank" not in told([*summary({6: -6}), stop("")])["message"]


def test_a_later_slurm_job_without_trouble_is_mentioned():
    found = told({"slurm-1.out": logs.crash(2), "slurm-2.out": ["step 1"]})
    assert found["culprits"] == [2] and "later jobs show no trouble: slurm-2.out" in found["message"]
