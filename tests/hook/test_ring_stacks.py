"""In a stall, the call paths of a real job's ops come from torch's own ring."""

import pytest

from fr_otel.model.history import FIRST_LETTER
from fr_otel.sources.load import load_job
from tests.harness.matrix import HEADLINE

CODE = """
    def reduce():
        dist.all_reduce(torch.ones(1))
    dist.init_process_group("gloo")
    for step in range(4):
        reduce()
        rank and step == 2 and wait_for("release")
        dist.barrier()
    show("imported:", "torch._inductor" in sys.modules, torch.__getattr__.__module__)
"""


@pytest.mark.release
def test_each_op_gets_its_path_and_its_line_with_no_import_in_the_job(launch):

    job = launch(script="script.py", args=[CODE], ranks=2, cold=True, env={"FR_OTEL_PROBE": 0})
    job.wait_for(HEADLINE)
    job.until(lambda: list(job.dir.glob("*/*/incident.json.gz")), "the incident in the folder")
    waiting = load_job(str(job.dir)).ranks[0]
    history = waiting.calls
    calls = [history.calls[ord(letter) - FIRST_LETTER] for letter in history.order]
    lines = [
        [history.frames[at].line for at in call.path if history.frames[at].file == "job.py"] for call in calls
    ]
    assert lines == [[6, 3], [8]] * 3
    assert history.channels == (("0", 6),)
    assert [record.site.line for record in waiting.records] == [3, 8] * 3
    job.tell("release")
    assert job.succeeds().output.count("imported: False torch") == 2
