"""What fr-otel adds to destroying and remaking the default group, and what grows meanwhile.

python -m benchmarks.remakes [--turns 40] [--cycles 50]

A cycle is init_process_group on gloo, one all_reduce and destroy_process_group, on two ranks. The jobs are
all alive and take turns in shuffled order. A second job without fr-otel shows what noise remains.
"""

import argparse
import random
import re
import tempfile

from benchmarks.measures import resident_mb, shown, status
from tests.harness.jobs import launcher

JOB = """
store, *_ = next(dist.rendezvous("env://"))
show("rank", rank, "has pid", os.getpid())
for turn in range(10**6):
    wait_for(f"turn-{{turn}}")
    store.set(f"{{turn}}/{{rank}}", "here"); store.get(f"{{turn}}/{{1 - rank}}")
    began = time.perf_counter(), time.thread_time()
    for cycle in range({cycles}):
        own = dist.PrefixStore(f"{{turn}}-{{cycle}}", store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    rank or show("turn", turn, "took", time.perf_counter() - began[0], time.thread_time() - began[1])
"""


def footprint(job, plain):
    rank, agent = job.pid_of(0), job.agent()
    disk_kb = sum(path.stat().st_size for path in job.dir.rglob("*") if path.is_file()) / 1e3
    return (
        f"{resident_mb(rank) - resident_mb(plain.pid_of(0)):.1f} MB added to a rank, which has "
        f"{status(rank, 'Threads')} threads; the agent has {resident_mb(agent):.0f} MB; "
        f"{len(job.metrics())} series; {disk_kb:.0f} kB on disk"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--cycles", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, launcher(folder) as launch:
        jobs, took = {}, {"none": [], "none again": [], "fr-otel": []}
        for name in took:
            env = {"FR_OTEL": 1 if name == "fr-otel" else None, "FR_OTEL_STALL_SECONDS": None}
            jobs[name] = launch(script="script.py", args=[JOB.format(cycles=args.cycles)], ranks=2, env=env)
        for turn in range(args.turns + 1):
            for name in random.sample(list(jobs), len(jobs)):
                jobs[name].tell(f"turn-{turn}")
                found = jobs[name].wait_for(re.compile(rf"turn {turn} took (\S+) (\S+)\n"))
                # The first turn starts the agent.
                took[name] += [tuple(map(float, found.groups()))] * bool(turn)
            if turn and not turn % max(1, args.turns // 4):
                cycles = (turn + 1) * args.cycles
                print(f"after {cycles:,} cycles: {footprint(jobs['fr-otel'], jobs['none'])}", flush=True)
    base = took.pop("none")
    print(f"a cycle without fr-otel: {shown([1e3 * wall_s / args.cycles for wall_s, _ in base], ' ms')}")
    for name, turns in took.items():
        pairs = list(zip(turns, base, strict=True))
        ratio = shown([own[0] / plain[0] for own, plain in pairs], digits=3)
        cpu = shown([100 * (own[1] - plain[1]) / plain[0] for own, plain in pairs], "%")
        print(f"{name}: {ratio} times as long; the training thread's added CPU is {cpu} of a cycle")


if __name__ == "__main__":
    main()
