"""How long `fr-otel diagnose` takes over a large log, and how much memory it needs. Each is piped in."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from tests.harness.logs import encoded, nccl_hang, traceback

HANG = encoded(nccl_hang())
TRAINING = b"".join(
    b"[rank%d]:[titan] 2026-03-12 06:14:09,638 - root - INFO - step: %d  loss: 2.3017  tps: 6,117\n"
    % (n % 8, n)
    for n in range(10_000)
)
# What fills the log before the hang.
FILLINGS = {
    "training's own lines": TRAINING,
    "one line of progress bars": "\r 41%|████▏     | 410/1000 [10:02<14:27,  1.47s/it]".encode() * 20_000,
    "nothing but earlier hangs": HANG * 100,
    "tracebacks with no rank": encoded(traceback(None, "OSError: [Errno 104] retrying the read")) * 1000,
    "one line of near misses": b"[rank1]:[E ProcessGroupNCCL.cpp:1] [PG ID 0 [Rank 1] Watchdog caught "
    * 10_000,
}


def _parts(filling: bytes, size: int) -> Iterator[bytes]:
    yield from (filling for _ in range(size // len(filling)))
    yield b"\n" + encoded(nccl_hang(culprit=2, hour="09"))


def measure(name: str, parts: Iterator[bytes], culprit: int) -> None:
    command = [sys.executable, "-m", "fr_otel", "diagnose", "--json", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.writelines(parts)
        process.stdin.close()
        culprits = json.load(process.stdout)["culprits"]
        usage = os.wait4(process.pid, 0)[2]
    assert culprits == [culprit], culprits
    print(
        f"{name:<28}{usage.ru_utime + usage.ru_stime:6.1f} s of CPU {usage.ru_maxrss / 1000:6.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * 10**6
    for name, filling in FILLINGS.items():
        measure(name, _parts(filling, size), 2)
    measure("a hang of 4,096 ranks", iter([encoded(nccl_hang(3000, 4096))]), 3000)


if __name__ == "__main__":
    main()
