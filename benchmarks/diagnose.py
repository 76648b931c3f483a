"""Times `fr-otel diagnose` against torchfrtrace on the same dumps, its growth with the ranks, and `report`.

python -m benchmarks.diagnose [--ranks 256] [--entries 2000] [--up-to 4096] [--report-ranks 1024]
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import DurationSource, Frame, Record
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot, RankState
from fr_otel.recorder.entries import make_payload
from fr_otel.runfolder.layout import AttemptHead, NodeHistory, NodeReport, RankHistory
from fr_otel.runfolder.writer import RunWriter
from tests.harness.dumps import dump, entry, history
from tests.harness.sim.engine import START_NS
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

TP = 8
CULPRIT = 13
BIN = Path(sys.executable).parent
FR_OTEL = (sys.executable, "-m", "fr_otel")


def write_dumps(folder, size, count):
    """Tensor x data parallel, as NCCL records it, with frames. One rank is three ops behind."""
    frames = [{"name": f"layer_{n}", "filename": f"/job/model_{n}.py", "line": n} for n in range(12)]
    for rank in range(size):
        tp, dp = str(1 + rank // TP), str(1 + size // TP + rank % TP)
        groups = {
            "0": ("default_pg", range(size)),
            tp: ("mesh_tp", range(rank - rank % TP, rank - rank % TP + TP)),
            dp: ("mesh_dp", range(rank % TP, size, TP)),
        }
        order = [(1, tp), (2, dp), (0, "0")]
        steps = count // 3 + 1
        entries = [
            entry(seq=step, done=step < steps, group=(name, groups[name][0]), pg_id=pg_id, frames=frames)
            for step in range(1, steps + (rank != CULPRIT))
            for pg_id, name in order
        ]
        for raw in entries[-3:] if rank != CULPRIT and rank // TP != CULPRIT // TP else ():
            if raw["pg_id"] == 1:
                raw.update(
                    state="completed", retired=True, time_discovered_completed_ns=raw["time_created_ns"] + 1
                )
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump(entries, groups), protocol=2))


def write_plain_dumps(folder, size, count):
    """One group and no frames, which is the least work for torchfrtrace."""
    done = history(count - 1)
    waits = pickle.dumps(dump([*done, entry(seq=count, done=False)], size), protocol=2)
    for rank in range(size):
        own = pickle.dumps(dump(done, size), protocol=2) if rank == CULPRIT else waits
        (folder / f"trace_{rank}").write_bytes(own)


def write_run(folder, size, count):
    """An ended run of nodes with TP ranks each, and their histories."""
    world = GroupView("0", "default_pg", "nccl", tuple(range(size)), count)
    payloads = [make_payload(((8, n),), ((8, n),), ("Float",), ("Float",)) for n in range(1, 20)]
    timed = {"source": DurationSource.GPU, "backend": "nccl", "site": Frame("step", "/job/train.py", 80)}
    records = tuple(
        Record(
            "0", "all_reduce", n, start_ns=START_NS + n * 1_234_567, duration_ns=10**5 + n, **timed
        )._replace(payload=payloads[n % len(payloads)], step=n // len(payloads), timeout_s=600.0)
        for n in range(1, count + 1)
    )
    for first in range(0, size, TP):
        node, own = f"node-{first // TP}", range(first, first + TP)
        ranks = tuple(
            RankSnapshot(r, RankState.ENDED, node, groups=(world,), records=records[-8:]) for r in own
        )
        writer = RunWriter(str(folder), "run", AttemptHead("0-ab", size, START_NS), node, 1e9)
        writer.open(keep=1)
        writer.write_node(NodeReport(node, node, Job(ranks, size), START_NS, finished=True))
        writer.write_history(NodeHistory(tuple(RankHistory(rank, records) for rank in own)))


def tree_kb(pid):
    """The peak memory of a process and of its children, added up."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(status.partition("VmHWM:")[2].split()[0]) + sum(map(tree_kb, children))
    except (OSError, IndexError):
        return 0


def measure(command):
    """Wall seconds, CPU seconds, peak megabytes and the output, children included."""
    with tempfile.TemporaryFile("w+") as output:
        before, started, peak = os.times(), time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, tree_kb(process.pid))
            time.sleep(0.02)
        after = os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        output.seek(0)
        return time.perf_counter() - started, cpu, peak / 1024, process.returncode, output.read()


def ours(folder, repeats):
    runs = [measure([*FR_OTEL, "diagnose", folder, "--json"]) for _ in range(repeats)]
    if json.loads(runs[0][4])["culprits"] != [CULPRIT]:
        raise SystemExit(f"wrong verdict: {runs[0][4][:300]}")
    return [statistics.median(run[column] for run in runs) for column in range(3)], [run[1] for run in runs]


def against_torchfrtrace(write, size, count, compare):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), size, count)
        (wall, cpu, mb), cpus = ours(folder, 3 if compare else 1)
        print(f"{size:5}  fr-otel      {wall:7.1f} {cpu:7.1f} {mb:7.0f} {1000 * cpu / size:7.1f}", flush=True)
        if compare:
            theirs = measure([BIN / "torchfrtrace", folder, "--prefix", "trace_"])
            if theirs[3]:
                raise SystemExit(f"torchfrtrace failed: {theirs[4][-1000:]}")
            print(f"{size:5}  torchfrtrace {theirs[0]:7.1f} {theirs[1]:7.1f} {theirs[2]:7.0f}")
            print(
                f"       {theirs[1] / cpu:.1f} times as fast in CPU time "
                f"(ours {min(cpus):.1f} to {max(cpus):.1f} s), "
                f"{theirs[0] / wall:.1f} in wall time, in {mb / theirs[2]:.0%} of the memory",
                flush=True,
            )


def report(write, size, count, title):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), size, count)
        wall, cpu, mb, status, output = measure([*FR_OTEL, "report", folder, "-o", os.devnull])
        if status:
            raise SystemExit(f"report failed: {output[-1000:]}")
        print(f"{size:5}  {title:12} {wall:7.1f} {cpu:7.1f} {mb:7.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--up-to", type=int, default=4096)
    parser.add_argument("--report-ranks", type=int, default=1024)
    args = parser.parse_args()

    heads = "ranks  tool          wall s   CPU s      MB  CPU ms a rank"
    print(f"Dumps of {args.entries} entries in one group, without frames\n{heads}")
    against_torchfrtrace(write_plain_dumps, args.ranks, args.entries, True)

    print(f"\nThe same of tensor x data parallel, with frames\n{heads}")
    size = args.ranks
    while size <= max(args.up_to, args.ranks):
        against_torchfrtrace(write_dumps, size, args.entries, size == args.ranks)
        size *= 4

    print("\nreport\nranks  from          wall s   CPU s      MB")
    report(write_dumps, args.report_ranks, args.entries, "dumps")
    report(write_run, args.report_ranks, args.entries, "a run")

    print("\nLive snapshots, tensor x pipeline x data\nranks  healthy ms  stalled ms  explain ms")
    for size in (256, 1024, 4096):
        layout = Layout(TP, 4, size // TP // 4)
        cluster = Simulated(layout, (Fault("sleep", CULPRIT),), "nccl")
        healthy, stalled = cluster.job(age_s=1.0), cluster.job()
        marks = [time.process_time()]
        diagnose(healthy)
        marks.append(time.process_time())
        verdict = diagnose(stalled)
        marks.append(time.process_time())
        explain(stalled, verdict)
        marks.append(time.process_time())
        if verdict.culprits != (CULPRIT,):
            raise SystemExit(f"wrong verdict: {verdict.kind} {verdict.culprits}")
        print(f"{size:5}", *(f"{1000 * (marks[i + 1] - marks[i]):11.0f}" for i in range(3)))


if __name__ == "__main__":
    main()
