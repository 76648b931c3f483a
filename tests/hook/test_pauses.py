import gc
import time
from collections import deque

import pytest
import torch

from fr_otel.hook.torch import pauses


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(pauses, "rows", deque())
    pauses.follow()
    yield pauses.rows
    pauses.stop_following()


class Slow:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        time.sleep(0.01)
        return 7

    def __del__(self):
        time.sleep(0.01)


def test_a_collection_is_noted_with_its_length(rows):
    garbage = [Slow()]
    garbage.append(garbage)
    del garbage
    gc.collect(1)
    pauses.gather()
    assert max(took_ns for _, took_ns, in_gc in rows if in_gc) >= 10**7


def test_a_loader_gives_its_batches_and_its_waits_are_noted_only_while_it_is_followed(rows):
    loader = torch.utils.data.DataLoader(Slow(), batch_size=None)
    assert list(loader) == [7]
    assert max(took_ns for _, took_ns, _ in rows) >= 10**7
    pauses.stop_following()
    rows.clear()
    assert list(loader) == [7] and not rows
