"""The `code.*` attributes of real jobs' spans."""

import json
import re
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.harness.jobs import JOBS

SCRIPT = JOBS / "placed.py"
LINES = {
    int(found[1]): number
    for number, line in enumerate(SCRIPT.read_text().splitlines(), 1)
    if (found := re.search(r"# issues (\d+)", line))
}
IN_A_GRAPH = 15


def places(receiver):
    """For each size of all_reduce, where its spans say that it came from."""
    found = {}
    for span in receiver.spans:
        values = span.attributes
        if span.rank is not None and values["collective.op"] == "all_reduce":
            size = json.loads(values["collective.input_shapes"])[0][0]
            found.setdefault(size, set()).add((values.get("code.file.path"), values.get("code.line.number")))
    return found


@pytest.mark.release
@pytest.mark.parametrize("probe", [None, "0"], ids=["as on gloo", "without the probe, as on NCCL"])
def test_spans_name_the_users_line_also_under_backward_and_compile(probe, launch, receiver):
    launch(script=SCRIPT.name, ranks=2, env={**receiver.env, "FR_OTEL_PROBE": probe}).succeeds()
    found = places(receiver)
    # Only the probe sees an op that a compiled graph issues. Without it there is no line, not a wrong one.
    compiled = {(str(SCRIPT), LINES[IN_A_GRAPH] - above) for above in range(5)}
    assert found.pop(IN_A_GRAPH) <= (
        {*compiled, (None, None)} if probe or Version(version("torch")) >= Version("2.16") else compiled
    )
    assert found == {size: {(str(SCRIPT), line)} for size, line in LINES.items() if size != IN_A_GRAPH}


def test_call_sites_can_be_turned_off(launch, receiver):
    launch("ddp", ranks=2, steps=2, env={**receiver.env, "FR_OTEL_CALL_SITES": "0"}).succeeds()
    assert receiver.spans
    assert not [name for span in receiver.spans for name in span.attributes if name.startswith("code.")]
