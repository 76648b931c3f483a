"""The run's folder: what survives, what is removed, and that a released one still opens."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.runfolder import kept_dumps
from fr_otel.runfolder.layout import AttemptHead, NodeReport
from fr_otel.runfolder.reader import read_run
from fr_otel.runfolder.writer import RunWriter
from tests.diagnosis.live import idle, job
from tests.harness.dumps import dump, history
from tests.harness.matrix import read_verdicts, verdict_of

FORMAT_1 = Path(__file__).with_name("format-1.tar.gz")


def writer_of(root, run, number=0, keep=50, finished=True, most_bytes=1e6):
    writer = RunWriter(str(root), run, AttemptHead(f"{number}-ab", 1, number), "agent", most_bytes)
    writer.open(keep)
    writer.write_node(NodeReport("agent", "host", job(idle(0)), 0, finished=finished))
    os.utime(writer.attempt / "attempt.json", (number, number))
    return writer


def kept(job):
    return job.until(
        lambda: len(paths := sorted(job.dir.glob("*/*/dumps/gloo/rank_*"))) == 4 and paths, "dumps"
    )


@pytest.mark.extended
def test_after_sigkill_of_everything_the_verdict_stands_and_torchfrtrace_reads_the_dumps(launch):
    hung = launch("tp_dp", fault="sleep", culprit=3)
    hung.wait_for("STALL")
    folder = kept(hung)[0].parent
    hung.kill()

    assert verdict_of(hung.dir).culprits == verdict_of(folder).culprits == (3,)
    command = [Path(sys.executable).with_name("torchfrtrace"), folder, "--prefix", "rank_", "-j"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "all_gather" in done.stdout + done.stderr, done.stderr


def test_kept_dumps_honour_torchs_settings_and_its_own_files_are_left_alone(launch, tmp_path):
    env = {
        "TORCH_INCLUDE_ONLY_ACTIVE": 1,
        "TORCH_INCLUDE_STACK_TRACE": 0,
        "TORCH_FR_DUMP_TEMP_FILE": tmp_path / "own",
    }
    dumps = [pickle.loads(path.read_bytes()) for path in kept(launch(fault="sleep", env=env))]

    assert [len(found["entries"]) for found in dumps] == [1, 1, 0, 1]
    assert "frames" not in dumps[0]["entries"][0]
    assert dumps[0]["pg_config"]["0"]["ranks"] == "[0, 1, 2, 3]"
    assert not list(tmp_path.glob("own*"))


def test_a_dump_is_never_replaced_by_a_smaller_one(tmp_path):
    writer, counts = writer_of(tmp_path, "run"), []
    for count in (5, 2, 7):
        data = pickle.dumps(dump(history(count), 2))
        kept_dumps.keep(writer, kept_dumps.KeptDump(0, "nccl", data, 0, {}, {}), {})
        counts.append(len(pickle.loads((writer.attempt / "dumps/nccl/rank_0").read_bytes())["entries"]))
    assert counts == [5, 5, 7]


def test_beyond_the_cap_dumps_are_refused_and_the_state_is_still_written(tmp_path):
    writer = writer_of(tmp_path, "run", most_bytes=10)
    with pytest.raises(OSError, match="FR_OTEL_MAX_MB"):
        writer.write_capped(writer.attempt / "dumps/gloo/rank_0", b"x" * 100)
    assert len(read_run(tmp_path).ranks) == 1


def test_retention_removes_only_our_files_of_old_runs_that_have_ended(tmp_path):
    (tmp_path / "mine").mkdir()
    writer_of(tmp_path, "oldest", 1)
    (writer_of(tmp_path, "annotated", 2).attempt / "notes.txt").touch()
    writer_of(tmp_path, "running", 3, finished=False)
    writer_of(tmp_path, "recent", 4)
    writer_of(tmp_path, "new", 5, keep=2)

    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "annotated",
        "mine",
        "new",
        "recent",
        "running",
    ]
    assert [path.name for path in (tmp_path / "annotated").rglob("*") if path.is_file()] == ["notes.txt"]


def test_a_later_format_is_refused_with_what_to_do(tmp_path):
    writer_of(tmp_path, "run")
    (tmp_path / "run/run.json").write_text('{"maker": "fr-otel", "format": 2, "run": "run"}')
    with pytest.raises(InputError, match="upgrade fr-otel"):
        read_run(tmp_path)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """A real job on two launchers, killed while rank 3 hung. The file is never to be made again."""
    subprocess.run(["tar", "-xzf", FORMAT_1, "-C", tmp_path], check=True)
    found = read_run(tmp_path, history=True)
    verdict, culprit = diagnose(found), found.ranks[3]

    assert (found.run, found.world_size, found.limits.stall_s) == ("format-1", 4, 3)
    assert (verdict.kind.value, verdict.culprits, verdict.waiting) == ("absent", (3,), (0, 1, 2))
    assert [len(rank.records) for rank in found.ranks] == [32, 32, 29, 28]
    assert {view.desc: view.ranks for view in culprit.groups}["mesh_tp"] == (2, 3)
    assert (culprit.stack[0].function, culprit.step, culprit.host) == ("load_batch", 3, "node-0")
    assert "pytorch.wait_counter.c10d.init_process_group" in {counter.name for counter in culprit.counters}
    assert all(record.duration_ns and record.payload.size_bytes and record.site for record in culprit.records)
    assert [saved.verdict.culprits for saved in read_verdicts(tmp_path)] == [(3,)]
    assert verdict_of(next(tmp_path.glob("*/*/dumps/gloo"))).culprits == (3,)
