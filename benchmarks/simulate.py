"""Checks the judge's properties on many random jobs, and prints each that breaks one.

python -m benchmarks.simulate [--jobs 200] [--first 0] [--only hang] [--show]
"""

import argparse
import sys
import tempfile
import time

from tests.harness.sim.draw import draw
from tests.harness.sim.properties import PROPERTIES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="for each property")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", type=int, default=6, help="the most in a job")
    parser.add_argument("--only", default="", help="a part of a property's name")
    parser.add_argument("--show", action="store_true", help="print a failing job's log")
    args, failures = parser.parse_args(), 0
    for check, events in PROPERTIES.items():
        if args.only not in check.__name__:
            continue
        broken, began_s = 0, time.process_time()
        for seed in range(args.first, args.first + args.jobs):
            case = draw(seed, events, args.ranks)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(case, folder)
                except AssertionError as error:
                    broken += 1
                    about = f"{case.event} {case.backend} {','.join((*case.ways, *case.beside))}"
                    text = f"{error}\n{case}" if args.show else str(error).partition("\n")[0]
                    print(f"  seed {seed} ({about}): {text}", flush=True)
        failures += broken
        print(
            f"{check.__name__}: {broken} of {args.jobs} jobs broke it ({time.process_time() - began_s:.0f} s)"
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
