"""Folders and archives of dumps, as people have them."""

import os
import pickle
import shutil

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.sources.load import load_job
from tests.harness.dumps import as_json, dump, entry, hang, history, write
from tests.harness.sim.engine import START_NS


def read(path, **options):
    job = load_job(str(path), **options)
    verdict = diagnose(job)
    return verdict.culprits, verdict.missing, "\n".join(job.notes)


@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "trace_{}_host{node}",
        "rank_{}_3",
        "node{node}/comm_lib_trace_rank_{}",
    ],
)
def test_the_rank_is_found_in_any_name(tmp_path, name):
    assert read(write(tmp_path, hang(), name))[:2] == ((2,), ())


def test_ranks_are_ordered_as_numbers(tmp_path):
    assert read(write(tmp_path, hang(12, culprit=10), "rank_{}.json", as_json))[:2] == ((10,), ())


def test_other_files_are_passed_over_in_silence(tmp_path):
    write(tmp_path, hang())
    others = {
        "slurm-7.out": b"NCCL timeout\n",
        "config_1.json": b'{"version": 1, "lr": 0.1}',
        "manifest_2.json": b'{"version": "1", "entries": [{"path": "a"}]}',
        "index_9.json": b'{"version": 3, "entries": []}',
        "checkpoint_3.pkl": pickle.dumps({"optimizer": ValueError()}),
        "._comm_lib_trace_rank_0": b"\0\5\26\7",
        "rank_1.log": b"step 5\n",
        "empty": b"",
    }
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "trigger_0.pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling_5").symlink_to("nowhere")
    assert read(tmp_path) == ((2,), (), "")


@pytest.mark.parametrize("kind", ["zip", "bztar"])
def test_an_archive_is_read_like_its_folder(tmp_path, kind):
    folder = write(tmp_path / "job-77", hang(), "node{node}/rank_{}")
    assert read(shutil.make_archive(tmp_path / "dumps", kind, tmp_path, folder.name)) == ((2,), (), "")


def test_an_archive_cut_short_gives_the_files_before_the_cut(tmp_path):
    archive = tmp_path / "dumps.tar"
    shutil.make_archive(tmp_path / "dumps", "tar", write(tmp_path / "job", hang(culprit=1)))
    os.truncate(archive, archive.read_bytes().rindex(b"comm_lib_trace_rank_3") + 600)
    culprits, missing, notes = read(archive)
    assert (culprits, missing) == ((1,), (3,)) and "cut short" in notes


def test_one_file_alone_is_read_and_names_nobody(tmp_path):
    assert read(write(tmp_path, hang()) / "comm_lib_trace_rank_0")[:2] == ((), (1, 2, 3))


@pytest.mark.parametrize("encode", [pickle.dumps, as_json])
@pytest.mark.parametrize(("size", "problem"), [(0, "is empty"), (200, "is cut short")])
def test_a_cut_or_empty_file_is_reported_and_the_rest_are_used(tmp_path, encode, size, problem):
    os.truncate(write(tmp_path, hang(), "rank_{}", encode) / "rank_3", size)
    culprits, missing, notes = read(tmp_path)
    assert (culprits, missing) == ((2,), (3,)) and f"rank_3 {problem}" in notes


def test_two_files_that_differ_for_one_rank_are_both_named(tmp_path):
    write(tmp_path, hang(), "monday/rank_{}")
    write(tmp_path, {2: hang(culprit=0)[2]}, "friday/rank_{}")
    with pytest.raises(InputError, match="friday/rank_2 and monday/rank_2 are both dumps of rank 2"):
        read(tmp_path)


def test_a_copy_of_a_ranks_file_is_named_and_harmless(tmp_path):
    write(tmp_path, hang(), "rank_{}")
    write(tmp_path, {1: hang()[1]}, "rank_{}.json", as_json)
    culprits, _, notes = read(tmp_path)
    assert culprits == (2,) and "rank_1 and rank_1.json are both dumps of rank 1" in notes


def test_files_numbered_by_local_rank_are_refused_and_not_guessed_at(tmp_path):
    for rank, made in hang().items():
        write(tmp_path, {rank % 2: made}, f"node{rank // 2}/rank_{{}}")
    with pytest.raises(InputError, match="are both dumps of rank 0"):
        read(tmp_path)


def test_a_ranks_gloo_and_nccl_dumps_are_read_together(tmp_path):
    """Rank 1 misses the NCCL op only because it waits for rank 2 on gloo."""
    write(tmp_path, {**hang(), 1: hang(culprit=1)[1]}, "nccl_rank_{}")
    side = {"group": ("1", "side"), "pg_id": 0}
    on_gloo = {
        rank: dump(
            [*history(2, "gloo:barrier", **side), *[entry("gloo:barrier", 3, False, **side)] * waits], None
        )
        for rank, waits in ((1, True), (2, False))
    }
    assert read(write(tmp_path, on_gloo, "gloo_rank_{}"))[0] == (2,)


def test_the_world_size_comes_from_the_default_group(tmp_path):
    write(tmp_path, {rank: made for rank, made in hang(8).items() if rank < 6})
    assert read(tmp_path)[:2] == ((2,), (6, 7))


def test_the_world_size_may_be_given_where_the_dumps_do_not_state_it(tmp_path):
    write(tmp_path, {rank: dump([entry("gloo:barrier", done=False)], None) for rank in range(3)})
    culprits, _, notes = read(tmp_path)
    assert not culprits and "--world-size" in notes
    assert read(tmp_path, world_size=4)[:2] == ((3,), (3,))


def test_a_world_size_that_the_dumps_contradict_is_refused(tmp_path):
    with pytest.raises(InputError, match="given as 8, but the dumps are of a job with 4"):
        read(write(tmp_path, hang()), world_size=8)


def test_files_of_an_earlier_larger_job_are_left_out(tmp_path):
    write(tmp_path, hang(8, culprit=6))
    culprits, missing, notes = read(write(tmp_path, hang()))
    assert (culprits, missing) == ((2,), ()) and "ranks 4-7" in notes


def test_a_file_that_the_culprit_left_in_an_earlier_run_counts_as_missing(tmp_path):
    day_before = START_NS - 86_400 * 10**9
    old = history(90, time_created_ns=day_before, time_discovered_completed_ns=day_before + 1)
    culprits, missing, notes = read(write(tmp_path, {**hang(), 2: dump(old, 4)}))
    assert (culprits, missing) == ((2,), (2,)) and "earlier run" in notes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no fr-otel run and no Flight Recorder dump"),
        ({"rank_0": b"\0\1\2"}, "rank_0 is not a Flight Recorder dump"),
        ({"trace": pickle.dumps(hang()[0])}, "no rank in its name"),
    ],
)
def test_a_folder_with_nothing_usable_says_why(tmp_path, files, message):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_a_rank_is_not_blamed_for_a_missing_file_while_a_dump_lies_unplaced(tmp_path):
    write(tmp_path, hang(), "rank_{}")
    (tmp_path / "rank_2").rename(tmp_path / "trace")
    assert read(tmp_path)[:2] == ((), (2,))
    (tmp_path / "trace").unlink()
    assert read(tmp_path)[:2] == ((2,), (2,))
