"""Real gloo jobs, recorded once and replayed through today's agent. `make corpus` records them anew."""

import lzma
import re

import pytest

from tests.harness import matrix, mistakes
from tests.harness.corpus import CASES, FOLDER, path_of
from tests.harness.recordings import Replay, read


def cases(kind):
    return [pytest.param(case, id=name) for name, case in CASES.items() if isinstance(case, kind)]


def replay(case, **settings):
    replayed = Replay(read(path_of(str(case))), **settings)
    return replayed, [
        told.verdict for told in replayed.told if re.match(matrix.HEADLINE, f"fr-otel: {told.lines[0]}")
    ]


@pytest.mark.parametrize("mistake", cases(mistakes.Mistake))
def test_a_mistake_is_named_and_a_job_that_moves_is_left_alone(mistake):
    # The shortest limit that is allowed.
    replayed, alarms = replay(mistake, abort_seconds=None if mistake.cause else mistakes.STALL_SECONDS)
    found = [(verdict.cause.name, verdict.culprits) for verdict in alarms[:1]]
    assert found == ([(mistake.cause, mistake.culprits)] if mistake.cause else []), replayed.log()
    assert mistake.says in replayed.log(), replayed.log()
    assert replayed.killed_at is None and replayed.shown


@pytest.mark.parametrize("case", cases(matrix.Case))
def test_a_fault_is_named_and_no_other_rank(case):
    replayed, alarms = replay(case)
    named = [verdict for verdict in alarms if verdict.culprits]
    assert named and case.is_right(named[0]), replayed.log()
    assert not any(map(case.innocents, alarms)), replayed.log()


def test_the_corpus_is_small_and_has_only_its_cases_and_neutral_paths():
    files = sorted(FOLDER.iterdir())
    assert set(files) == set(map(path_of, CASES))
    assert sum(file.stat().st_size for file in files) < 2e6
    roots = {
        root for file in files for root in re.findall(rb'"(/[\w.-]+)/', lzma.decompress(file.read_bytes()))
    }
    assert roots <= {b"/env", b"/src", b"/work-dir", b"/scratch", b"/dev", b"/proc"}
