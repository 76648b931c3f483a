"""Runs one module of checks in another process, and perhaps on another Python.

As a script it loads this very copy of the package by its path, as the agent does.
"""

import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

_TIMEOUT_S = 180


class ChildFailed(Exception):
    """The child process gave no findings. The message says why."""


def run_in_child(python: str, module: str, environ: Mapping[str, str]) -> list[list[Any]]:
    """The rows that `fr_otel.commands.doctor.<module>.findings()` yields."""
    try:
        done = subprocess.run(
            [python, __file__, module],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise ChildFailed(f"cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"did not finish in {_TIMEOUT_S} s") from None
    try:
        rows: list[list[Any]] = json.loads(done.stdout.splitlines()[-1])["findings"]
    except (ValueError, IndexError, KeyError, TypeError):
        status = done.returncode
        how = f"status {status}" if status >= 0 else signal.strsignal(-status)
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ChildFailed(f"gave no answer ({how}){last_line and ': '}{last_line}") from None
    return rows


def _main(module: str) -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    folder = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location(
        "fr_otel", os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec and spec.loader
    sys.modules["fr_otel"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    findings = list(importlib.import_module(f"fr_otel.commands.doctor.{module}").findings())
    print(f"\n{json.dumps({'findings': findings})}", flush=True)
    # An exporter's threads must not keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1])
