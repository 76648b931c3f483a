"""Verdicts from stacks alone."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.history import Branch, BranchKind
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Block, BlockKind, GroupView, Job, Limits, RankSnapshot, RankState, Source
from fr_otel.sources.stacks.waits import with_waits

C10D = "/env/torch/distributed/distributed_c10d.py"
GUARDED = Frame("main", "/job/train.py", 91)
ON_RANK_0 = Branch(BranchKind.IF, GUARDED._replace(line=90), "if rank == 0:", 91, 91, number=0)
ON_A_GROUP = Frame("main", "/job/train.py", 60)
STACKS = {
    "R": (Frame("all_reduce", C10D, 3000), Frame("main", "/job/train.py", 80)),
    "B": (Frame("barrier", C10D, 4000), Frame("main", "/job/train.py", 99)),
    "V": (Frame("recv", C10D, 2000), Frame("main", "/job/train.py", 70)),
    "G": (Frame("gather", C10D, 3500), GUARDED),
    "D": (Frame("_sync_buffers", "/env/torch/nn/parallel/distributed.py", 2363), GUARDED),
    "T": (Frame("all_gather", C10D, 3200), ON_A_GROUP),
    "M": (Frame("all_gather", C10D, 3200), Frame("gather", "/env/site-packages/tp/ops.py", 9), GUARDED),
    "K": (Frame("acquire", "/env/site-packages/filelock/_api.py", 9), Frame("main", "/job/train.py", 97)),
    "L": (
        Frame("_get_data", "/env/torch/utils/data/dataloader.py", 1243),
        Frame("main", "/job/train.py", 75),
    ),
    # The user's own lines, which on a GPU may wait for an op.
    "I": (Frame("main", "/job/train.py", 85),),
    "O": (Frame("augment", "/job/train.py", 20), Frame("main", "/job/train.py", 76)),
}


def job(letters, backend):
    """A letter for each rank: a small one has moved between the looks, and `.` is on another node."""
    ranks = [
        RankSnapshot(
            rank,
            RankState.RUNNING,
            groups=(GroupView("0", backend=backend),),
            stack=STACKS[letter.upper()],
            stack_unchanged_s=3.0 * letter.isupper(),
            branches=(ON_RANK_0,) * (letter in "GD"),
            blocks=(Block(BlockKind.SUBGROUP, ON_A_GROUP, 60, 60),) * (letter == "T"),
        )
        for rank, letter in enumerate(letters)
        if letter != "."
    ]
    limits = Limits(stall_s=1.5, init_s=1.5)
    return with_waits(
        Job(tuple(ranks), len(letters), limits=limits, partial="." in letters, source=Source.STACKS)
    )


@pytest.mark.parametrize(
    ("letters", "backend", "kind", "culprits", "cause"),
    [
        ("RRLR", "gloo", "absent", (2,), "data_loading"),
        ("RO", "gloo", "absent", (1,), "unknown"),
        ("RVVO", "gloo", "absent", (3,), "unknown"),
        ("IIOI", "nccl", "absent", (2,), "unknown"),
        ("IRLO", "nccl", "absent", (2,), "data_loading"),
        ("IIL.", "nccl", "absent", (2,), "data_loading"),
        ("RRRB", "gloo", "mismatch", (3,), "op_mismatch"),
        ("GOOO", "gloo", "mismatch", (0,), "lone_call"),
        ("DBB", "gloo", "mismatch", (0,), "lone_call"),
        ("KKBK", "gloo", "absent", (2,), "lock"),
        ("OBB", "gloo", "absent", (0,), "unknown"),
        ("TRRR", "gloo", "unknown", (), "unknown"),
        ("MRRR", "gloo", "unknown", (), "unknown"),
        ("RRRR", "gloo", "unknown", (), "unknown"),
        ("LLLL", "gloo", "unknown", (), "data_loading"),
        ("IIOI", "gloo", "unknown", (), "unknown"),
        ("RROO", "gloo", "unknown", (), "unknown"),
        ("ROOO", "gloo", "unknown", (), "unknown"),
        ("RRRV", "gloo", "unknown", (), "unknown"),
        ("RRB.", "gloo", "unknown", (), "unknown"),
        ("RRI.", "nccl", "unknown", (), "unknown"),
        ("rrLr", "gloo", "unknown", (), "unknown"),
        ("iiLi", "nccl", "unknown", (), "unknown"),
    ],
)
def test_stacks_name_a_rank_only_where_they_single_one_out(letters, backend, kind, culprits, cause):
    made = job(letters, backend)
    verdict = diagnose(made)
    assert (verdict.kind.value, verdict.culprits, verdict.cause.name) == (kind, culprits, cause)
    assert verdict.confidence.value == "inferred"
    assert explain(made, verdict).title == ("STALL" if verdict.waiting or culprits else "UNKNOWN")


def test_a_call_under_a_test_of_the_rank_is_no_fault_while_the_others_move():
    assert diagnose(job("Gooo", "gloo")).awaited == (1, 2, 3) and not diagnose(job("Gooo", "gloo")).alarming


def test_the_judge_tells_a_rank_that_moves_from_one_that_is_still():
    moving, still = diagnose(job("oBB", "gloo")), diagnose(job("OBB", "gloo"))
    assert (moving.kind.value, moving.culprits, moving.awaited, moving.activity) == (
        "paused",
        (),
        (0,),
        "moving",
    )
    assert (still.awaited, still.activity, still.proof, still.waits_for) == (
        (0,),
        "still",
        None,
        ((1, 0), (2, 0)),
    )
