"""The GPU is the job's: it has the same memory and the same streams with fr-otel as without."""

import re

import pytest

pytestmark = pytest.mark.gpu

SHOWS_FOOTPRINT = """
import ctypes
torch.cuda.synchronize()
streams = getattr(ctypes.CDLL(None), "standin_streams", int)()
show("footprint", rank, torch.cuda.max_memory_reserved() >> 20, "MiB", streams, "streams")
"""
# The host issues a whole timed step while its GPU is still in the kernel that opens it.
ASYNC_OPS = """
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
part = torch.ones(1 << 19, device="cuda")
for number in range(1, 13):
    busy_kernel(2 * (number >= 11))
    for _ in range(8):
        whole = torch.empty(world << 19, device="cuda")
        dist.all_gather_into_tensor(whole, part, async_op=True).wait()
        functional.all_reduce(whole, "sum", dist.group.WORLD).wait()
    optimizer.step()
"""
FSDP2 = """
model = fsdp2_model(width=1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(24):
    busy_kernel(0.1)
    model(torch.ones(8, 1024, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def footprints(job):
    found = sorted(re.findall(r"footprint .*", job.succeeds().output))
    assert len(found) == 2, job.output
    return found


def test_async_ops_reserve_the_same_memory_while_the_host_is_ahead(on_gpus):
    ours, plain = (on_gpus(ASYNC_OPS + SHOWS_FOOTPRINT, FR_OTEL=on) for on in (1, None))
    assert footprints(ours) == footprints(plain)


@pytest.mark.timeout(900)
def test_torchrun_delivers_an_fsdp2_jobs_traces_and_metrics_with_the_same_memory(on_gpus, receiver):
    code, patient = FSDP2 + SHOWS_FOOTPRINT, {"FR_OTEL_STALL_SECONDS": 60}
    job = on_gpus(f"{code}load_batch()", cold=True, **patient)
    job.until(lambda: job.output.count("footprint") == 2, "the last step", timeout=600)
    for op, per_step in (("all_gather", 24), ("reduce_scatter", 12)):
        count = 2 * 24 * per_step
        job.until(lambda op=op, n=count: job.metrics().total("fr_collectives_total", op=op) == n, op)
    job.tell("release")
    assert footprints(job) == footprints(on_gpus(code, FR_OTEL=None))

    assert [len(spans) for spans in receiver.traces().values()] == [3] * 24 * 36
    assert any("collectives" in point.name for point in receiver.points)
    assert {span.state for span in receiver.spans} == {"done"}
    assert "gpu_marks" in {span.attributes.get("collective.duration_source") for span in receiver.spans}
