"""Finds the real programs that tests run. `python -m tests.harness.fetch_servers` fetches them."""

import os
import shutil
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
SERVERS = REPO / ".servers"
BIN = SERVERS / "bin"
# Where the fetched Alertmanager looks for its templates, from its working directory.
ALERTMANAGER_TEMPLATES = "root/share/prometheus/alertmanager"


def find(name):
    """The fetched program, else the one on PATH, else None."""
    found = shutil.which(name, path=BIN) or shutil.which(name)
    return Path(found) if found else None


def program(name):
    """The program's path. Without it the test is skipped, or fails where CI is set."""
    import pytest

    if found := find(name):
        return found
    reason = f"{name} is neither in .servers nor on PATH; see `python -m tests.harness.fetch_servers`"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
