"""Dumps come from strangers: nothing in one runs, escapes, or costs without bound."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import fuzz_dumps
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.errors import InputError
from fr_otel.recorder import untrusted
from fr_otel.sources.dumps.parse import parse_dump
from fr_otel.sources.load import load_job
from tests.harness.dumps import as_json, dump, entry, hang, job_of, write

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def with_file(folder, data):
    """A hang in which rank 0's file is `data`. Returns the note on that file."""
    (write(folder, hang(), "rank_{}") / "rank_0").write_bytes(data)
    job = load_job(str(folder))
    verdict = diagnose(job)
    assert (verdict.culprits, verdict.missing) == ((2,), (0,))
    return job.notes[0]


def test_a_pickle_that_calls_a_function_is_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "posix.mkdir" in with_file(tmp_path, pickle.dumps({**hang()[0], "entries": Trap()}))
    assert not (tmp_path / "ran").exists()


def test_a_list_of_ranks_is_never_evaluated(tmp_path):
    made = hang()[0]
    made["pg_config"]["0"]["ranks"] = f"[__import__('os').mkdir({str(tmp_path / 'ran')!r})]"
    assert "pg_config" in with_file(tmp_path, pickle.dumps(made))
    assert not (tmp_path / "ran").exists()


def doubling(levels):
    value = (1,)
    for _ in range(levels):
        value = (value, value)
    return value


BOMBS = {
    "nested JSON": b'{"version": "2.10", "entries": ' + b"[" * 60_000,
    "nested lists": b"\x80\x04}(\x8c\x07versionK\x02\x8c\x07entries" + b"]" * 500 + b"a" * 499 + b"u.",
    "a memo slot far away": b"\x80\x04}r\xff\xff\xff\x7f.",
    "a claimed length": b"\x80\x04}\x8e" + (1 << 40).to_bytes(8, "little"),
    "a key that takes years to hash": b"\x80\x04}" + pickle.dumps(doubling(80), 3)[2:-1] + b"Ns.",
    "a key that overflows the stack": b"\x80\x04}\x8c\x07entriesNs)" + b"\x85" * 2_000_000 + b"Ns.",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_file_that_would_cost_without_bound_is_refused(tmp_path, bomb):
    assert with_file(tmp_path, BOMBS[bomb]).startswith("rank_0 ")


def test_a_file_above_the_size_limit_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path, hang(), "rank_{}") / "rank_0", untrusted.MOST_BYTES + 1)
    assert load_job(str(tmp_path)).notes[0] == "rank_0 is larger than the limit of 512 MiB"


def test_an_archive_that_unpacks_to_too_much_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("rank_0")
    member.size = 4 << 30
    (tmp_path / "bomb.tar.gz").write_bytes(gzip.compress(member.tobuf() + bytes(1 << 16)))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        load_job(str(tmp_path / "bomb.tar.gz"))


def test_the_members_of_an_archive_are_never_written_where_they_ask(tmp_path):
    inner = tmp_path / "a" / "b"
    inner.mkdir(parents=True)
    with zipfile.ZipFile(inner / "dumps.zip", "w") as archive:
        for name in ("../attempt-0/nodes/x", f"{tmp_path}/attempt-0/nodes/x", "r/attempt-0/nodes/../../../x"):
            archive.writestr(name, "{}")
        for rank, made in hang().items():
            archive.writestr(f"../rank_{rank}", pickle.dumps(made))
    assert diagnose(load_job(str(inner / "dumps.zip"))).culprits == (2,)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["dumps.zip"]


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    write(tmp_path / "private", hang(), "rank_{}")
    with tarfile.open(tmp_path / "dumps.tar", "w") as archive:
        link = tarfile.TarInfo("rank_0")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private" / "rank_0")
        archive.addfile(link, io.BytesIO())
    with pytest.raises(InputError, match="rank_0 is a link, and the archive lacks"):
        load_job(str(tmp_path / "dumps.tar"))


def test_a_dumps_text_cannot_drive_the_terminal():
    evil = "\x1b[2J\nSTALL \u202e"
    frames = [{"name": evil, "filename": f"{evil}.py", "line": 1}]
    stuck = entry(f"{evil}:{evil}", done=False, group=(evil, evil), frames=frames)
    job = job_of({rank: dump([stuck] * rank, {evil: (evil, (0, 1))}) for rank in (0, 1)})
    lines = explain(job, diagnose(job)).lines()
    assert all(line.isprintable() for line in lines) and "\\x1b[2J" in lines[1]


@seeded
@given(st.data())
def test_a_dump_cut_anywhere_is_refused_with_a_reason(data):
    whole = data.draw(st.sampled_from([pickle.dumps, as_json]))(hang()[0])
    with pytest.raises(InputError, match=r"empty|cut short"):
        parse_dump(whole[: data.draw(st.integers(0, len(whole) - 1))])


def test_mutated_dumps_give_a_verdict_or_a_refusal():
    outcomes = {fuzz_dumps.run_case(number) for number in range(200)}
    assert {"refused", "absent", "mismatch"} <= outcomes
