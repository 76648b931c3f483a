import pytest

from fr_otel.commands.attach import observe
from fr_otel.host import ras
from fr_otel.sources.stacks import spy


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine any look may take longer than a user would wait."""
    for module, names in ((observe, "_LOOK_S _RAS_S _SOURCE_S"), (spy, "_TIMEOUT_S"), (ras, "_GREETING_S")):
        for name in names.split():
            monkeypatch.setattr(module, name, 120.0)
