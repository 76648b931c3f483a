from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder.outcome import write_outcome
from tests.commands.history.past import GPU


def test_a_node_that_names_nobody_leaves_the_culprits_word_standing(tmp_path, monkeypatch):
    monkeypatch.setattr("fr_otel.runfolder.outcome._TERMINATION_LOG", tmp_path / "termination-log")
    victims, culprits = Verdict(VerdictKind.CRASHED), Verdict(VerdictKind.CRASHED, culprits=(1,), cause=GPU)
    for verdict in (victims, culprits, victims):
        write_outcome(tmp_path, verdict, ["node-1"] * len(verdict.culprits), [])
    assert "FR_OTEL_DOMAIN=machine\n" in (tmp_path / "verdict.env").read_text()
