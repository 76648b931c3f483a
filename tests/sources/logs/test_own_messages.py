"""A message of fr-otel's in a log is read back from its summary line."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.summary_line import summary_line
from fr_otel.messages.verdict_words import cleared, explain
from fr_otel.model.snapshot import Ending, RankState
from fr_otel.model.verdict import Activity, Proof, Verdict, VerdictKind
from tests.diagnosis import live
from tests.harness import logs
from tests.harness.logs import PASTES, answer, read

HUNG = live.around(live.idle(3))


def ours(job, verdict=None):
    verdict = verdict or diagnose(job)
    return [f"fr-otel: {line}" for line in (*explain(job, verdict).lines(), summary_line(verdict))]


def facts(verdict):
    names = ("kind", "confidence", "culprits", "waiting", "awaited", "proof", "activity")
    return [*(getattr(verdict, name) for name in names), verdict.cause and verdict.cause.name]


@pytest.mark.parametrize(
    "job",
    [
        HUNG,
        live.around(live.idle(3, state=RankState.STOPPED)),
        live.around(live.idle(3, state=RankState.CRASHED, ending=Ending(1, exception="ValueError: x"))),
    ],
)
def test_it_is_the_verdict_that_it_was_and_is_shown_in_its_own_words(job):
    log = read([*ours(job), *logs.timeout(0), *logs.timeout(1)])
    assert facts(diagnose(log)) == facts(diagnose(job))
    assert explain(log, diagnose(log)).lines()[:-1] == explain(job, diagnose(job)).lines()


@pytest.mark.parametrize("paste", PASTES)
def test_prefixes_and_wrapping_do_not_change_it(paste):
    then = replace(diagnose(HUNG), awaited=(3,), proof=Proof.EXITED, activity=Activity.STILL)
    assert facts(diagnose(read(PASTES[paste](ours(HUNG, then))))) == facts(then)


@pytest.mark.parametrize("width", [17, 30, 61])
def test_the_summary_line_is_enough_wherever_it_is_broken(width):
    line = ours(HUNG)[-1]
    log = read([line[start : start + width] for start in range(0, len(line), width)])
    assert "culprit    rank 3" in explain(log, diagnose(log)).text()


def test_its_words_decide_nothing():
    headline, *_, summary = ours(HUNG)
    assert answer([headline, "fr-otel: culprit    rank 1 disagrees", summary]) == ("absent", [3])


def test_without_its_summary_line_it_is_only_quoted():
    log = read(ours(HUNG)[:-1])
    assert diagnose(log).culprits == () and "rank 3 (node-1" in log.notes[0]


def test_a_stall_that_cleared_is_not_told_again():
    over = [f"fr-otel: {cleared(HUNG, diagnose(HUNG), 5).headline}"]
    assert answer([*ours(HUNG), *over, *logs.nccl_hang(culprit=1)]) == ("absent", [1])


def test_a_pause_stands_only_until_other_lines_show_trouble():
    pause = Verdict(VerdictKind.PAUSED, waiting=(0, 1, 2), awaited=(3,), activity=Activity.MOVING)
    lines = ["fr-otel: PAUSED  ranks 0-2 wait", f"fr-otel: {summary_line(pause)}"]
    assert facts(diagnose(read(lines))) == facts(pause)
    assert answer([*lines, *logs.crash(2)]) == ("crashed", [2])
