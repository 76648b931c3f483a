from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder import files
from fr_otel.runfolder.layout import INCIDENT_FILE, AttemptHead, Incident
from fr_otel.runfolder.outcome import write_outcome
from fr_otel.runfolder.writer import RunWriter
from tests.commands.history.past import GPU
from tests.diagnosis.live import idle, job


def test_a_node_that_names_nobody_leaves_the_culprits_word_standing(tmp_path, monkeypatch):
    monkeypatch.setattr("fr_otel.runfolder.outcome._TERMINATION_LOG", tmp_path / "termination-log")
    victims, culprits = Verdict(VerdictKind.CRASHED), Verdict(VerdictKind.CRASHED, culprits=(1,), cause=GPU)
    for verdict in (victims, culprits, victims):
        write_outcome(tmp_path, verdict, ["node-1"] * len(verdict.culprits), [])
    assert "FR_OTEL_DOMAIN=machine\n" in (tmp_path / "verdict.env").read_text()


def test_a_node_that_has_lost_the_store_leaves_the_view_of_the_whole_job_standing(tmp_path, monkeypatch):
    monkeypatch.setattr("fr_otel.runfolder.outcome._TERMINATION_LOG", tmp_path / "termination-log")
    whole, part = job(*map(idle, range(4))), job(idle(2), idle(3), partial=True)
    for seen, culprits in ((part, (2,)), (whole, (1, 2)), (part, (2,))):
        writer = RunWriter(str(tmp_path), "run", AttemptHead("0-ab", 4, 1), "agent", 1e6)
        writer.open(keep=9)
        writer.write_incident(Incident(1, seen))
        write_outcome(writer.attempt.parent, Verdict(VerdictKind.ABSENT, culprits=culprits), [], [])
    assert len(files.load(writer.attempt / INCIDENT_FILE, Incident)[0].job.ranks) == 4
    assert "FR_OTEL_CULPRITS=1,2\n" in (writer.attempt.parent / "verdict.env").read_text()
