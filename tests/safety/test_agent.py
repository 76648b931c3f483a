"""An agent that is killed, stopped or cannot start."""

import os
import pickle
import signal
from collections import Counter

import pytest

from fr_otel.runtime import MOST_AGENT_STARTS
from tests.safety.plain import assert_unharmed


def test_a_killed_agent_is_replaced_and_no_span_is_sent_twice(nursery, without_us, receiver):
    job = nursery.start(env=receiver.env)
    first = job.agent()
    job.until(lambda: receiver.spans, "spans")
    os.kill(first, signal.SIGKILL)
    job.wait_for("the agent died")
    before = len(receiver.spans)
    job.until(lambda: len(receiver.spans) > before + 300, "spans from the next agent")

    assert_unharmed(job.finish(), without_us())
    assert max(Counter(span.span_id for span in receiver.spans).values()) == 1


@pytest.mark.extended
def test_an_agent_that_keeps_dying_is_given_up(nursery, without_us):
    job = nursery.start()
    for number in range(1, MOST_AGENT_STARTS + 1):
        job.until(lambda number=number: job.output.count("evidence in") == number, "the next agent")
        os.kill(job.agent(), signal.SIGKILL)
    job.until(lambda: not job.agents(), "the last one's end")

    assert_unharmed(job.finish(), without_us())
    assert job.output.count("the agent died") == MOST_AGENT_STARTS - 1
    assert "it will not be started again" in job.output


@pytest.mark.extended
def test_a_stopped_agent_blocks_no_rank_and_keeps_no_tensor_alive(nursery, without_us):
    job = nursery.start("unwaited", {"PAUSE_SECONDS": 0.001})
    os.kill(job.agent(), signal.SIGSTOP)

    def counts():
        path = job.folder / "alive-0"
        return tuple(map(int, path.read_text().split())) if path.exists() else (0, 0)

    start = counts()[0]
    job.until(lambda: counts()[0] > start + 3000 and counts()[1] < 1000, "ops, with their tensors let go")
    assert_unharmed(job.finish(), without_us("unwaited"))


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/false"])
def test_an_agent_that_cannot_start(nursery, without_us, python):
    job = nursery.start(env={"FR_OTEL_AGENT_PYTHON": python})
    job.wait_for("off: cannot run|will not be started again")
    assert_unharmed(job.finish(), without_us())
    assert len(job.said) <= MOST_AGENT_STARTS


@pytest.mark.extended
def test_an_agent_that_is_restarted_in_a_hang_leaves_the_kept_dumps_their_frames(nursery):
    job = nursery.start()
    job.wait_for("rank 1 is training")
    job.tell("hang")
    path = job.until(lambda: next(job.dir.glob("*/*/dumps/gloo/rank_0"), None), "the dump")
    before, inode = pickle.loads(path.read_bytes())["entries"], path.stat().st_ino
    os.kill(job.agent(), signal.SIGKILL)
    job.until(lambda: path.stat().st_ino != inode, "the next agent's dump")

    after = pickle.loads(path.read_bytes())["entries"]
    frames = [entry["frames"] for entry in before]
    assert any(frames) and [entry["frames"] for entry in after] == frames
