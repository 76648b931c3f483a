"""What the hook relies on, checked in the installed torch. CUDA builds import without a GPU."""

import inspect
import json
import pickle
import sys

import pytest

from tests.harness.jobs import JOBS

pytestmark = pytest.mark.release

READ = """
import json, pickle, tempfile
from fr_otel.host.worker_server import ask_worker_server
from fr_otel.hook.torch import control_plane, recorders
path = tempfile.mktemp()
control_plane.start_worker_server(path)
found = recorders.find(sys.argv[2])
status, ring = pickle.loads(found.status()), pickle.loads(found.ring())
fetched = json.loads(ask_worker_server(path, found.server_request) or "null")
show("found", json.dumps([found.name, found.frees_gil, found.server_request, [*status], [*ring], fetched]))
"""


@pytest.fixture(scope="module")
def torch():
    import torch.distributed

    return torch


def needs_nccl(torch):
    if not torch.distributed.is_nccl_available():
        pytest.skip("this build has no NCCL; `make test-matrix` runs it on those that have")


def read(launch, backend):
    job = launch.prepare({"FR_OTEL": None}).run([sys.executable, JOBS / "script.py", READ, backend])
    name, frees_gil, request, status, ring, fetched = json.loads(job.wait_for(r"found (\[.*)")[1])
    assert frees_gil and "entries" not in status and {"entries", "pg_status"} <= set(ring)
    return name, request, fetched


def test_gloos_recorder_is_read_without_the_gil(launch, torch):
    name, _, fetched = read(launch, "gloo")
    assert name == "gloo"
    # The server has had this handler since 2.10.
    assert fetched is None if torch.__version__ < "2.10" else "pg_status" in fetched


def test_nccls_recorder_is_read_without_the_gil_and_the_server_answers(launch, torch):
    needs_nccl(torch)
    name, request, fetched = read(launch, "nccl")
    assert "pg_status" in fetched
    if torch.__version__ < "2.15":
        assert (name, request) == ("nccl", "dump_nccl_trace_json?includecollectives=false")
    else:
        assert name == "nccl2"


def test_the_bindings_take_the_arguments_that_are_passed_where_the_symbol_is_absent(torch):
    needs_nccl(torch)
    c10d = torch._C._distributed_c10d
    assert "pg_status" in pickle.loads(c10d._dump_nccl_trace(False, False, False))
    if torch.__version__ < "2.15":
        assert hasattr(c10d.ProcessGroupNCCL, "uid")
        assert hasattr(c10d.ProcessGroupNCCL, "_get_sequence_number_for_group")
    else:
        assert "pg_status" in pickle.loads(c10d._dump_fr_trace(False, False, False, "nccl2"))


def test_a_graph_capture_goes_through_the_methods_that_are_followed(torch):
    assert {"capture_begin", "capture_end"} <= vars(torch.cuda.CUDAGraph).keys()
    assert ".capture_begin(" in inspect.getsource(torch.cuda.graph.__enter__)
    assert ".capture_end(" in inspect.getsource(torch.cuda.graph.__exit__)
