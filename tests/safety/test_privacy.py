"""Stacks, dumps and credentials stay with the job's user, and names stay text."""

import gzip
import os
import stat
import urllib.error

import pytest

from fr_otel import runtime
from fr_otel.runfolder import files
from tests.harness.jobs import scrape

HOSTILE = '../<b>"x\x1b[31m\n'
STRANGER = 4242


def test_a_hung_job_leaves_nothing_open_to_others(nursery, receiver):
    env = {"FR_OTEL_RUN": HOSTILE, "GROUP_DESC": HOSTILE, "OTEL_EXPORTER_OTLP_HEADERS": "token=hunter2"}
    receiver.answer = lambda _: (401, b"token hunter2 is wrong")
    job = nursery.start("named_group", {**receiver.env, **env})
    job.wait_for("rank 1 is training")
    job.tell("hang")
    job.wait_for("never entered")
    job.until(lambda: len(list(job.dir.glob("*/*/dumps/*/rank_*"))) == 2, "the dumps")

    url = job.metrics_urls[0]
    assert url.startswith("http://127.0.0.1:") and scrape(url.replace("metrics", "healthz")) == "ok\n"
    assert {line.partition("{")[0] for line in scrape(url).splitlines() if "host.py" in line} <= {
        "fr_verdict_culprit_info",
        "fr_job_state",
        "fr_rank_awaited_info",
        "fr_usual_step_part_seconds",
    }
    assert {sample.labels["run"] for sample in job.metrics()} == {job.said[0][4:].partition(": traces")[0]}
    for path in ("", "handler/dump_traceback", "metrics/../evidence"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            scrape(url.replace("metrics", path))
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in job.tmp.glob(".fr-otel-*")] == [0o700]

    job.finish().is_gone()
    (run,) = job.dir.iterdir()
    for path in (run, *run.rglob("*")):
        assert not path.stat().st_mode & 0o077, path
        data = b"" if path.is_dir() else path.read_bytes()
        assert b"hunter2" not in (gzip.decompress(data) if path.suffix == ".gz" else data)
    assert "401" in job.output and "hunter2" not in job.output and "\x1b" not in job.output


def made_first(path, how, tmp_path):
    if how == "link":
        (tmp_path / "theirs").mkdir(0o700)
        path.symlink_to(tmp_path / "theirs")
    elif os.geteuid():
        pytest.skip("only root can make a folder for another user")
    else:
        path.mkdir(0o700)
        os.chown(path, STRANGER, STRANGER)


@pytest.mark.parametrize("how", ["link", "another user's"])
def test_a_path_that_somebody_made_first_is_not_used(nursery, tmp_path, monkeypatch, how):
    parent = nursery.prepare().tmp
    monkeypatch.setenv("TMPDIR", str(parent))
    planted = parent / f".fr-otel-{os.geteuid()}"
    made_first(planted, how, tmp_path)

    assert runtime.socket_folder() != str(planted)
    with pytest.raises(OSError, match=r"another user|a link"):
        files.make_folder(planted)
