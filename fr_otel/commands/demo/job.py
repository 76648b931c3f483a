"""Starts the demo's job under torchrun, reads what it says and serves, and leaves no process behind."""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import httpx

from fr_otel.host import proc
from fr_otel.model.errors import InputError
from fr_otel.text import printable

T = TypeVar("T")

RANKS = 4
# Five processes import torch at once, perhaps for the first time and from a slow disk.
_TIMEOUT_S = 240.0
_GRACE_S = 8.0
# A scheduler's variables, and the user's own settings, describe some other job.
_FOREIGN = ("FR_OTEL", "TORCH_", "TORCHELASTIC_", "PET_", "SLURM_", "OMPI_", "PMI", "KUBERNETES_", "MASTER_")
# Ranks and the agent leave the launcher's process group, so they are known by this variable.
_MARK = "DEMO_JOB_OF_FR_OTEL"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class DemoJob:
    """The running job: its launcher, its log, and the variable by which its processes are found."""

    def __init__(self, folder: Path, settings: Mapping[str, str]) -> None:
        self._log = folder / "job.log"
        self._mark = secrets.token_hex(8)
        environ = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
        direct = ",".join(filter(None, (environ.get("no_proxy") or environ.get("NO_PROXY"), "127.0.0.1")))
        environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "no_proxy": direct, _MARK: self._mark}
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        command += [
            "--master-addr=127.0.0.1",
            f"--master-port={_free_port()}",
            "--max-restarts=1",
            "train.py",
        ]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "train.py").write_bytes((files(__package__) / "train.py").read_bytes())
            log = self._log.open("wb")
        except OSError as error:
            raise InputError(
                f"cannot write to {printable(str(folder))}: {error.strerror}; give --output"
            ) from None
        with log:
            self._launcher = subprocess.Popen(
                command,
                cwd=folder,
                env={**environ, **settings},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, what: str, find: Callable[[], T | None]) -> T:
        """Calls `find` until it gives something. If the job ends first, the error quotes its log."""
        until = time.monotonic() + _TIMEOUT_S
        while not (found := find()):
            if (self._launcher.poll() is not None and not find()) or time.monotonic() > until:
                tail = self.output.strip().splitlines()[-25:]
                raise InputError(
                    "\n".join([f"the demo's job gave no {what}. The end of {self._log}:", *tail])
                )
            time.sleep(0.1)
        return found

    def first_line_with(self, words: str) -> list[str]:
        """A list of that one line of the log, or an empty list."""
        return [line.removeprefix("fr-otel: ") for line in self.output.splitlines() if words in line][:1]

    @property
    def has_succeeded(self) -> bool:
        return self._launcher.poll() == 0

    def message(self, title: str) -> list[str]:
        """The lines of fr-otel's message in the job's log that begins with `title`."""
        found = re.search(
            rf"^fr-otel: {title} .*\n(fr-otel: .*\n)*?fr-otel: evidence .*\n", self.output, re.M
        )
        return [line.removeprefix("fr-otel: ") for line in found[0].splitlines()] if found else []

    def scrape(self) -> str:
        """The agent's /metrics; empty while it serves none."""
        if found := re.search(r"metrics at (http://127\.0\.0\.1:\d+/metrics)", self.output):
            with contextlib.suppress(httpx.HTTPError):
                return httpx.get(found[1], timeout=5, trust_env=False).text
        return ""

    def _processes(self) -> list[int]:
        return [pid for pid in proc.numbers() if proc.environment(pid).get(_MARK) == self._mark]

    def close(self) -> None:
        """Cancels the job, as a scheduler would."""
        try:
            self._launcher.terminate()
            until = time.monotonic() + _GRACE_S
            while self._processes() and time.monotonic() < until:
                # An agent that has been scraped stays until its final state has been scraped too.
                self.scrape()
                time.sleep(0.1)
        finally:
            for pid in self._processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._launcher.wait()
