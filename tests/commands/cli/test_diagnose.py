"""`fr-otel diagnose` as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fr_otel.runfolder.layout import AttemptHead, NodeReport
from fr_otel.runfolder.writer import RunWriter
from tests.diagnosis.live import around, idle, job
from tests.harness.dumps import dump, hang, history, write

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from fr_otel.commands.cli.main import main; main()"


def diagnose(*arguments, **env):
    command = [sys.executable, "-c", WITHOUT_TORCH, "diagnose", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env}, check=False)


def save(root, run, made, started_s):
    writer = RunWriter(str(root), run, AttemptHead("0-ab", 4, started_s * 10**9), "agent", 1e6)
    writer.open(keep=9)
    writer.write_node(NodeReport("agent", "node-0", made, 0))
    os.utime(next(root.glob(f"{run}/*/attempt.json")), (started_s, started_s))


@pytest.fixture
def runs(tmp_path):
    save(tmp_path / "runs", "older", job(*map(idle, range(4))), 1_700_000_000)
    save(tmp_path / "runs", "newer", around(idle(3)), 1_700_000_600)
    return tmp_path / "runs"


def test_a_hang_is_told_in_words_with_status_1(tmp_path):
    result = diagnose(write(tmp_path, hang()))
    assert (result.returncode, result.stderr) == (1, "")
    assert "rank 2 never entered all_reduce #6 on default_pg [0, 1, 2, 3]" in result.stdout
    assert "assumes that the job was stuck" in result.stdout


def test_a_healthy_job_has_status_0(tmp_path):
    assert diagnose(write(tmp_path, {rank: dump(history(3), 2) for rank in (0, 1)})).returncode == 0


def test_json_has_the_verdict_and_every_field_is_documented(tmp_path):
    found = json.loads(diagnose(write(tmp_path, {r: d for r, d in hang().items() if r}), "--json").stdout)
    expected = {
        "verdict": "absent",
        "culprits": [2],
        "waiting": [1, 3],
        "missing": [0],
        "confidence": "certain",
    }
    assert found.items() >= expected.items()
    page = (Path(__file__).parents[3] / "docs" / "json.md").read_text()
    evidence = found["evidence"]
    assert {*found, *evidence, *evidence["stalls"][0], *evidence["ranks"][0]} <= set(
        re.findall(r"`(\w+)`", page)
    )


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere", "does not exist"), (".", "no Flight Recorder dump")]
)
def test_nothing_to_read_has_status_2_and_one_line(tmp_path, name, message):
    result = diagnose(tmp_path / name, "--json")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_a_world_size_that_is_no_count_is_refused(tmp_path):
    result = diagnose(tmp_path, "--world-size", "0")
    assert result.returncode == 2 and "whole number" in result.stderr


def test_without_a_path_it_reads_the_newest_run(runs):
    assert json.loads(diagnose("--json", FR_OTEL_DIR=str(runs)).stdout)["culprits"] == [3]


def test_a_run_is_chosen_by_its_name(runs):
    assert json.loads(diagnose(runs, "--run", "older", "--json").stdout)["culprits"] == []
    assert "it has newer, older" in diagnose(runs, "--run", "oldest").stderr


@pytest.mark.parametrize(("kind", "inner"), [("gztar", "newer"), ("zip", ".")])
def test_a_packed_run_is_read(runs, kind, inner):
    archive = shutil.make_archive(runs.parent / "packed", kind, runs / inner)
    found = json.loads(diagnose(archive, "--json").stdout)
    assert (found["culprits"], found["evidence"]["location"]) == ([3], archive)
