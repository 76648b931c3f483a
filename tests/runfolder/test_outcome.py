import pytest

from fr_otel.diagnosis.recurrence import failed_attempt
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder import files
from fr_otel.runfolder.layout import INCIDENT_FILE, AttemptHead, Incident, SavedVerdict
from fr_otel.runfolder.writer import RunWriter
from tests.commands.history.past import GPU
from tests.diagnosis.live import idle, job

WHOLE, PART = job(*map(idle, range(4))), job(idle(2), idle(3), partial=True)
NAMED = Verdict(VerdictKind.CRASHED, culprits=(1,), cause=GPU)


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setattr("fr_otel.runfolder.outcome._TERMINATION_LOG", tmp_path / "termination-log")
    opened = RunWriter(str(tmp_path), "run", AttemptHead("0-ab", 4, 1), "agent", 1e6)
    opened.open(keep=9)
    return opened


def save(writer, verdict, seen=WHOLE):
    writer.write_outcome(SavedVerdict(1, verdict, ()), failed_attempt(seen, verdict, 1))
    return (writer.attempt.parent / "verdict.env").read_text()


def test_a_node_that_names_nobody_leaves_the_culprits_word_standing(writer):
    for verdict in (Verdict(VerdictKind.CRASHED), NAMED):
        save(writer, verdict)
    assert "FR_OTEL_DOMAIN=machine\n" in save(writer, Verdict(VerdictKind.CRASHED))


def test_the_first_rank_to_fail_is_no_longer_named_once_all_have_failed_alike(writer):
    save(writer, NAMED)
    assert "FR_OTEL_HOSTS=\n" in save(writer, Verdict(VerdictKind.CRASHED, failed_alike=(0, 1, 2, 3)))


def test_a_node_that_has_lost_the_store_leaves_the_view_of_the_whole_job_standing(writer):
    for seen, culprits in ((PART, (2,)), (WHOLE, (1, 2)), (PART, (2,))):
        writer.write_incident(Incident(1, seen))
        saved = save(writer, Verdict(VerdictKind.ABSENT, culprits=culprits), seen)
    assert len(files.load(writer.attempt / INCIDENT_FILE, Incident)[0].job.ranks) == 4
    assert "FR_OTEL_CULPRITS=1,2\n" in saved


def test_a_stall_that_clears_leaves_no_failure(writer):
    save(writer, NAMED)
    writer.write_outcome(SavedVerdict(2, Verdict(VerdictKind.HEALTHY), ()), None)
    assert not [*writer.attempt.parent.glob("verdict.env"), *writer.attempt.glob("failure.json")]
