"""Where ranks parted: real Python programs on the simulator, through the real agents on two nodes."""

import pytest

from fr_otel.model.record import Frame
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Sync, Work

PAIR, FOUR, MESH = Layout(dp=2), Layout(dp=4), Layout(tp=2, dp=2)


def told(main, layout=FOUR, backend="gloo", until_s=10):
    trace = play(Program(layout, main), backend=backend)
    live = Live(trace, per_node=max(1, layout.size // 2), stall_seconds=4).run(until_s=until_s)
    last = [one for one in live.told if one.word in ("STALL", "PAUSED", "CRASH")][-1]
    return last.verdict, " ".join(" ".join(last.lines).split())


def gradients():
    yield Op("all_reduce", shape=(100,))


def vision():
    yield Op("all_gather")


def skips_a_branch(me):
    for step in range(20):
        yield Step()
        pixels = None if (me.rank, step) == (1, 8) else 1
        if pixels is not None:
            yield from vision()
        yield from gradients()


def most_return_early(me):
    def execute(requests):
        if not requests:
            return
        yield Op("all_to_all")

    for step in range(20):
        yield Op("all_reduce", "control")
        yield from execute(me.rank == 0 or step < 9)


def one_more_pass(me):
    for step in range(20):
        for _ in range(4 if (me.rank, step) == (1, 6) else 3):
            yield from vision()
        yield from gradients()


def one_batch_short(me):
    for _ in range(5 if me.rank == 1 else 6):
        yield Step()
        yield from gradients()
    yield Op("barrier")


def one_batch_more(me):
    for _ in range(6 if me.rank == 1 else 5):
        yield Step()
        yield from gradients()


def no_batch_at_all(me):
    yield Op("broadcast")
    for _ in range(0 if me.rank == 3 else 5):
        yield from gradients()
    yield Op("barrier")


def skips_and_hangs_much_later(me):
    for step in range(20):
        if (me.rank, step) != (1, 7):
            yield Op("all_reduce")
        yield Op("all_reduce")
        yield Op("all_reduce")
    yield Op("barrier")


def skips_the_first_evaluation(me):
    for step in range(20):
        yield from gradients()
        if step == 12 and me.rank != 2:
            yield from vision()


def logs_on_one_rank(me):
    is_main = me.rank == 1
    for step in range(20):
        yield from gradients()
        if is_main and step > 5:
            yield Op("broadcast")


def continues_on_a_mesh(me):
    for step in range(20):
        yield Op("all_reduce", "mesh_tp")
        if (me.rank, step) == (2, 6):
            continue
        for _ in range(3):
            yield Op("all_reduce", "mesh_dp")
        yield Op("all_reduce")


def skips_beside_a_rooted_broadcast(me):
    for step in range(20):
        if me.rank == 0:
            yield Op("broadcast")
        else:
            yield Op("broadcast")
        if (me.rank, step) != (3, 9):
            yield from vision()
        yield from gradients()


def swaps_its_groups(me):
    for step in range(20):
        for group in ("control", "default_pg")[:: -1 if (me.rank, step) == (1, 7) else 1]:
            yield Op("all_reduce", group)


def gathers_on_rank_0(me):
    yield Op("barrier")
    if me.rank == 0:
        yield from vision()
    yield from gradients()


def logs_after_an_unusual_first_step(me):
    for step in range(9):
        yield Op("broadcast")
        if step == 1:
            yield Op("broadcast")
        if step == 3 and me.rank < 1:
            yield Op("barrier")
        yield from gradients()


def has_another_size(me):
    for step in range(9):
        yield Op("all_reduce", shape=(3 if (me.rank, step) == (0, 5) else 4,))


def each_parameter():
    for _ in range(1):
        yield from gradients()


def skips_before_an_inner_loop(me):
    for step in range(20):
        if (me.rank, step) != (2, 9):
            yield from vision()
        yield from each_parameter()


def logs_after_an_inner_loop(me):
    for step in range(20):
        yield from each_parameter()
        if (me.rank, step) == (2, 9):
            yield from vision()


def like_ddp(step):
    """It rebuilds its buckets once, which must not pass for the first op of every step."""
    if step == 1:
        yield Op("broadcast")
    yield from gradients()
    yield Step()


def saves_alone_after_ddps_step(me):
    for step in range(20):
        yield from like_ddp(step)
        if (me.rank, step) == (1, 9):
            yield from vision()


def skips_before_a_loop_over_parameters(me):
    for step in range(20):
        if (me.rank, step) != (2, 9):
            yield from vision()
        for _ in range(4):
            yield from gradients()
        yield from (Sync(), Step())


def skips_after_an_epoch(me):
    for epoch in range(7):
        for step in range(3):
            yield from like_ddp(3 * epoch + step)
        if (me.rank, epoch) != (2, 3):
            yield Op("barrier")


def skips_one_of_two_models(me):
    def average(group):
        yield Op("all_reduce", group)

    for step in range(20):
        if (me.rank, step) != (1, 9):
            yield from average("control")
        yield from average("default_pg")


WITH_CONTROL = Layout(dp=4, more=("control",))


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    ("main", "layout", "culprits", "cause", "says"),
    [
        (skips_a_branch, FOUR, (1,), "skipped_step", "at `if pixels is not None:` (test_divergence.py:"),
        (skips_a_branch, PAIR, (1,), "skipped_step", "rank 1 did not, and came to all_reduce #17"),
        (most_return_early, WITH_CONTROL, (1, 2, 3), "skipped_step", "at `if not requests: return`"),
        (one_more_pass, FOUR, (1,), "skipped_step", "with 4 passes against 3"),
        (one_more_pass, PAIR, (1,), "skipped_step", "agree on the number of passes"),
        (one_batch_short, PAIR, (1,), "skipped_step", "with 6 passes against 5"),
        (one_batch_more, FOUR, (1,), "skipped_step", "ranks 0,2,3 "),
        (no_batch_at_all, FOUR, (3,), "skipped_step", "rank 3 made no pass"),
        (skips_and_hangs_much_later, PAIR, (1,), "skipped_step", "that was 38 ops before the hang"),
        (skips_the_first_evaluation, FOUR, (2,), "skipped_step", "at `if step == 12 and me.rank != 2:`"),
        (logs_on_one_rank, PAIR, (1,), "lone_call", "at `if is_main and step > 5:`"),
        (continues_on_a_mesh, MESH, (2,), "skipped_step", "== (2, 6): continue`"),
        (skips_beside_a_rooted_broadcast, FOUR, (3,), "skipped_step", "!= (3, 9):`"),
        (swaps_its_groups, Layout(dp=2, more=("control",)), (1,), "op_mismatch", "groups in the same order"),
        (logs_after_an_unusual_first_step, PAIR, (0,), "lone_call", "`if step == 3 and me.rank < 1:`"),
        (skips_before_an_inner_loop, FOUR, (2,), "skipped_step", "at `if (me.rank, step) != (2, 9):`"),
        (logs_after_an_inner_loop, FOUR, (2,), "lone_call", "parted at `if (me.rank, step) == (2, 9):`"),
        (saves_alone_after_ddps_step, FOUR, (1,), "lone_call", "parted at `if (me.rank, step) == (1, 9):`"),
        (skips_before_a_loop_over_parameters, FOUR, (2,), "skipped_step", "rank 2 did not, and came to"),
        (skips_after_an_epoch, FOUR, (2,), "skipped_step", ", or at `for step in range(3):`"),
        (skips_one_of_two_models, WITH_CONTROL, (1,), "skipped_step", "at `if (me.rank, step) != (1, 9):`"),
        (has_another_size, PAIR, (0,), "op_mismatch", "tensors differ in size"),
        (gathers_on_rank_0, PAIR, (0,), "lone_call", "rank 0 went in"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or getattr(value, "size", ""),
)
def test_the_side_that_left_the_common_path_is_named_with_the_line(
    main, layout, backend, culprits, cause, says
):
    verdict, text = told(main, layout, backend)
    assert (verdict.culprits, verdict.cause.name) == (culprits, cause), text
    assert says in text, text
    assert ("drop_last" in text) == (main in (one_batch_short, one_batch_more)), text


def test_with_no_history_and_no_majority_both_sides_are_shown_and_nobody_is_named():
    def main(me):
        yield Op("barrier")
        if me.rank < 1:
            yield from vision()
        yield from gradients()

    verdict, text = told(main, PAIR)
    assert (verdict.culprits, verdict.suspects) == ((), (0, 1))
    assert "at `if me.rank < 1:`" in text and "rank 0 went in" in text and "rank 1 did not" in text


def test_of_two_ranks_the_one_that_ends_before_a_call_with_no_condition_is_named():
    def main(me):
        yield Op("barrier")
        yield from [gradients(), ()][me.rank]

    verdict, text = told(main, PAIR)
    assert (verdict.kind.value, verdict.culprits) == ("absent", (1,)), text


def test_a_condition_that_only_sounds_like_a_test_of_the_rank_blames_no_one_who_waits_under_it():
    def main(me):
        lora_rank = 8
        yield Op("barrier")
        yield Work(0.1 if me.rank == 0 else 1000, "sleep")
        if lora_rank > 0:
            yield from vision()

    verdict, text = told(main)
    assert (verdict.culprits, verdict.parting) == ((1, 2, 3), None), text


def test_ranks_that_wait_for_the_one_that_goes_first_are_not_blamed_when_it_hangs():
    def main(me):
        yield from gradients()
        if me.rank != 0:
            yield Op("barrier")
        yield Work(1000, "sleep")
        if me.rank == 0:
            yield Op("barrier")

    verdict, text = told(main, PAIR)
    assert (verdict.culprits, verdict.cause.name) == ((0,), "unknown"), text


def test_an_if_whose_arms_have_issued_the_same_ops_all_along_is_not_where_the_ranks_parted():
    def execute(me, request):
        yield Op("broadcast")
        yield Work(1000 if (me.rank, request) == (1, 20) else 0.01, "sleep")
        yield from gradients()

    def main(me):
        if me.rank == 0:
            for request in range(30):
                yield from execute(me, request)
        else:
            for request in range(30):
                yield from execute(me, request)

    verdict, text = told(main, PAIR)
    assert (verdict.culprits, verdict.parting) == ((1,), None), text


def test_a_rank_that_hangs_between_two_epochs_has_left_no_loop_early():
    def main(me):
        for epoch in range(5):
            for _ in range(4):
                yield from gradients()
            yield Work(1000 if (me.rank, epoch) == (1, 2) else 0.01, "sleep")

    verdict, text = told(main)
    assert (verdict.culprits, verdict.parting) == ((1,), None), text


def test_a_rank_alone_in_its_call_is_shown_while_the_others_move_and_named_when_they_end():
    def main(me):
        yield Op("barrier")
        for _ in range(12):
            yield Work(1.0)
            if me.rank == 0:
                yield from vision()

    verdict, text = told(main, until_s=10)
    assert (verdict.kind.value, verdict.culprits) == ("paused", ()) and "rank 0 went in" in text, text
    verdict, text = told(main, until_s=20)
    assert (verdict.culprits, verdict.cause.name) == ((0,), "lone_call"), text


def test_a_ring_in_which_all_send_first_is_not_told_to_keep_one_order():
    def main(me):
        yield from gradients()
        yield Op("send", peer=(me.rank + 1) % me.size)
        yield Op("recv", peer=(me.rank - 1) % me.size)

    verdict, text = told(main)
    assert (verdict.kind.value, verdict.culprits) == ("deadlock", ()) and "batch_isend_irecv" in text, text


def test_a_secret_in_a_quoted_condition_is_hidden():
    def main(me):
        for step in range(9):
            if (me.rank, step) != (1, 6) and "https://bob:CANARY42@example.com/x":
                yield from vision()
            yield from gradients()

    _, text = told(main)
    assert "example.com" in text and "CANARY" not in text


def test_a_script_in_a_folder_named_streaming_is_no_loader():
    def main(me):
        yield from gradients()
        yield Work(1000 * me.rank, "sleep", inside=(Frame("wait", "/home/ann/streaming/train.py", 7),))
        yield from gradients()

    verdict, _ = told(main, PAIR)
    assert (verdict.culprits, verdict.cause.name) == ((1,), "unknown")
