"""NCCL's default group, destroyed and made again."""

import re

import pytest

from fr_otel.runfolder.reader import read_run
from tests.gpu.scripts import TORCH
from tests.harness.matrix import HEADLINE, verdict_of

INIT = """
    store, *_ = next(dist.rendezvous("env://"))
    def init(number, **how):
        own = dist.PrefixStore(str(number), store)
        dist.init_process_group("nccl", store=own, rank=rank, world_size=2, **how)
"""


def attempts_of_traces(receiver):
    whole = ([span for span in spans if span.state == "done"] for spans in receiver.traces().values())
    return sorted(tuple(span.resource["fr.attempt"][0] for span in spans) for spans in whole)


@pytest.mark.parametrize("how", ["device_id=x.device", pytest.param("", marks=pytest.mark.extended)])
def test_remakes_are_one_attempt_and_a_hang_in_a_later_world_is_named(on_gpus, receiver, how):
    code = f"""{INIT}
    for number in range(4):
        number and dist.destroy_process_group()
        init(number, {how})
        step()
        step(dist.new_group())
    absent(1)
    step()
    """
    job = on_gpus(code, start=None, FR_OTEL_INIT_SECONDS=120)
    job.wait_for(r"rank 1 \(.*\) is alive but never entered all_reduce #2 on default_pg")
    job.tell("release")

    assert verdict_of(job.succeeds().dir).kind.value == "healthy" and len(receiver.traces()) == 9
    assert len({span.resource["fr.attempt"] for span in receiver.spans}) == 1


@pytest.mark.extended
@pytest.mark.skipif(TORCH.release >= (2, 16), reason="nccl2 lets no rank leave init before all have come")
def test_a_rank_that_restarts_late_takes_those_that_have_gone_on_into_its_new_attempt(on_gpus, receiver):
    code = f"""{INIT}
    init(0)
    step()
    try:
        1 / rank
        dist.destroy_process_group()
    except ZeroDivisionError:
        dist.destroy_process_group()
        wait_for("remade")
    init(1)
    open("remade", "w")
    wait_for("release")
    step()
    """
    job = on_gpus(code, start=None, FR_OTEL_STALL_SECONDS=60)
    job.until(lambda: list(job.dir.glob("*/attempt-2-*/nodes/*.gz")), "the second attempt")

    job.until(lambda: [rank.state.value for rank in read_run(job.dir).ranks] == ["running"] * 2, "both in it")
    job.tell("release")
    job.succeeds()

    assert attempts_of_traces(receiver) == [("1",) * 3, ("2",) * 3]
    assert not re.search(HEADLINE, job.output), job.output
