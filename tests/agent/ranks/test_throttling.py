import time
from dataclasses import replace

from fr_otel.agent.failures import Failures
from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.throttling import Throttling
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.host import nvml
from fr_otel.messages.verdict_words import explain
from tests.harness.sim.paces import Run, adds, job_of
from tests.harness.waiting import wait_until


def test_the_message_on_a_slow_gpu_says_what_throttles_it(monkeypatch):
    monkeypatch.setattr(nvml, "throttle_reasons", lambda gpu: ("heat",) if gpu == "GPU-1" else ())
    job = job_of(Run(steps=20, timing="gpu", extra=adds(0.3, 1, where="compute")))
    loop = Loop(Failures())
    ranks, throttling = tuple(replace(rank, gpu=f"GPU-{rank.rank}") for rank in job.ranks), Throttling(loop)
    wait_until(lambda: loop.turn(0) or throttling.added_to(ranks, time.monotonic()) != ranks, "NVML's answer")
    loop.close()
    job = replace(job, ranks=throttling.added_to(ranks, time.monotonic()))
    assert "its GPU is throttled by heat" in explain(job, diagnose(job)).text()
