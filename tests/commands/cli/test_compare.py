"""`fr-otel compare`, and the SLOWER line of a real job."""

import json
from dataclasses import replace

import pytest

from fr_otel.commands.cli.main import main
from fr_otel.commands.compare.output import as_json, as_text
from fr_otel.commands.compare.sides import Side
from fr_otel.model.step_time import OpTime, StepTime
from tests.harness.prometheus import otlp_store, prometheus


def compare(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(["compare", *map(str, args)])
    said = capsys.readouterr()
    return stop.value.code, said.out + said.err


def side(gather_s, line):
    ops = OpTime("dp", "all_reduce", "f (a.py:1)", 0.01), OpTime("dp", "all_gather", line, gather_s)
    return Side("run", "1", StepTime(0.095 + gather_s, 0.0, ops), 8, ("2.13",), ("2.27",), ("h1", "h2"))


def test_the_largest_change_comes_first_even_if_its_line_has_moved_and_changes_of_the_set_up_are_named():
    a = side(0.005, "f (a.py:2)")
    b = replace(side(0.338, "f (a.py:9)"), torch=(), nccl=("2.28",), hosts=("h1", "h3"))
    found, text = as_json(a, b), "\n".join(as_text(a, b))
    assert (found["step_time_ratio"], found["changed"]) == (4.33, ["nccl", "hosts"])
    assert [*found["parts"][0].values()] == ["collective", "dp", "all_gather", "f (a.py:9)", 0.005, 0.338]
    assert as_json(b, a)["parts"][0]["op"] == "all_gather"
    assert "+333 ms  5 ms    338 ms  all_gather on dp in f (a.py:9)" in text and "Only in B: h3." in text


def test_a_run_that_is_not_there_is_an_error(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("FR_OTEL_DIR", str(tmp_path / "none"))
    status, said = compare(capsys, tmp_path, "b")
    assert status == 2 and "is no run's folder" in said


@pytest.mark.extended
def test_a_real_job_tells_of_its_slower_input_and_its_folder_and_prometheus_compare_alike(
    launch, tmp_path, capsys
):
    with prometheus(tmp_path, rules=()) as server, otlp_store(tmp_path, server) as endpoint:
        env = {"OTEL_METRICS_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": endpoint}
        env |= {"FR_OTEL_STALL_SECONDS": 3, "OTEL_TRACES_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}

        def run(name, *more):
            args = ["ddp", "--step-seconds=0.06", *more]
            return launch(script="paced.py", args=args, ranks=2, env=env | {"FR_OTEL_RUN": name}).succeeds()

        before = run("before", "--steps=30")
        after = run("after", "--steps=100", "--slow=0,1", "--where=loader", "--adds=3", "--since=40")
        folders = before.dir / "before", after.dir / "after"
        found = [
            json.loads(compare(capsys, *args, "--json")[1])
            for args in (folders, ("before", "after", "--prometheus", server.url))
        ]
        print(compare(capsys, *folders)[1], *after.said, sep="\n")

    (line,) = (line for line in after.said if line.startswith("SLOWER "))
    assert "input grew most" in line
    for one in found:
        assert one["step_time_ratio"] > 1.5 and one["parts"][0]["part"] == "input"
        assert one["a"]["torch"] and one["a"]["hosts"] and one["changed"] == []
        assert any(part["op"] == "all_reduce" and "paced.py" in part["line"] for part in one["parts"])
    assert found[0]["step_time_ratio"] == pytest.approx(found[1]["step_time_ratio"], rel=0.01)
