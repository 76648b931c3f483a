"""Records the accuracy cases as real gloo jobs, for tests/test_corpus.py to replay.

python -m tests.harness.corpus [PART_OF_A_NAME ...]
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from fr_otel.agent.recording import SWITCH
from tests.harness import matrix, mistakes, recordings
from tests.harness.jobs import STALL_SECONDS, launcher

FOLDER = Path(__file__).parents[1] / "corpus"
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


def record(case):
    """Returns the packed recording, and what the agents said while it was made."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, {SWITCH: folder}):
        jobs = []
        # A case that goes wrong is recorded too: its replay then fails, and shows why.
        with launcher(folder) as launch, contextlib.suppress(AssertionError):
            play = mistakes.play if isinstance(case, mistakes.Mistake) else matrix.play
            found = play(lambda *args, **options: jobs.append(launch(*args, **options)) or jobs[-1], case)
            if play is mistakes.play and found[1] is None:
                jobs[0].tell("release")
                jobs[0].succeeds()
            elif play is mistakes.play:
                # A replay with abort on needs to see what follows the message.
                time.sleep(STALL_SECONDS)
        return recordings.packed(recordings.read(folder), jobs[0].folder), jobs[0].said


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, case in CASES.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            data, said = record(case)
            path_of(name).write_bytes(data)
            words = [line.split()[0] for line in said if line.split()[0].isupper()]
            print(f"{name}: {len(data) / 1000:.0f} kB, {' '.join(words)}", flush=True)
