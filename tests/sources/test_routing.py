"""Several paths, archives in archives, pipes, and runs among other files."""

import gzip
import io
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
from dataclasses import replace

import pytest

from fr_otel.commands.cli.main import main
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.runfolder.layout import AttemptHead, NodeReport
from fr_otel.runfolder.writer import RunWriter
from fr_otel.sources import inputs, routing
from fr_otel.sources.load import load_job
from fr_otel.sources.streams import zstd
from tests.diagnosis.live import idle, job
from tests.harness.dumps import as_json, hang, write


def read(*paths, **options):
    found = load_job(list(map(str, paths)), **options)
    verdict = diagnose(found)
    return verdict.culprits, verdict.missing, "\n".join(found.notes)


def pack(folder, archive, kind="w:gz"):
    with tarfile.open(archive, kind) as packed:
        packed.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


@pytest.fixture
def nodes(tmp_path):
    """Rank 1 is at fault, and node1 has ranks 2 and 3."""
    return write(tmp_path / "job", hang(culprit=1), "node{node}/fr_{}")


def save(root, ranks, agent="agent", run="llama"):
    writer = RunWriter(str(root), run, AttemptHead("0-ab", 4, 1), agent, 1e6)
    writer.open(keep=9)
    made = replace(job(*map(idle, ranks)), world_size=4, run=run)
    writer.write_node(NodeReport(agent, "host", made, 0, finished=True))
    # The dumps of a stall that cleared.
    write(writer.attempt / "dumps" / "nccl", hang(), "rank_{}")
    return writer.attempt


def test_the_files_that_a_shell_expands_are_read_as_their_folder_is(nodes, capsys):
    os.mkfifo(nodes / "node0" / "trigger.pipe")
    with pytest.raises(SystemExit, match="1"):
        main(["diagnose", *map(str, nodes.glob("node0/*")), str(nodes / "node1")])
    assert "rank 1 (node0) never entered" in capsys.readouterr().out


def test_an_archive_beside_a_loose_folder_is_read(nodes):
    pack(nodes / "node1", nodes / "node1.tgz")
    assert read(nodes) == ((1,), (), "")


def test_archives_in_archives_are_read(nodes, tmp_path):
    shutil.make_archive(nodes / "node0", "zip", nodes / "node0")
    shutil.rmtree(nodes / "node0")
    pack(nodes / "node1", nodes / "node1.tar.xz", "w:xz")
    archive = tmp_path / "all.tar.zst"
    archive.write_bytes(zstd.compress(pack(nodes, tmp_path / "all.tar", "w").read_bytes()))
    assert read(archive) == ((1,), (), "")


@pytest.mark.parametrize("name", ["fr_{}.gz", "rank_{}/trace.pkl.gz"])
def test_a_compressed_dump_is_read_whatever_its_name(tmp_path, name):
    assert read(write(tmp_path, hang(), name, lambda made: gzip.compress(pickle.dumps(made)))) == (
        (2,),
        (),
        "",
    )


@pytest.mark.parametrize("problem", ["7z", "large", "cut short", "not there"])
def test_ranks_are_not_blamed_while_a_file_that_may_hold_theirs_is_unread(tmp_path, monkeypatch, problem):
    write(tmp_path, hang(culprit=3), "node{node}/rank_{}")
    archive = pack(tmp_path / "node1", tmp_path / "node1.tgz")
    if problem == "7z":
        archive.write_bytes(b"7z\xbc\xaf\x27\x1c")
    elif problem == "large":
        monkeypatch.setattr(inputs, "_LARGEST_UNASKED", 10)
    elif problem == "cut short":
        os.truncate(archive, 40)
    else:
        archive.unlink()
        archive.symlink_to("/scratch/node1.tgz")
    culprits, missing, notes = read(tmp_path)
    assert (culprits, missing) == ((), (2, 3)) and "node1.tgz" in notes and problem in notes


def test_a_link_to_a_folder_is_followed_at_any_depth(nodes, tmp_path):
    (nodes / "more").mkdir()
    (nodes / "more" / "node1").symlink_to((nodes / "node1").rename(tmp_path / "elsewhere"))
    assert read(nodes) == ((1,), (), "")


def test_a_checkpoint_is_not_taken_for_an_archive(nodes):
    with zipfile.ZipFile(nodes / "model.pt", "w") as checkpoint:
        checkpoint.writestr("rank_0", pickle.dumps(hang()[0]))
    assert read(nodes) == ((1,), (), "")


def test_an_archive_is_read_from_standard_input(nodes, tmp_path, monkeypatch):
    pipe(monkeypatch, pack(nodes / "node1", tmp_path / "node1.tgz").read_bytes())
    assert read(nodes, "-") == ((1,), (), "")


def test_logs_are_streamed_from_wherever_they_are(nodes, tmp_path, monkeypatch):
    long = b"step\n" * 50_000
    (nodes / "node1" / "rank2.log.gz").write_bytes(gzip.compress(long))
    (nodes / "docker.json").write_bytes(b'{"log": "dumping entries of pg_status"}\n')
    write(nodes, {3: hang(culprit=1)[3]}, "node1/fr_{}", as_json)
    pack(nodes / "node1", nodes / "node1.tgz")
    pipe(monkeypatch, long + b"end\n")
    seen = {}
    monkeypatch.setattr(
        routing.logs, "add_logs", lambda made, logs: seen.update((n, s.read()) for n, s in logs) or made
    )
    assert read(nodes, "-")[:2] == ((1,), ())
    assert seen.pop("docker.json")
    assert seen == {"node1.tgz/node1/rank2.log.gz": long, "standard input": long + b"end\n"}


@pytest.mark.parametrize("packed", [False, True])
def test_a_run_is_preferred_however_deep_and_beside_whatever(tmp_path, packed):
    top = write(tmp_path / "ticket", hang(), "a/trace_{}")
    save(top.joinpath(*"bcdefghij"), range(4))
    culprits, missing, notes = read(pack(top, tmp_path / "ticket.tgz") if packed else top)
    assert (culprits, missing) == ((), ())
    assert "the run was read, and not" in notes and "a/trace_0" in notes and "rank_0" not in notes


def test_an_attempt_that_was_packed_from_inside_is_a_run(tmp_path):
    assert read(shutil.make_archive(tmp_path / "sent", "zip", save(tmp_path, range(4)))) == ((), (), "")


def test_the_kept_dumps_alone_point_to_their_run(tmp_path):
    attempt = save(tmp_path, range(4))
    assert read(attempt / "dumps") == ((2,), (), f"this is a part of the attempt {attempt}, which says more")


def test_a_nodes_packed_run_joins_the_loose_one(tmp_path):
    save(tmp_path / "node0", (0, 1), "first")
    save(tmp_path / "node1", (2, 3), "second")
    pack(tmp_path / "node1", tmp_path / "node1.tgz")
    assert read(tmp_path) == read(tmp_path / "node0", tmp_path / "node1.tgz") == ((), (), "")


def test_a_run_that_is_asked_for_is_found_in_an_archive_beside_others(tmp_path):
    save(tmp_path, range(4))
    pack(save(tmp_path, range(4), "other", "older").parent, tmp_path / "older.tgz")
    assert load_job(str(tmp_path), run="older").run == "older"


def test_archives_within_archives_share_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("fr_otel.sources.streams._ALWAYS_UNPACKED", 1 << 20)
    (tmp_path / "rank_0.gz.gz").write_bytes(gzip.compress(gzip.compress(b'{"entries": [' + b" " * (2 << 20))))
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        read(tmp_path)


def test_running_out_of_memory_is_a_refusal(nodes, monkeypatch, capsys):
    monkeypatch.setattr(routing.DumpFiles, "job", lambda *_: bytes(1 << 60))
    with pytest.raises(SystemExit, match="2"):
        main(["diagnose", str(nodes)])
    assert "too large for the memory" in capsys.readouterr().err
