"""How much later a job's last rank has gone than it would without fr-otel.

python -m benchmarks.exits
"""

import contextlib
import os
import signal
import tempfile
import threading

from tests.harness.otlp import Receiver
from tests.safety.plain import nursery_in

# The job's habit, and what else is wrong.
CASES = (
    ("ordinary", ""),
    ("no_destroy", ""),
    ("raise", ""),
    ("pending_op", ""),
    ("ordinary", "the receiver hangs"),
    ("no_destroy", "the receiver hangs"),
    ("ordinary", "the agent is stopped"),
    ("raise", "the agent is stopped"),
)


def leaving_s(nursery, habit, fault, on):
    with contextlib.closing(Receiver()) as receiver:
        if "receiver" in fault:
            receiver.answer = lambda _: threading.Event().wait(30) or 503
        job = nursery.start(habit, {**receiver.env, "FR_OTEL": "1" if on else None})
        job.wait_for("rank 1 is training")
        agent = job.agent() if on else None
        if agent and "agent" in fault:
            os.kill(agent, signal.SIGSTOP)
        seconds = job.finish().leaving_s
        nursery.clear()
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder, nursery_in(folder) as nursery:
        for habit, fault in CASES:
            added = [
                leaving_s(nursery, habit, fault, True) - leaving_s(nursery, habit, "", False)
                for _ in range(3)
            ]
            print(f"{habit:11} {fault:21} {min(added):4.1f} to {max(added):4.1f} s", flush=True)


if __name__ == "__main__":
    main()
