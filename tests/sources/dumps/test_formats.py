"""Each format version, encoding and back end gives the same answer."""

import json
import pickle

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Frame
from fr_otel.sources.dumps.job import build_job
from fr_otel.sources.dumps.parse import parse_dump
from tests.harness.dumps import answer, as_json, dump, entry, hang, history, job_of


def without(made, *keys):
    entries = [{k: v for k, v in raw.items() if k not in keys} for raw in made["entries"]]
    return {k: v for k, v in {**made, "entries": entries}.items() if k not in keys}


def format_1_4(made):
    old = without(
        {**made, "entries": [{**raw, "seq_id": raw["collective_seq_id"]} for raw in made["entries"]]},
        *("collective_seq_id", "p2p_seq_id", "process_group", "is_p2p", "input_dtypes", "output_dtypes"),
        *("pg_status", "timeout_ms", "comm_lib_version"),
    )
    ids = {raw["process_group"][0]: raw["pg_id"] for raw in made["entries"]} | {"0": 0}
    config = {ids[name]: json.loads(group["ranks"]) for name, group in made["pg_config"].items()}
    return {**old, "version": "1.4", "pg_config": config}


FORMATS = {
    "1.4": format_1_4,
    "2.1": lambda made: {**without(made, "pg_status", "timeout_ms", "comm_lib_version"), "version": "2.1"},
    "2.4": lambda made: {**without(made, "comm_lib_version"), "version": "2.4"},
    "2.9": lambda made: {**without(made, "comm_lib_version"), "version": "2.9", "nccl_version": "2.27"},
    "2.10": lambda made: made,
    "later": lambda made: {
        **made,
        "version": "3.0-rc1",
        "topology": {"nodes": [1]},
        "entries": [{**raw, "splits": [[1, 2]]} for raw in made["entries"]],
    },
    "no version": lambda made: without(made, "version"),
    "no retired": lambda made: without(made, "retired"),
    "no pg_id": lambda made: without(made, "pg_id"),
    "no pg_config": lambda made: without(made, "pg_config"),
}


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("first_id", [0, 9000])
def test_every_format_names_the_absent_rank(version, first_id):
    dumps = {rank: FORMATS[version](made) for rank, made in hang(first_id=first_id).items()}
    assert answer(dumps) == ("absent", [2])


@pytest.mark.parametrize("version", FORMATS)
def test_every_format_keeps_groups_apart(version):
    def made(rank):
        name, members = ("1", (0, 1)) if rank < 2 else ("2", (2, 3))
        tp = {"group": (name, "tp"), "pg_id": 1}
        ops = history(9 if rank < 2 else 4, **tp) + [entry(seq=5, done=False, **tp)] * (rank == 2)
        return FORMATS[version](
            dump(history(2) + ops, {"0": ("default_pg", range(4)), name: ("tp", members)})
        )

    assert answer({rank: made(rank) for rank in range(4)}) == ("absent", [3])


ENCODINGS = {
    **{f"pickle {n}": lambda made, n=n: pickle.dumps(made, n) for n in range(6)},
    "json": as_json,
    "indented": lambda made: json.dumps(json.loads(as_json(made)), indent=2).replace("\n", "\r\n").encode(),
    "utf-8 with a BOM": lambda made: as_json(made).decode().encode("utf-8-sig"),
    "utf-16": lambda made: as_json(made).decode().encode("utf-16"),
    "blank lines": lambda made: b"\n\n " + as_json(made) + b"\n\n",
    "the pickle as JSON": lambda made: json.dumps(made).encode(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("active_only", [False, True])
def test_every_encoding_names_the_absent_rank(encoding, active_only):
    encode = ENCODINGS[encoding]
    dumps = {rank: [parse_dump(encode(made))] for rank, made in hang(active_only=active_only).items()}
    verdict = diagnose(build_job(dumps))
    assert (verdict.culprits, verdict.confidence.value) == ((2,), "certain")


BACKENDS = ("nccl", "ncclx", "nccl2", "nccl-lazy", "gloo", "xccl", "rccl", "hccl", "acme")


@pytest.mark.parametrize(
    "name", [*(f"{backend}:all_reduce" for backend in BACKENDS), "nccl:teleport", "", "all_reduce"]
)
def test_any_back_end_and_any_op_is_accepted(name):
    assert answer(hang(name=name)) == ("absent", [2])


def test_an_op_without_a_name_is_no_mismatch():
    dumps = {rank: dump([entry("nccl:all_reduce" if rank else "", done=False)], 4) for rank in range(4)}
    assert answer(dumps) == ("all_waiting", [])


def test_a_back_end_that_retires_at_issue_is_healthy():
    retired = {"done": False, "retired": True}
    dumps = {rank: dump([entry("mpi:all_reduce", seq, **retired) for seq in (1, 2)], 2) for rank in (0, 1)}
    assert answer(dumps) == ("healthy", [])


@pytest.mark.parametrize("active_only", [False, True])
def test_torch_2_16_counts_pg_status_by_op_and_from_zero(active_only):
    dumps = hang(name="nccl2:all_reduce", active_only=active_only)
    for made in dumps.values():
        made["pg_status"]["0"] = {key: max(-1, value - 1) for key, value in made["pg_status"]["0"].items()}
    assert answer(dumps) == ("absent", [2])


def torchcomms(ops, first_id):
    """One counter for all of a rank's communicators, and the back end in place of the description."""
    entries = [
        entry("ncclx:all_reduce", first_id + index, done, group=(name, "ncclx"), pg_id=0)
        for index, (name, done) in enumerate(ops)
    ]
    groups = {"world": ("ncclx", range(4)), **{n: ("ncclx", (0, 1)) for n, _ in ops if n == "pair"}}
    return {**dump(entries, groups, first_id=first_id), "pg_status": {}}


@pytest.mark.parametrize("first_id", [0, 5000])
def test_the_shared_counter_of_torchcomms_is_not_compared_between_ranks(first_id):
    dumps = {
        rank: torchcomms(
            ([("pair", True)] * (rank < 2) + [("world", True)]) * 4 + [("world", False)] * (rank != 1),
            first_id,
        )
        for rank in range(4)
    }
    assert answer(dumps) == ("absent", [1])


def test_sends_that_took_collective_numbers_before_torch_2_5_do_not_shift_the_ranks():
    def made(rank):
        sends = [entry(f"nccl:send {rank}->0", seq) for seq in range(1, 1 + rank)]
        ops = [entry(seq=rank + n, done=n < 3) for n in range(1, 3 + (rank != 3))]
        return format_1_4(dump(sends + ops, 4))

    assert answer({rank: made(rank) for rank in range(4)}) == ("absent", [3])


def test_frames_give_the_users_line_that_issued_the_stuck_op():
    dumps = hang()
    dumps[0]["entries"][-1]["frames"] = [
        {"name": "c10d::allreduce", "filename": "??", "line": 0},
        {
            "name": "all_reduce",
            "filename": "/env/site-packages/torch/distributed/distributed_c10d.py",
            "line": 9,
        },
        {"name": "sync_loss", "filename": "/job/train.py", "line": 88},
    ]
    job = job_of(dumps)
    verdict = diagnose(job)
    assert verdict.stalls[0].record.site == Frame("sync_loss", "/job/train.py", 88)
    assert " in sync_loss (train.py:88)" in explain(job, verdict).text()


def test_history_keeps_every_record_and_a_diagnosis_only_the_last():
    dumps = {0: dump(history(500), 1)}
    assert [record.seq for record in job_of(dumps, history=True).ranks[0].records] == list(range(1, 501))
    assert 8 <= len(job_of(dumps).ranks[0].records) < 20


def test_a_group_name_used_again_after_destroy_is_another_group():
    def made(rank):
        again = [entry(seq=seq, done=seq < 3, pg_id=1) for seq in range(1, 3 + (rank != 1))]
        return dump(history(50) + again, 4)

    assert answer({rank: made(rank) for rank in range(4)}) == ("absent", [1])
