import functools

import pytest

from tests.harness.native import shared_library
from tests.safety.plain import PROGRAMS, nursery_in


@pytest.fixture(scope="session")
def _nursery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("safety")
    with nursery_in(
        folder, {"LD_PRELOAD": str(shared_library(PROGRAMS / "mishaps.c", folder / "mishaps.so"))}
    ) as made:
        yield made


@pytest.fixture
def nursery(_nursery):
    yield _nursery
    _nursery.clear()


@pytest.fixture(scope="session")
def without_us(_nursery):
    """The finished job of that habit, with fr-otel off."""
    return functools.cache(lambda habit="ordinary": _nursery.start(habit, {"FR_OTEL": None}).finish())
