import grp
import os
import stat

import pytest

from fr_otel import stderr
from fr_otel.runfolder.layout import NodeHistory
from tests.commands.history.past import GPU, attempt, hang

# Root may give a file to any group, and others only to their own.
GID = 4321 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]


@pytest.fixture(autouse=True)
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(stderr, "say_once", lambda line, key: lines.append(line))
    return lines


def modes(root):
    return {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}


@pytest.mark.parametrize("by_name", [False, True])
def test_the_group_may_read_all_of_a_run_and_write_nothing(tmp_path, by_name):
    gid, group = (os.getegid(), grp.getgrgid(os.getegid()).gr_name) if by_name else (GID, str(GID))
    root = tmp_path / "runs"
    writer = attempt(root, "run", 0, 100, hang(30, (3,), GPU), unix_group=group)
    writer.write_history(NodeHistory(()))
    writer.write_capped(writer.attempt / "dumps" / "gloo" / "rank_0", b"")
    assert modes(root) == {0o750, 0o640}
    assert {path.stat().st_gid for path in (root, *root.rglob("*"))} == {gid}


def test_a_folder_of_runs_is_opened_and_its_earlier_attempts_stay_private(tmp_path):
    root = tmp_path / "runs"
    earlier = attempt(root, "run", 0, 100).attempt
    assert modes(root) == {0o700, 0o600}
    attempt(root, "run", 200, 300, number=2, unix_group=str(GID))
    assert modes(earlier) == {0o700, 0o600}
    assert all(path.stat().st_mode & stat.S_IRGRP for path in (root, root / "run", root / "run" / "run.json"))


def test_a_folder_with_other_things_in_it_stays_closed_and_the_log_says_so(tmp_path, said):
    (tmp_path / "diary.txt").touch()
    tmp_path.chmod(0o700)
    attempt(tmp_path, "run", 0, 100, unix_group=str(GID))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert said[0].endswith(f"its members cannot enter {tmp_path}")


@pytest.mark.parametrize(("group", "cause"), [("no-such-group", "no such group"), ("9" * 30, "refuses")])
def test_with_a_group_that_cannot_be_used_the_evidence_is_written_and_private(tmp_path, said, group, cause):
    writer = attempt(tmp_path / "runs", "run", 0, 100, unix_group=group)
    assert modes(tmp_path / "runs") == {0o700, 0o600} and len(list((writer.attempt / "nodes").iterdir())) == 2
    assert cause in said[0]
