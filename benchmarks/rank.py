"""A rank for benchmarks/designs.py. It waits for an order, measures, and answers.

Its argument is `obvious` for the design that fr-otel is compared with: a thread that dumps JSON once a second
and makes SDK spans.
"""

import functools
import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from device import DEVICE, init
from torch import nn

RANK = int(os.environ["RANK"])
# Of the transformer and its input: width, heads and tokens.
WIDTH, HEADS, TOKENS = (1024, 16, 512) if DEVICE == "cuda" else (128, 4, 64)
DUMP = "_dump_nccl_trace" if DEVICE == "cuda" else "_dump_fr_trace"
models = {}


def export_the_obvious_way():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer, seen = provider.get_tracer("obvious"), -1
    while True:
        time.sleep(1)
        for entry in json.loads(getattr(torch._C._distributed_c10d, f"{DUMP}_json")()).get("entries", ()):
            if entry["record_id"] > seen:
                seen, values = entry["record_id"], {key: str(entry[key]) for key in list(entry)[:10]}
                tracer.start_span(entry["profiling_name"], attributes=values).end()


def install_empty_kernels():
    """The probe's kernels with no probe behind them: what torch charges for any kernel in Python."""
    from fr_otel.hook.torch.probe import kernels

    kernels.install(None)


@functools.cache
def small():
    return torch.ones(16, device=DEVICE)


def guests():
    return [thread for thread in threading.enumerate() if thread is not threading.main_thread()]


def guests_cpu_s():
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in guests())


def ops(count):
    """Microseconds of the training thread's CPU for each."""
    began = time.thread_time()
    for _ in range(count):
        dist.all_reduce(small())
    return (time.thread_time() - began) / count * 1e6


def paced(seconds, rate):
    """The other threads' CPU, in percent of a core."""
    began, began_cpu_s = time.monotonic(), guests_cpu_s()
    for number in range(int(seconds * rate)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        dist.all_reduce(small())
    time.sleep(max(0, began + seconds - time.monotonic()))
    return 100 * (guests_cpu_s() - began_cpu_s) / (time.monotonic() - began)


def spin(seconds):
    """A loop that never lets go of the GIL but for 500 ops a second. Its longest turn, in milliseconds."""
    last = began = time.perf_counter()
    longest = issued = 0
    while last < began + seconds:
        if issued < (last - began) * 500:
            issued += 1
            dist.all_reduce(small())
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return longest * 1e3


def steps_of_50_ops(count):
    """Milliseconds for each. The host is the bottleneck, so all that is added to it is added to the step."""
    began = time.perf_counter()
    for _ in range(50 * count):
        until = time.perf_counter() + 0.002
        while time.perf_counter() < until:
            pass
        dist.all_reduce(small())
    return (time.perf_counter() - began) / count * 1e3


def overlapped_steps(count):
    """Milliseconds for each. As in tensor parallelism, each op runs beside a matrix product."""
    matrix = torch.ones(4096, 4096, device=DEVICE, dtype=torch.bfloat16)
    gradient = torch.zeros_like(matrix)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(50 * count):
        work = dist.all_reduce(gradient, async_op=True)
        matrix @ matrix
        work.wait()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count * 1e3


def build(kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = (nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers).to(DEVICE)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def training_cpu_s():
    return time.process_time() - guests_cpu_s()


def train(kind, batch_size, steps):
    """When they began and ended, and the CPU seconds that they took on the training core."""
    model, optimizer = models[kind] = models.get(kind) or build(kind)
    batch = torch.randn(batch_size, TOKENS, WIDTH, device=DEVICE)
    dist.barrier()
    began_cpu_s, began = training_cpu_s(), time.monotonic()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return began, time.monotonic(), training_cpu_s() - began_cpu_s


def dump():
    """Milliseconds of CPU for torch's own dump of the ring: a yardstick for the machine's speed."""
    began = time.thread_time()
    getattr(torch._C._distributed_c10d, DUMP)(True, False, False)
    return (time.thread_time() - began) * 1e3


def footprint():
    """Resident megabytes, and threads."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"])


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Training and gloo get one core, so that the others are spare. NCCL's threads spin, and need their own.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)} if DEVICE == "cpu" else cores)
    init()
    if sys.argv[1] == "obvious":
        threading.Thread(target=export_the_obvious_way, daemon=True).start()
    if sys.argv[1] == "empty kernel":
        install_empty_kernels()
    for thread in guests():
        os.sched_setaffinity(thread.native_id, cores - {min(cores)} or cores)
    with open(f"orders-{RANK}") as orders, open(f"answers-{RANK}", "w", buffering=1) as answers:
        for name, *arguments in map(json.loads, orders):
            print(json.dumps(globals()[name](*arguments)), file=answers)


if __name__ == "__main__":
    main()
