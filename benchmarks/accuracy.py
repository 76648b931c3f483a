"""Runs the whole fault matrix on real jobs, and prints the accuracy and the time to a verdict.

python -m benchmarks.accuracy [--only REGEX] [--parallel 2] [--keep FOLDER]

Five workloads meet nine faults, each on one launcher and on two, with rank 0 as the culprit in half of them.
A case is right if the job's log, the live folder and the ended folder all give the right verdict and ranks,
and no message names another rank.
"""

import argparse
import itertools
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.jobs import launcher
from tests.harness.matrix import KINDS, WORKLOADS, Case, play

ENDS = ("cancel", "kill", "timeout")


def cases():
    faults = [fault for fault in KINDS if fault != "no_init"]
    for (w, workload), (f, fault), nodes in itertools.product(
        enumerate(WORKLOADS), enumerate(faults), (1, 2)
    ):
        culprit = 0 if (w + f + nodes) % 2 else 1 + (w + f) % 3
        end = ENDS[(w + 2 * f + nodes) % 3]
        # Groups that DeviceMesh and new_group make keep the default timeout of 30 minutes.
        if end == "timeout" and (workload == "tp_dp" or fault == "opposite_order"):
            end = "cancel"
        yield Case(workload, fault, (culprit,), nodes, end)
    for nodes, culprit in itertools.product((1, 2), (0, 3)):
        yield Case("ddp", "no_init", (culprit,), nodes)
    for nodes, (workload, fault) in itertools.product((1, 2), (("ddp", "sleep"), ("tp_dp", "gil"))):
        yield Case(workload, fault, (1, 2), nodes)


def run(case, folder):
    """Whether the case is right, and its outcome if it had one."""
    try:
        with launcher(Path(folder, str(case))) as launch:
            outcome = play(launch, case)
    except AssertionError as error:
        print(f"FAILED {case}: {str(error).splitlines()[0]}", flush=True)
        return False, None
    verdicts = (outcome.told, outcome.live, outcome.ended)
    right = all(map(case.is_right, verdicts)) and not outcome.innocents
    answers = " | ".join(dict.fromkeys(f"{v.kind.value} {list(v.culprits)}" for v in verdicts))
    extra = f", {outcome.messages} messages" if outcome.messages != 1 else ""
    print(
        f"{'right' if right else 'WRONG':6} {case!s:46} {outcome.delay_s:5.1f} s  {answers}{extra}",
        flush=True,
    )
    return right, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--parallel", type=int, default=2, help="jobs at a time")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep each job's output and evidence here"
    )
    args = parser.parse_args()
    chosen = [case for case in cases() if re.search(args.only, str(case))]
    if not chosen:
        parser.error(f"no case matches {args.only}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.parallel) as pool:
        folder = Path(args.keep or scratch).resolve()
        results = list(pool.map(lambda case: run(case, folder), chosen))
    right = sum(right for right, _ in results)
    outcomes = [outcome for _, outcome in results if outcome]
    print(f"\n{right} of {len(results)} right")
    print(f"an innocent rank named in {sum(bool(outcome.innocents) for outcome in outcomes)}")
    print(f"more than one message in {sum(outcome.messages > 1 for outcome in outcomes)}")
    if delays := [outcome.delay_s for outcome in outcomes]:
        print(
            "from the stall threshold, or from the crash, to the message: "
            f"median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s"
        )
    raise SystemExit(right < len(results))


if __name__ == "__main__":
    main()
