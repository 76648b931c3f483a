"""Crashes and hangs as each launcher and library prints them."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from tests.harness import logs
from tests.harness.logs import answer, closing, read, summary, timeout, traceback

FROM_THE_TOP = (("/job/train.py", 99, "<module>"), ("/job/model.py", 12, "build"))
CAUGHT = (("/job/data.py", 51, "fetch"),)
STEPS = [f"step {step} loss 2.3" for step in range(100)]


def told(log):
    job = read(log)
    return as_json(job, diagnose(job))


def each(ranks, lines_of):
    return [line for rank in ranks for line in lines_of(rank)]


def bare(exception, stack=FROM_THE_TOP):
    return traceback(None, exception, stack)


def test_torchruns_closing_lines_give_the_ranks_that_it_ended():
    waits = each((0, 1, 3), timeout)
    found = told([*waits, *closing(1, 2, 3), *summary({0: -6})])
    assert (found["verdict"], found["culprits"], found["hosts"]) == ("absent", [2], ["node-1"])
    assert answer([*timeout(1), *closing(0), *summary({1: -6})]) == ("absent", [0])


def test_closing_lines_give_no_ranks_where_a_rank_has_left_earlier():
    assert answer([*each((2, 3), timeout), *closing(1, 2), *summary({3: -6})]) == ("unknown", [])


def test_deepspeed_ends_the_one_rank_that_did_not_time_out():
    ends = [
        *(f"[INFO] [launch.py:319:sigkill_handler] Killing subprocess {70 + r}" for r in range(4)),
        f"{DEEPSPEED}-6",
    ]
    assert answer([*each((1, 2, 3), timeout), *ends]) == ("absent", [0])
    assert answer([*each((5, 6, 7), timeout), *ends]) == ("unknown", [])
    assert answer([*traceback(2, "ValueError: x"), *ends]) == ("crashed", [2])
    assert answer(ends) == ("crashed", [])


def test_a_timeout_without_a_number_is_a_wait_too():
    old = [line.replace("SeqNum=91, ", "") for line in each((1, 2), lambda r: timeout(r, release=(2, 1)))]
    assert answer([*old, *closing(0, 2), *summary({1: -6})]) == ("absent", [0])


def test_the_failure_of_a_child_that_is_no_python_is_its_parents_own_error():
    error = "subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1."
    assert answer([*bare(error, CAUGHT), *STEPS]) == ("unknown", [])
    assert answer(traceback(1, error)) == ("crashed", [1])


@pytest.mark.parametrize("prefix", ["[default0]:", "[rank0]:"])
def test_a_rank_whose_lines_were_filtered_out_is_not_named(prefix):
    shown = [prefix + line for line in timeout(0)]
    assert answer([*shown, *closing(1), *summary({0: -6})]) == ("unknown", [])


def test_an_error_after_the_timeout_is_not_where_the_rank_waited():
    later = traceback(1, "FileNotFoundError: model.bin", FROM_THE_TOP)
    found = told([*timeout(1), *later, *closing(0), *summary({1: 1})])
    assert found["culprits"] == [0] and "model.py" not in found["message"]


def test_ranks_that_were_aborted_after_a_timeout_are_no_suspects():
    found = told([*timeout(0), *summary(dict.fromkeys(range(4), -6))])
    assert (found["culprits"], found["suspects"], found["waiting"]) == ([], [], [0, 1, 2, 3])


def test_ranks_that_time_out_in_different_ops_have_parted_and_neither_is_named():
    found = told([*timeout(0, 7), *timeout(1, 9, op="BROADCAST", group=(1, "undefined"))])
    assert (found["verdict"], found["culprits"], found["cause"]) == ("unknown", [], "op_mismatch")
    assert "all_reduce #7" in found["message"] and "broadcast #9" in found["message"]


def test_a_timeout_in_the_very_first_collective_points_at_the_set_up():
    assert "NCCL_DEBUG=INFO" in told(each(range(4), lambda rank: timeout(rank, 1)))["advice"]
    assert "NCCL_DEBUG=INFO" not in told(each(range(4), lambda rank: timeout(rank, 2)))["advice"]


def test_a_timeout_that_lacks_its_groups_line_joins_the_default_groups_op():
    assert answer([*timeout(0), *each((1, 2, 3), lambda rank: timeout(rank)[:1])]) == ("all_waiting", [])


def test_a_line_that_is_glued_to_another_ranks_progress_bar_is_not_that_ranks():
    (line,) = timeout(2, release=(2, 1))
    assert told([f"[default0]:Map:  8%|▊  | 7/96[default2]:{line}"])["waiting"] == [2]


def test_a_summary_alone_lists_the_ranks_that_failed_and_blames_none():
    found = told(summary({0: 1, 3: 1})[1:])
    assert (found["culprits"], found["evidence"]["cause"]) == ([], "ranks 0,3 exited with status 1")


def test_the_ranks_that_are_named_by_elimination_are_at_the_end_of_inferred_waits():
    found = told([*each((0, 1, 2), lambda r: timeout(r, group=(r + 1, "tp"), position=0)), *logs.signal(3)])
    assert (found["awaited"], found["evidence"]["waits_for"]) == ([3], [[0, 3], [1, 3], [2, 3]])


def test_one_rank_does_not_wait_for_itself():
    found = told([*timeout(0), *summary({0: -6})])
    assert (found["verdict"], found["world_size"], found["suspects"]) == ("unknown", 2, [1])


@pytest.mark.parametrize(
    "log",
    [
        [
            *each(range(4), lambda rank: traceback(rank, "KeyError: 'lr'")),
            *closing(0, 1, 3),
            *summary({2: 1}),
        ],
        # The launcher ends the others before they get there.
        [*each((1, 6), lambda rank: traceback(rank, "KeyError: 'lr'")), *summary({1: 1})],
        [*traceback(0, "KeyError: 'lr'"), *summary(dict.fromkeys(range(4), 1))],
        [*bare("KeyError: 'lr'") * 4, *closing(0, 1, 3), *summary({2: 1})],
        [*(line for line in bare("KeyError: 'lr'") for _ in range(2)), *closing(0), *summary({1: 1})],
        [*each(range(2), lambda r: [f"[default{r}]:{x}" for x in bare("KeyError: 'lr'")]), *summary({1: 1})],
        [f"(Trainer pid=7) {x}" for x in traceback(3, "KeyError: 'lr' [repeated 7x across cluster]")],
    ],
)
def test_an_error_of_several_ranks_blames_none(log):
    found = told(log)
    assert (found["verdict"], found["culprits"], found["hosts"]) == ("crashed", [], [])
    assert found["cause"] == "exception" and "KeyError: 'lr'" in found["evidence"]["cause"]


def test_an_exit_with_no_traceback_is_inferred_and_its_last_words_are_quoted():
    found = told(["fastattn: fatal error: no kernel for this GPU", *closing(0), *summary({1: 3})])
    assert (found["culprits"], found["confidence"]) == ([1], "inferred")
    assert "no kernel for this GPU" in found["message"]
    assert answer(summary({1: 3, 0: 3})) == ("crashed", [])


RAY = [
    *bare(
        "ray.exceptions.RayTaskError(ValueError): ray::Driver.run() (pid=40, ip=10.0.0.2, actor_id=1)", CAUGHT
    ),
    '  File "/job/drive.py", line 8, in run',
    "ray.exceptions.RayTaskError(ValueError): \x1b[36mray::Actor.update()\x1b[39m (pid=41, ip=10.0.0.3)",
    '  File "/job/actor.py", line 70, in update',
    "    check(batch)",
    "ValueError: no rewards",
]
RICH = [
    "╭──────── Traceback (most recent call last) ────────╮",
    "│ /job/train.py:99 in <module>                      │",
    "│ ❱ 99 │ main()                                     │",
    "╰───────────────────────────────────────────────────╯",
    "ValueError: no rewards",
]
DEEPSPEED = (
    "[ERROR] [launch.py:325:sigkill_handler] ['python', 'a.py', '--local_rank=3'] exits with return code = "
)
PARENT = "subprocess.CalledProcessError: Command '['python', 'a.py']' "


@pytest.mark.parametrize(
    ("log", "cause", "words"),
    [
        ([f"{DEEPSPEED}1"], "unknown", "exited with status 1"),
        (["malloc(): corrupted top size", f"{DEEPSPEED}-6"], "unknown", "corrupted top size"),
        (["api: [ERROR] failed (exitcode: -9) for the binary at"], "unknown", "SIGKILL"),
        (["  what():  HIP error: invalid device function"], "exception", "HIP error"),
        ([f"{DEEPSPEED}-7"], "unknown", "/dev/shm"),
        ([*bare("ValueError: x", CAUGHT), f"{DEEPSPEED}1"], "exception", "ValueError: x"),
        (bare(f"{PARENT}died with <Signals.SIGKILL: 9>."), "unknown", "dmesg"),
        (
            [*bare("ValueError: x"), *bare(f"{PARENT}returned non-zero exit status 1.")],
            "exception",
            "ValueError",
        ),
        (["job.sh: line 9:  4410 Segmentation fault      (core dumped) python a.py"], "unknown", "SIGSEGV"),
        (RAY, "exception", "Actor.update (pid=41, ip=10.0.0.3) raised ValueError: no rewards, at update"),
        (bare("ray.exceptions.ActorDiedError: The actor died unexpectedly before"), "unknown", "Ray's logs"),
        (
            bare("ray.exceptions.OutOfMemoryError: due to the node running low on memory."),
            "out_of_memory",
            "host",
        ),
        (RICH, "exception", "no rewards, at <module> (train.py:99)"),
        (bare("_queue.Empty"), "exception", "_queue.Empty"),
        ([f"job-7f3a || {line}" for line in bare("ValueError: x")], "exception", "at build (model.py:12)"),
        (["Process SpawnProcess-2:", *bare("ValueError: x", CAUGHT)], "exception", "ValueError: x"),
        (["terminate called after throwing", "  what():  std::bad_alloc of 4"], "out_of_memory", "bad_alloc"),
        (
            bare("torch.distributed.DistNetworkError: The server socket has failed to listen on any"),
            "exception",
            "MASTER_PORT",
        ),
        (
            [
                *bare("torch.distributed.DistBackendError: NCCL error in: a.cpp:1, invalid usage"),
                "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
                "Last error:",
                "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
            ],
            "exception",
            "set_device",
        ),
    ],
)
def test_a_failure_with_no_rank_on_its_lines_is_a_crash_without_a_culprit(log, cause, words):
    found = told(log)
    assert (found["verdict"], found["culprits"], found["cause"]) == ("crashed", [], cause)
    assert words in found["message"]


def test_a_traceback_that_the_job_outlived_is_no_crash():
    assert answer([*bare("OSError: retrying"), *STEPS]) == ("unknown", [])
    found = told([*STEPS, *bare("OSError: retrying", CAUGHT)])
    assert found["verdict"] == "unknown" and "may only have been logged" in found["message"]


@pytest.mark.parametrize(
    ("number", "name"), [("1", "SIGHUP"), ("15", "SIGTERM"), ("Signals.SIGINT", "SIGINT")]
)
def test_a_signal_to_torchrun_is_named_and_blames_nobody(number, name):
    log = [f"W0312 06:24:31.0 6095 api.py:719] Received {number} death signal, shutting down workers"]
    found = told([*log, *traceback(1, "OSError: [Errno 5] Input/output error")])
    assert (found["verdict"], found["culprits"]) == ("unknown", []) and f"got {name}" in found["message"]
    assert answer([*logs.crash(2), *log]) == ("crashed", [2])


def test_the_old_store_barrier_names_the_rest_only_if_all_that_came_have_said_so():
    def waited(rank, came=3):
        return bare(
            f"RuntimeError: Timed out initializing process group in store based barrier on rank: {rank}, "
            f"for key: store_based_barrier_key:1 (world_size=4, worker_count={came}, timeout=0:30:00)"
        )

    assert answer(each((0, 1, 3), waited)) == ("absent", [2])
    assert answer(each((0, 1), waited)) == answer(waited(0, came=5)) == ("crashed", [])
    assert "3 processes joined where 4 were due" in told(waited(1))["message"]


def test_a_files_name_gives_a_rank_only_where_no_line_speaks_against_it():
    error = bare("ValueError: x")
    assert answer({"rank3.log": error, "rank2.log": bare(logs.GLOO_CLOSED)}) == ("crashed", [3])
    assert answer({"lora_rank8.log": error}) == answer({"rank16/train.log": error}) == ("crashed", [])
    assert answer({"rank0.log": [*error, *closing(0), *summary({1: 1})]}) == ("crashed", [1])
    old = [
        *each((0, 1, 3), lambda rank: timeout(rank, release=(2, 1))),
        *timeout(2, op="GATHER", release=(2, 1)),
    ]
    assert answer({"rank1.log": old}) == ("mismatch", [2])


def dumped(pid, *frames):
    return [
        f"Process {pid}: python train.py",
        "Python v3.12.3 (/env/bin/python3.12)",
        f'Thread {pid + 900} (idle): "Thread-1"',
        "    wait (threading.py:359)",
        f'Thread {pid} (active+gil): "MainThread"',
        "    sem_wait (libc.so.6)",
        *(f"    {frame}" for frame in frames),
    ]


def test_py_spys_text_is_read_as_stacks_without_the_launcher_and_the_workers():
    waits = ("all_reduce (torch/distributed/distributed_c10d.py:2900)", "<module> (train.py:80)")
    loads = (
        "select (selectors.py:415)",
        "_get_data (torch/utils/data/dataloader.py:1243)",
        "<module> (train.py:75)",
    )
    log = [
        *dumped(70, "main (torch/distributed/run.py:892)"),
        *each((74, 71, 73), lambda pid: dumped(pid, *waits)),
        *dumped(72, *loads),
        *dumped(75, "_worker_loop (torch/utils/data/_utils/worker.py:349)", "<module> (train.py:75)"),
    ]
    found = told(log)
    assert (found["culprits"], found["cause"], found["world_size"]) == ([1], "data_loading", 4)
    assert "pid 72" in found["message"] and "in the order of their pids" in found["message"]


def test_an_op_ends_at_the_time_of_its_line_with_the_fraction():
    (record,) = read(timeout(0)).ranks[0].records
    assert (record.start_ns / 1e9 + record.age_s) % 1 == pytest.approx(0.638026, abs=1e-5)
