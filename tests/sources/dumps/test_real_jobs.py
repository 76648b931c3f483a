"""Dumps that torch itself wrote, in real gloo jobs that never had fr-otel."""

import pytest

from fr_otel.model.errors import InputError
from tests.harness.matrix import verdict_of

extended = pytest.mark.extended


@pytest.mark.parametrize(
    ("workload", "fault", "kind", "culprits"),
    [
        ("tp_dp", "sleep", "absent", (1,)),
        ("fsdp2", "skip", "mismatch", (1,)),
        # The ranks that wait in a recv left no record of it, and look just like the culprit.
        ("pipeline", "sleep", "healthy", ()),
        pytest.param("ddp", "sleep", "absent", (1,), marks=extended),
        pytest.param("moe", "wrong_op", "mismatch", (1,), marks=extended),
        pytest.param("ddp", "opposite_order", "deadlock", (1,), marks=extended),
    ],
)
def test_a_hang_gets_its_verdict_from_pickle_and_from_json(launch, workload, fault, kind, culprits):
    env = {"FR_OTEL": "0", "TORCH_FR_BUFFER_SIZE": 2000}
    job = launch(script="plain_dumps.py", args=[workload], fault=fault, culprit=1, env=env)
    struck_s = float(job.wait_for(r"fault on rank 1 at ([\d.]+)")[1])

    def verdicts():
        files = list(job.folder.glob("*/comm_lib_trace_rank_*"))
        if sum(file.stat().st_mtime > struck_s + 1 for file in files) < 8:
            return None
        try:
            found = [verdict_of(job.folder / form) for form in ("pickle", "json")]
        except InputError:
            return None
        return all((v.kind.value, v.culprits) == (kind, culprits) for v in found) and found

    for verdict in job.until(verdicts, f"{kind} {culprits}", timeout=60):
        assert verdict.missing == ()
        assert kind != "healthy" or (verdict.confidence.value == "inferred" and "recv" in verdict.reason)
