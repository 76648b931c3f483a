"""What the fuzzers share: numbered cases, a memory cap, and each finding told once."""

import argparse
import itertools
import os
import resource
import time
import traceback
from collections import Counter

MEMORY_CAP = 1 << 30


def campaign(run_case, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="the first case's number")
    parser.add_argument("--only", type=int, metavar="CASE")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    if args.only is not None:
        print(run_case(args.only))
        return
    outcomes, findings = Counter(), set()
    deadline = time.monotonic() + args.seconds
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(args.seed)):
        started = sum(os.times()[:4])
        try:
            outcomes[run_case(number)] += 1
            if sum(os.times()[:4]) - started > 10:
                raise TimeoutError("over 10 s of CPU")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{frame.filename}:{frame.lineno} {type(error).__name__}") not in findings:
                findings.add(place)
                print(f"case {number}: {place}: {error!a:.200}", flush=True)
    print(f"{number - args.seed + 1} cases, {len(findings)} findings; {dict(outcomes)}")
    raise SystemExit(bool(findings))
