"""Whose error it is: an op's, one rank's or the whole job's."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.diagnosis.errors import is_from_an_op
from fr_otel.messages.as_json import as_json
from fr_otel.model.health import HealthSignal
from fr_otel.model.record import Frame
from tests.diagnosis.live import BLOCKED, LOADING, PEER_GONE, answer, ended, idle, job, waiting

IN_A_CLIENT = (Frame("read", "/env/site-packages/aiohttp/streams.py", 672), *LOADING)


@pytest.mark.parametrize(
    ("exception", "traceback", "from_an_op"),
    [
        ("SocketTimeoutError: Timeout on reading data from socket", IN_A_CLIENT, False),
        ("aiohttp.client_exceptions.SocketTimeoutError: Timeout on reading", (), False),
        ("ValueError: the hint was NCCL error, gloo/transport or DistBackendError", LOADING, False),
        ("RuntimeError: upload failed: Connection reset by peer", IN_A_CLIENT, False),
        ("RuntimeError: Tensors must be contiguous", BLOCKED, False),
        ("DistBackendError: NCCL error in: a.cpp:1, invalid usage\\nncclInvalidUsage: ", BLOCKED, False),
        ("DistNetworkError: The server socket has failed to listen on any local address", BLOCKED, False),
        ("RuntimeError: Socket Timeout", BLOCKED, True),
        ("RuntimeError: Socket Timeout", (), True),
        (PEER_GONE, LOADING, True),
        ("DistStoreError: anything at all", LOADING, True),
        ("ray.exceptions.RayTaskError(DistBackendError): ray::Actor.step()", LOADING, True),
    ],
)
def test_an_errors_class_and_place_come_before_its_text(exception, traceback, from_an_op):
    assert is_from_an_op(exception, traceback) is from_an_op


def raises(rank, text="ValueError: no column {}"):
    return ended(idle(rank), rank / 100, exit_code=1, exception=text.format(rank), traceback=LOADING)


def test_a_clients_own_timeout_makes_its_rank_the_culprit():
    failed = raises(2, "SocketTimeoutError: Timeout on reading data from socket")
    assert answer(job(waiting(0, 1.0), waiting(1, 1.0), failed, waiting(3, 1.0))) == ("crashed", [2])


@pytest.mark.parametrize(
    "text", ["ValueError: no column {}", "RuntimeError: CUDA error: uncorrectable ECC error"]
)
@pytest.mark.parametrize("count", [2, 3, 4])
def test_ranks_that_raise_the_same_are_not_at_fault_if_none_gets_past_it(count, text):
    cancelled = (ended(idle(rank), 0.5, signal="SIGTERM") for rank in range(count, 4))
    made = job(*(raises(rank, text) for rank in range(count)), *cancelled)
    found = as_json(made, diagnose(made))
    assert (found["verdict"], found["culprits"], found["hosts"]) == ("crashed", [], [])
    assert found["domain"] != "machine"
    assert "culprit" not in found["message"] and text[:20] in found["message"]


def test_a_few_that_raise_what_the_others_got_past_are_all_named():
    assert answer(job(raises(0), raises(1), waiting(2, 1.0), waiting(3, 1.0))) == ("crashed", [0, 1])


def test_another_error_before_the_common_one_is_the_cause():
    assert answer(job(raises(0, "OSError: gone"), raises(1), raises(2), raises(3))) == ("crashed", [0])


def test_a_gpu_that_reports_a_fault_is_the_cause_of_a_common_error():
    ranks = [raises(rank, "RuntimeError: CUDA error: launch failure") for rank in range(4)]
    ranks[2] = replace(ranks[2], health=(HealthSignal("gpu", "GPU 2 has Xid 79"),))
    assert answer(job(*ranks)) == ("crashed", [2])


def test_the_first_to_raise_is_not_certain_while_the_others_may_follow():
    assert diagnose(job(raises(0), idle(1), idle(2), idle(3))).confidence.value == "inferred"
    assert diagnose(job(raises(0), waiting(1, 1.0), idle(2), idle(3))).confidence.value == "certain"


FULL = "OutOfMemoryError: GPU 0 has a total capacity of 80.00 GiB of which 9.00 MiB is free. "
OWN = "Of the allocated memory {} GiB is allocated by PyTorch"


@pytest.mark.parametrize(
    ("text", "crowded"),
    [
        (f"{FULL}Process 7 has 60.00 GiB memory in use. Including all, this process has 19.90 GiB", True),
        (f"{FULL}Process 7 has 500.00 MiB memory in use. Including all, this process has 79.00 GiB", False),
        (f"Tried to allocate 184.00 GiB. {FULL}", True),
        # In a container torch does not know its own pid.
        (f"{FULL}Process 7 has 79.90 GiB memory in use. {OWN.format(70)}", False),
        (
            f"{FULL}Process 7 has 20.00 GiB memory. Process 8 has 59.90 GiB memory. {OWN.format(18)}",
            True,
        ),
        (
            "CUDA out of memory (GPU 0; 40.00 GiB total capacity; 5.00 MiB free; 2.00 GiB reserved in total",
            True,
        ),
        (
            "CUDA out of memory (GPU 0; 40.00 GiB total capacity; 5.00 MiB free; 36.00 GiB reserved in total",
            False,
        ),
    ],
)
def test_a_smaller_batch_is_not_advised_where_it_cannot_help(text, crowded):
    found = cause_in(text)
    assert found.name == "out_of_memory" and ("smaller batch" not in found.advice) is crowded
