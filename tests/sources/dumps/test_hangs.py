"""Kinds of hang, and their harmless look-alikes, as NCCL and gloo write them into dumps."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from tests.harness.dumps import answer, dump, entry, hang, history, job_of

TP = {"1": ("tp", (0, 1)), "2": ("tp", (2, 3))}
DP = {"3": ("dp", (0, 2)), "4": ("dp", (1, 3))}


def own(rank, *tables, size=4):
    groups = {name: group for table in tables for name, group in table.items() if rank in group[1]}
    return {"0": ("default_pg", range(size)), **groups}


def last_op(last, size=4):
    """Five good ops, then what `last(rank)` returns."""
    return {rank: dump([*history(5), *last(rank)], size) for rank in range(size)}


@pytest.mark.parametrize("culprit", range(4))
@pytest.mark.parametrize("options", [{}, {"active_only": True}, {"first_id": 70_000}])
def test_the_rank_that_never_entered_is_named(culprit, options):
    assert answer(hang(culprit=culprit, **options)) == ("absent", [culprit])


def test_several_absent_ranks_are_all_named_even_as_the_majority():
    assert answer(last_op(lambda rank: [entry(seq=6, done=False)] * (rank == 1))) == ("absent", [0, 2, 3])


def test_a_rank_that_issued_nothing_at_all_is_absent_from_the_first_op():
    dumps = {rank: dump([entry(done=False)], 4) for rank in range(3)}
    dumps[3] = {"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []}
    assert answer(dumps) == ("absent", [3])


def test_a_rank_whose_recorder_was_off_is_never_blamed_for_certain():
    dumps = hang(culprit=2)
    dumps[1] = {"version": "2.10", "pg_config": {}, "pg_status": {}}
    assert answer(dumps) == ("absent", [2])
    dumps[2] = dumps[0]
    assert diagnose(job_of(dumps)).confidence.value == "inferred"


def test_how_far_each_cpu_ran_ahead_is_no_evidence():
    dumps = last_op(lambda rank: [entry(seq=6 + n, done=False) for n in range(1 + 3 * rank)])
    assert answer(dumps) == ("all_waiting", [])


def test_a_chain_over_groups_ends_at_the_rank_that_waits_for_nobody():
    waits_in = {0: ("3", "dp"), 1: ("4", "dp"), 2: ("2", "tp")}
    dumps = {
        rank: dump(
            history(3) + ([entry(done=False, group=waits_in[rank])] if rank in waits_in else []),
            own(rank, TP, DP),
        )
        for rank in range(4)
    }
    verdict = diagnose(job_of(dumps))
    assert (verdict.culprits, verdict.waits_for) == ((3,), ((0, 2), (1, 3), (2, 3)))


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_groups_used_in_opposite_order_are_a_deadlock(runs_ahead):
    groups = {"0": ("default_pg", (0, 1)), "1": ("a", (0, 1)), "2": ("b", (0, 1))}
    ops = [entry(done=False, group=("1", "a")), entry(done=False, group=("2", "b"))]
    dumps = {
        rank: dump(history(2) + order[: 1 + runs_ahead], groups)
        for rank, order in enumerate((ops, ops[::-1]))
    }
    assert answer(dumps) == ("deadlock", [])


@pytest.mark.parametrize(
    ("odd", "aspect"),
    [
        ({"name": "nccl:broadcast"}, "op"),
        ({"sizes": ((9,),)}, "size"),
        ({"input_dtypes": ["Half"], "output_dtypes": ["Half"]}, "dtype"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 3])
def test_the_minority_of_a_mismatch_is_named(odd, aspect, culprit):
    verdict = diagnose(job_of(last_op(lambda r: [entry(seq=6, done=False, **(odd if r == culprit else {}))])))
    assert (verdict.culprits, verdict.mismatch.differs_in) == ((culprit,), aspect)


def test_a_tie_names_nobody_and_shows_both_sides():
    verdict = diagnose(job_of(last_op(lambda rank: [entry(seq=6, done=False, sizes=((8 + rank // 2,),))])))
    assert (verdict.kind.value, verdict.culprits) == ("mismatch", ())
    assert [side.ranks for side in verdict.mismatch.sides] == [(0, 1), (2, 3)]


def test_a_mismatch_that_the_others_completed_is_found_before_the_op_they_hang_in():
    def last(rank):
        if rank == 1:
            return [entry(seq=6, done=False, sizes=((99,),))]
        return [entry(seq=6), entry(seq=7, done=False)]

    assert answer(last_op(last)) == ("mismatch", [1])


def test_an_old_harmless_difference_does_not_hide_the_absent_rank():
    dumps = hang(culprit=2)
    dumps[0]["entries"][2].update(input_sizes=[[3]], output_sizes=[[3]])
    assert answer(dumps) == ("absent", [2])


LEGAL = {
    "all_to_all": lambda rank: ("nccl:all_to_all", [[10 + rank]], [[13 - rank]]),
    "same elements in other shapes": lambda rank: ("nccl:all_reduce", *[[[2, 4] if rank else [8]]] * 2),
    "gather": lambda rank: ("nccl:gather", [[8]], [] if rank else [[8]] * 4),
    "gather, stacked": lambda rank: ("nccl:gather", [[8]], [[0]] if rank else [[4, 8]]),
    "scatter": lambda rank: ("nccl:scatter", [] if rank else [[8]] * 4, [[8]]),
    "scatter, first tensor only": lambda rank: ("nccl:scatter", [[8]], [[0]] if rank else [[8]]),
    "uneven all_gather": lambda rank: ("nccl:all_gather", [[1 + rank]], [[1], [2], [3], [4]]),
    "uneven reduce_scatter": lambda rank: ("nccl:reduce_scatter", [[1], [2], [3], [4]], [[1 + rank]]),
    "all_gather_v": lambda rank: ("nccl:all_gather_v", [[1 + rank]], [[10]]),
    "two spellings": lambda rank: ("nccl:all_gather" if rank else "nccl:_all_gather_base", [[8]], [[32]]),
    "unknown op": lambda rank: ("nccl:shuffle", [[1 + rank]], [[1]]),
}


@pytest.mark.parametrize("kind", LEGAL)
def test_legal_differences_are_no_mismatch(kind):
    def last(rank):
        name, inputs, outputs = LEGAL[kind](rank)
        dtypes = {"input_dtypes": ["Float"] * len(inputs), "output_dtypes": ["Float"] * len(outputs)}
        return [entry(name, 6, False, input_sizes=inputs, output_sizes=outputs, **dtypes)]

    assert answer(last_op(last)) == ("all_waiting", [])


def test_a_root_that_finished_its_broadcast_is_not_blamed_for_the_absent_rank():
    dumps = last_op(lambda rank: [entry("nccl:broadcast", 6, done=rank == 0)] * (rank != 3))
    assert answer(dumps) == ("absent", [3])


@pytest.mark.parametrize("state", ["scheduled", "started"])
@pytest.mark.parametrize("before", [0, 5])
def test_an_op_that_timed_out_and_was_retired_still_counts_as_unfinished(state, before):
    stuck = entry(seq=before + 1, done=False, retired=True, state=state)
    dumps = {rank: dump(history(before) + [stuck] * (rank != 1), 4) for rank in range(4)}
    assert answer(dumps) == ("absent", [1])


def test_an_op_that_is_complete_but_not_yet_retired_is_finished():
    assert answer(last_op(lambda rank: [entry(seq=6, retired=False)])) == ("healthy", [])


@pytest.mark.parametrize("options", [{}, {"active_only": True}])
def test_dumps_with_nothing_open_are_healthy(options):
    assert answer({rank: dump(history(5), 4, **options) for rank in range(4)}) == ("healthy", [])


def test_a_running_job_dumped_at_different_moments_is_healthy():
    assert answer({rank: dump(history(5 + 3 * rank), 4) for rank in range(4)}) == ("healthy", [])


def test_a_running_job_dumped_in_mid_op_blames_nobody():
    dumps = {
        rank: dump([*history(5 + 3 * rank), entry(seq=6 + 3 * rank, done=False)], 4) for rank in range(4)
    }
    assert answer(dumps)[1] == []


def test_dumps_without_entries_are_read_by_their_counters():
    dumps = {rank: {k: v for k, v in made.items() if k != "entries"} for rank, made in hang().items()}
    verdict = diagnose(job_of(dumps))
    assert (verdict.kind.value, verdict.culprits, verdict.confidence.value) == ("absent", (2,), "inferred")


def test_under_blocking_wait_only_the_last_op_is_open():
    dumps = {
        rank: dump([entry(seq=seq, done=False) for seq in range(1, 6 + (rank != 2))], 4) for rank in range(4)
    }
    for made in dumps.values():
        made["pg_status"]["0"]["last_enqueued_collective"] = -1
    assert answer(dumps)[1] == [2]


def test_a_missing_file_is_not_blamed_when_another_rank_is_seen_to_be_behind():
    dumps = hang(culprit=2)
    del dumps[0]
    verdict = diagnose(job_of(dumps))
    assert (verdict.culprits, verdict.missing) == ((2,), (0,))


def test_a_node_that_left_no_files_is_named_as_inferred():
    verdict = diagnose(job_of({rank: made for rank, made in hang(8, culprit=7).items() if rank < 6}))
    assert (verdict.kind.value, verdict.culprits, verdict.confidence.value) == (
        "unresponsive",
        (6, 7),
        "inferred",
    )


def test_a_few_files_of_a_large_job_name_nobody():
    assert answer({rank: made for rank, made in hang(16, culprit=9).items() if rank < 2}) == ("unknown", [])


def test_of_two_missing_ranks_the_one_that_every_stuck_op_needs_is_named():
    """Rank 1 is missing from the large op only, and may be waiting for rank 3 as rank 2 is."""
    groups = {"2": ("tp", (2, 3))}
    dumps = {rank: dump([*history(2), entry(seq=3, done=False)], 8) for rank in (0, 4, 5, 6, 7)}
    dumps[2] = dump([*history(2), entry(done=False, group=("2", "tp"))], own(2, groups, size=8))
    assert answer(dumps) == ("unresponsive", [3])


def test_sibling_groups_that_share_a_name_are_kept_apart():
    def made(rank):
        members = (0, 1) if rank < 2 else (2, 3)
        ops = history(9 if rank < 2 else 4, group=("1", "tp"))
        stuck = [entry(seq=5, done=False, group=("1", "tp"))] * (rank == 2)
        return dump(ops + stuck, {"0": ("default_pg", range(4)), "1": ("tp", members)})

    assert answer({rank: made(rank) for rank in range(4)}) == ("absent", [3])


def test_a_group_is_matched_by_its_name_and_not_by_its_id():
    def made(rank):
        ops = history(4, group=("7", "ep"), pg_id=1 + rank)
        stuck = [entry(seq=5, done=False, group=("7", "ep"), pg_id=1 + rank)] * (rank != 1)
        return dump(ops + stuck, {"0": ("default_pg", range(3)), "7": ("ep", range(3))})

    assert answer({rank: made(rank) for rank in range(3)}) == ("absent", [1])


def test_a_group_that_has_left_a_ranks_ring_does_not_make_it_a_culprit():
    """Rank 1 is behind in the default group only because it waits for rank 0 in another."""
    groups = own(0, TP)
    dumps = {rank: dump([*history(3), entry(seq=4, done=False)], 4) for rank in (2, 3)}
    busy = history(20, group=("1", "tp"))
    dumps[0] = dump(busy, groups, first_id=9000)
    dumps[1] = dump([*busy, entry(seq=21, done=False, group=("1", "tp"))], groups, first_id=9000)
    assert answer(dumps) == ("absent", [0])


@pytest.mark.parametrize("active_only", [False, True])
@pytest.mark.parametrize("ahead", [0, 4])
def test_a_view_frozen_by_a_gpu_error_does_not_make_its_peer_a_culprit(active_only, ahead):
    """Rank 2 lists as open what rank 3 has finished; rank 3 waits for it in the default group."""
    tp = {"group": ("2", "tp"), "pg_id": 1}
    stuck = entry(seq=4, done=False)
    dumps = {rank: dump([*history(3), stuck], 4, active_only=active_only) for rank in (0, 1)}
    frozen = [entry(seq=seq, done=seq < 5, **tp) for seq in range(1, 8)]
    dumps[2] = dump(history(3) + frozen, own(2, TP), active_only=active_only)
    queued = [entry(seq=8 + n, done=False, **tp) for n in range(ahead)]
    dumps[3] = dump([*history(3), *history(7, **tp), stuck, *queued], own(3, TP), active_only=active_only)
    assert answer(dumps)[1] == [2]


def p2p(name, number, done=True, **fields):
    return entry(f"nccl:{name}", number, done, collective_seq_id=0, p2p_seq_id=number, **fields)


def batch(rank, number, done, peers):
    members = [
        p2p(f"{op} {rank}{arrow}{peer}", number, False)
        for peer in peers
        for op, arrow in (("send", "->"), ("recv", "<-"))
    ]
    return [*members, p2p("coalesced", number, done, sizes=())]


def test_a_pipeline_of_recvs_ends_at_the_stage_that_sends_nothing():
    dumps = {rank: dump([p2p(f"recv {rank}<-{rank - 1}", 1, False)], 4) for rank in (2, 3)}
    dumps[1] = dump([p2p("recv 1<-0", 1)], 4)
    dumps[0] = dump([p2p("send 0->1", 1)], 4)
    assert answer(dumps) == ("absent", [1])


@pytest.mark.parametrize("op", ["send {}->{}", "recv {}<-{}"])
def test_two_ranks_that_both_send_or_both_receive_are_a_deadlock(op):
    dumps = {rank: dump([p2p(op.format(rank, 1 - rank), 1, False)], 2) for rank in (0, 1)}
    assert answer(dumps) == ("deadlock", [])


def test_a_send_and_its_recv_that_both_hang_blame_nobody():
    dumps = {0: dump([p2p("send 0->1", 1, False)], 2), 1: dump([p2p("recv 1<-0", 1, False)], 2)}
    assert answer(dumps) == ("all_waiting", [])


def test_a_recv_from_any_source_names_no_rank_among_several():
    dumps = {rank: dump(history(2) + [p2p("recv 0<-?", 1, False)] * (rank == 0), 4) for rank in range(4)}
    assert answer(dumps) == ("unknown", [])


@pytest.mark.parametrize("options", [{}, {"active_only": True}, {"first_id": 5000}])
@pytest.mark.parametrize("culprit", [None, 0, 2])
def test_a_ring_of_batched_sends_is_read_from_the_closing_entries(options, culprit):
    def made(rank):
        peers = ((rank - 1) % 4, (rank + 1) % 4)
        entries = [raw for number in (1, 2, 3) for raw in batch(rank, number, True, peers)]
        if culprit is not None and rank != culprit:
            entries += batch(rank, 4, culprit not in peers, peers)
        return dump(entries, 4, **options)

    verdict = diagnose(job_of({rank: made(rank) for rank in range(4)}))
    if culprit is None:
        assert verdict.kind.value == "healthy"
    elif options.get("active_only"):
        # The rank across the ring has finished its batch, which leaves it looking just like the culprit.
        assert (verdict.culprits, verdict.suspects) == ((), (0, 2))
    else:
        assert verdict.culprits == (culprit,)


@pytest.mark.parametrize("closing", ["nccl:coalesced", "nccl:ALLGATHER_coalesced"])
@pytest.mark.parametrize("culprit", [None, 1])
def test_coalesced_collectives_are_one_op(closing, culprit):
    def block(seq, done):
        members = [entry("nccl:_broadcast_oop", seq, False, sizes=((n,),)) for n in (1, 2, 3)]
        return [*members, entry(closing, seq, done, sizes=())]

    dumps = last_op(lambda rank: block(6, True) + block(7, False) * (culprit not in (None, rank)))
    assert answer(dumps) == (("healthy", []) if culprit is None else ("absent", [1]))


def on_gloo(entries_of, size=4):
    return {rank: dump(entries_of(rank), None) for rank in range(size)}


def test_gloo_dumps_need_no_list_of_members():
    def entries(rank):
        return history(5, "gloo:all_reduce") + [entry("gloo:all_reduce", 6, False)] * (rank != 2)

    assert answer(on_gloo(entries)) == ("absent", [2])


def test_finished_gloo_ops_are_healthy_though_they_stay_scheduled():
    assert answer(on_gloo(lambda rank: history(5, "gloo:all_reduce"))) == ("healthy", [])


def test_a_gloo_rank_that_may_be_in_an_unrecorded_recv_is_not_blamed():
    def entries(rank):
        ops = [entry("gloo:all_reduce", seq, op_id=9 * seq) for seq in range(1, 6)]
        return ops + [entry("gloo:all_reduce", 6, False, op_id=54)] * (rank == 0)

    assert answer(on_gloo(entries)) == ("unknown", [])
