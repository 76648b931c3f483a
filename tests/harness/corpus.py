"""Records the accuracy cases as real gloo jobs, for tests/test_corpus.py to replay.

python -m tests.harness.corpus [PART_OF_A_NAME ...]
"""

import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fr_otel.agent.recording import SWITCH
from tests.harness import matrix, mistakes, recordings
from tests.harness.jobs import STALL_SECONDS, launcher

FOLDER = Path(__file__).parents[1] / "corpus"
_AT_ONCE, _PATIENCE_S = 2, 30
# Each fault twice, on different workloads and ranks, and on one node and on two.
_CUT = [
    matrix.Case(
        matrix.WORKLOADS[(row + 2 * turn) % len(matrix.WORKLOADS)], fault, ((row + turn) % 4,), 1 + turn
    )
    for row, fault in enumerate(matrix.KINDS)
    for turn in (0, 1)
]
CASES = {str(case): case for case in (*mistakes.MISTAKES, *_CUT)}


def path_of(name):
    return FOLDER / f"{name}.json.xz"


def record(name):
    """A case that goes wrong is recorded too. Its replay then fails, and shows why."""
    case, jobs = CASES[name], []
    with tempfile.TemporaryDirectory() as folder:

        def recorded(*args, env, **options):
            jobs.append(launch(*args, env={**env, SWITCH: folder}, **options))
            return jobs[0]

        with launcher(folder) as launch, contextlib.suppress(AssertionError):
            if isinstance(case, matrix.Case):
                matrix.play(recorded, case)
            elif mistakes.play(recorded, case, _PATIENCE_S)[1]:
                # A replay with abort on has to see what follows the message.
                time.sleep(STALL_SECONDS)
            elif case.ends:
                jobs[0].tell("release")
                jobs[0].succeeds()
        size = path_of(name).write_bytes(recordings.packed(recordings.read(folder), jobs[0].folder))
        words = [line.split()[0] for line in jobs[0].said if line.split()[0].isupper()]
        print(f"{name}: {size / 1000:.0f} kB, {' '.join(words)}", flush=True)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(record, (name for name in CASES if any(part in name for part in sys.argv[1:] or [""]))))
