"""Loading only the new part of the installed torch's own dumps."""

import pickle
import sys

import pytest

from fr_otel.recorder.ledger import Ledger
from fr_otel.recorder.tail import decode_from
from tests.harness.jobs import JOBS, launcher

pytestmark = pytest.mark.release

CODE = """
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, dtype in enumerate([torch.float32] * 7 + [torch.int64] * 2):
        for _ in range(300):
            dist.all_reduce(torch.ones(1, dtype=dtype))
        with open(f"dump-{name}", "wb") as file:
            file.write(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("dumps")) as launch:
        job = launch.prepare({"FR_OTEL": None, "TORCH_FR_BUFFER_SIZE": 2000})
        job.run([sys.executable, JOBS / "script.py", CODE]).succeeds()
    return [(job.folder / f"dump-{name}").read_bytes() for name in range(9)]


@pytest.mark.parametrize(("place", "record_id"), [(0, 250), (3, 900), (6, 1800), (7, 2000)])
def test_the_tail_is_that_of_the_whole_dump(dumps, place, record_id):
    whole = pickle.loads(dumps[place])
    whole["entries"] = [entry for entry in whole["entries"] if entry["record_id"] >= record_id]
    assert decode_from(dumps[place], record_id) == whole


def test_a_tail_that_needs_a_string_from_the_middle_is_refused_and_the_ledger_reads_all(dumps):
    assert decode_from(dumps[8], 2399) is None
    ledger = Ledger()
    for at, data in enumerate(dumps):
        ledger.absorb("gloo", ledger.decode("gloo", data)["entries"], at, 0)
    seen = [record.seq for record, _ in (*ledger.release(9, final=True), *ledger.open_records(9))]
    assert (sorted(seen), ledger.lost) == (list(range(1, 2701)), 0)
