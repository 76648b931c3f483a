"""How exact gloo's spans are: one of four ranks comes 300 ms late to each step.

python -m benchmarks.durations

A span's excess is how far its length is from the time between its start and the late rank's. That includes
the transfer, so a second table compares spans with the job's stopwatch, and times the op without fr-otel.
"""

import contextlib
import re
import statistics
import tempfile

from tests.harness.jobs import launcher
from tests.harness.otlp import Receiver

WORKLOADS = ("plain", "ddp", "fsdp2", "tp_dp", "pipeline", "moe", "overlapped", "compiled")
LATE = 3
TIMED = """
    from torch.distributed import _functional_collectives as functional

    dist.init_process_group("gloo")
    x = torch.ones(128)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 1))
    reduce = lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1
    compiled = torch.compile(reduce, backend="aot_eager")
    calls = {
        "plain": lambda _: dist.all_reduce(x),
        "overlapped": lambda _: dist.all_reduce(x, async_op=True).wait(),
        "compiled": lambda _: compiled(x),
        "ddp": lambda loss: loss.backward(),
    }
    for name, call in calls.items():
        for _ in range(25):
            loss = ddp(x).sum() if name == "ddp" else None
            time.sleep(0.3 * (rank == 3))
            began = time.time_ns()
            call(loss)
            show("timed", name, rank, began, time.time_ns())
    dist.destroy_process_group()
"""


def measure(workload):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Receiver()) as receiver:
        with launcher(folder) as launch:
            launch(workload, fault="late", culprit=LATE, steps=25, env=receiver.env).succeeds()
        for spans in receiver.traces().values():
            for late in (span for span in spans if span.rank == LATE):
                for span in (span for span in spans if span.parent_id):
                    if (lateness_s := (late.start_ns - span.start_ns) / 1e9) > 0.15:
                        yield span.seconds, abs(span.seconds - lateness_s), late.seconds


def stopwatch(on):
    """(form, rank, milliseconds, the span's milliseconds) of each call."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Receiver()) as receiver:
        with launcher(folder) as launch:
            env = {**receiver.env, "FR_OTEL": "1" if on else None, "FR_OTEL_STALL_SECONDS": 60}
            output = launch(script="script.py", args=[TIMED], env=env).succeeds().output
        for name, *numbers in re.findall(r"timed (\w+) (\d+) (\d+) (\d+)", output):
            rank, began, ended = map(int, numbers)
            own = [s.seconds for s in receiver.spans if s.rank == rank and began <= s.start_ns <= ended]
            yield name, rank, (ended - began) / 1e6, 1e3 * max(own, default=0)


def main():
    print("medians, ms   others' spans   their excess   the late rank's")
    for workload in WORKLOADS:
        medians = (1e3 * statistics.median(column) for column in zip(*measure(workload), strict=True))
        print(f"{workload:12}", *(f"{value:14.1f}" for value in medians), flush=True)

    print("\nmedians, ms   span against stopwatch: others, late rank   late rank's call without fr-otel")
    on, off = list(stopwatch(True)), list(stopwatch(False))
    for form in dict.fromkeys(name for name, *_ in on):
        others, late = (
            [
                abs(ms - span_ms)
                for name, rank, ms, span_ms in on
                if name == form and (rank == LATE) == is_late
            ]
            for is_late in (False, True)
        )
        plain = [ms for name, rank, ms, _ in off if name == form and rank == LATE]
        print(f"{form:12}", *(f"{statistics.median(values):22.1f}" for values in (others, late, plain)))


if __name__ == "__main__":
    main()
