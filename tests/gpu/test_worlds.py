"""An NCCL group that spans a trainer's world and a server's."""

import pytest

from tests.gpu.scripts import TORCH
from tests.harness.worlds import pid_of, start_worlds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bare", [None, pytest.param(1, marks=pytest.mark.extended)], ids=["helper", "bare"])
def test_both_logs_name_the_process_that_misses_a_weight_update(launch, receiver, bare):
    if bare and TORCH.release >= (2, 16):
        pytest.skip("a bare nccl2 group picks its GPU by its member's number, and so not that of this job")
    trainer, server = start_worlds(launch, "stops", {**receiver.env, "BARE": bare})
    pid = pid_of(server, 1)
    trainer.wait_for(rf"culprit +pid {pid} on .*rank 1 of another world.*\n.*load_weights")
    server.wait_for(rf"culprit +rank 1 \(.*pid {pid}\).*\n.*load_weights")

    def first_update():
        spans = [span for span in receiver.spans if "+" in span.attributes.get("collective.group", "")]
        return [span for span in spans if span.attributes["collective.seq"] == 1]

    trainer.until(lambda: len(first_update()) == 4, "a root, and a span of each member")
    assert len({span.trace_id for span in first_update()}) == 1
    trainer.tell("release")
    trainer.tell("finish")
    assert (trainer.wait(), server.wait()) == (0, 0), trainer.output + server.output
