"""What several failures say together, and whether the job is restarted."""

import random
from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.recurrence import compare, failed_attempt, with_recurrence
from fr_otel.diagnosis.restarts import decide
from fr_otel.diagnosis.summary_line import read_summary, summary_line
from fr_otel.messages.as_json import as_json
from fr_otel.model.recurrence import FailedAttempt, Outcome
from tests.diagnosis.live import around, ended, idle, job

HOUR_NS = 3600 * 10**9
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
ECC = {"cause": "gpu_error", "domain": "machine", "is_ambiguous": False}
LINK, BUG = ECC | {"cause": "link", "domain": "network"}, ECC | {"cause": "exception", "domain": "code"}
COUNTED = {"step_is_counted": True}


def at(rank, step, size=16, per_host=8, **fields):
    """An illegal address on that rank."""
    hosts = (f"node-{rank // per_host}",)
    failure = FailedAttempt("run", "1-ab", 0, "cuda_error", "unknown", (rank,), hosts, step)
    return replace(
        failure, **{"world_size": size, "hosts_share": per_host / size, "is_ambiguous": True} | fields
    )


def outcomes(*failures):
    """As the agents would save them, an hour apart."""
    saved = []
    for hour, failure in enumerate(failures):
        failure = replace(failure, time_ns=failure.time_ns + hour * HOUR_NS)
        found = compare(failure, [one.failure for one in saved])
        if found and found.pattern.value in ("machine", "code"):
            failure = replace(failure, domain=found.pattern.value)
        saved.append(Outcome(failure, found))
    return saved


PATTERNS = {
    "one failure": ([at(9, 50)], None),
    "one rank at two steps": ([at(9, 50), at(9, 80)], "machine"),
    "one GPU under two ranks": ([at(9, 50, gpus=("a",)), at(10, 80, gpus=("a",))], "machine"),
    "two ranks of one host in sixteen": ([at(9, 50, 128), at(10, 30, 128)], "machine"),
    "two ranks of one host in four": ([at(9, 50, 32), at(10, 80, 32)], "suspect"),
    "and a third": ([at(9, 50, 32), at(10, 80, 32), at(11, 20, 32)], "machine"),
    "one step on two hosts": ([at(9, 50), at(1, 51)], "code"),
    "one step on one host": ([at(9, 50), at(9, 50), at(9, 51)], "nothing"),
    "one host in the job": ([at(3, 50, 8), at(3, 80, 8)], "nothing"),
    "rank 0 each time": ([at(0, 50), at(0, 80), at(0, 120)], "nothing"),
    "hosts in turn": ([at(9, 50), at(1, 80), at(9, 120)], "nothing"),
    "it follows its rank": ([at(9, 5), at(9, 9), *(at(9, n, hosts=("spare",)) for n in (20, 30))], "nothing"),
    "all ranks, and then one": ([at(9, 50), at(9, 60, culprits=(), hosts=()), at(9, 80)], "nothing"),
    "no step": ([at(9, None), at(9, 80)], "nothing"),
    "a higher count": ([at(9, 50, **COUNTED), at(9, 80, **COUNTED)], "machine"),
    "a lower count, as after a resume": ([at(9, 1050, **COUNTED), at(9, 50, **COUNTED)], "suspect"),
    "stale": ([at(9, 50, time_ns=-80 * HOUR_NS), at(9, 80)], None),
    "another run": ([at(9, 50, run="other"), at(9, 80)], "machine"),
    "another run at that step": ([at(9, 50, run="other"), at(9, 50)], "nothing"),
    "another run elsewhere at that step": ([at(1, 50, run="other"), at(9, 50)], None),
    "another run on that host alone": ([at(9, 50, 8, run="other"), at(9, 80)], "nothing"),
    "runs that fail everywhere": ([at(n, 10 * n, 32, run=str(n)) for n in range(1, 32, 3)], "suspect"),
    "a fault of its GPU": ([at(10, None, run="other", **ECC), at(9, None)], "machine"),
    "a fault of its link": ([at(9, 50, **LINK), at(9, 80)], None),
    "a plain bug": ([at(9, 50, **BUG), at(9, 80)], None),
}


@pytest.mark.parametrize(("failures", "pattern"), PATTERNS.values(), ids=PATTERNS)
def test_what_the_failures_point_to(failures, pattern):
    found = outcomes(*failures)[-1].recurrence
    assert (found and found.pattern.value) == pattern


@pytest.mark.parametrize(("hosts", "per_host"), [(2, 1), (2, 8), (4, 8), (64, 8)])
def test_a_bug_that_strikes_at_random_seldom_costs_a_host_and_a_bad_gpu_always_does(hosts, per_host):
    chance, size = random.Random(0), hosts * per_host

    def is_left_out(rank_of):
        failures = [at(rank_of(), step, size, per_host) for step in range(100, 500, 100)]
        decisions = (decide(outcomes(*failures[:count])) for count in range(1, 5))
        return next((bool(one.hosts) for one in decisions if one.hosts or not one.restart), False)

    assert sum(is_left_out(lambda: chance.randrange(size)) for _ in range(300)) < 300 * 0.2
    assert is_left_out(lambda: size - 1)


RESTARTS = {
    "a bug": ([at(9, 50, **BUG)], [False]),
    "unknown, once": ([at(9, 50), at(9, 50)], [True, False]),
    "and once more after a person has started it": ([at(9, 50)] * 3, [True, False, True]),
    "or after a day": ([at(9, 50), at(9, 50, time_ns=25 * HOUR_NS)], [True, True]),
    "a suspect": ([at(9, 90, 32), at(10, 80, 32), at(11, 70, 32)], [True, True, "node-1"]),
    "the code after all": ([at(9, 50), at(1, 50)], [True, False]),
    "a link": ([at(9, 50, **LINK)], ["node-1"]),
    "a pair of links": ([at(9, 50, **LINK, hosts=())], [True]),
    "progress": ([at(9, step, **ECC) for step in (10, 20, 15, 30)], ["node-1"] * 4),
    "no progress": ([at(9, step, **ECC) for step in (30, 20, 30)], ["node-1", "node-1", False]),
    "no step": ([at(9, None, **LINK)] * 3, ["node-1", "node-1", False]),
    "falling counts": ([at(9, step, **ECC, **COUNTED) for step in (30, 20, 10)], ["node-1"] * 3),
}


@pytest.mark.parametrize(("failures", "expected"), RESTARTS.values(), ids=RESTARTS)
def test_whether_each_failure_is_followed_by_a_restart_and_without_whom(failures, expected):
    decisions = [decide(outcomes(*failures)[: count + 1]) for count in range(len(failures))]
    assert [",".join(one.hosts) or one.restart for one in decisions] == expected


def crash(step, **ending):
    return around(ended(idle(3, step=step), **ending or {"exit_code": 1, "exception": ILLEGAL}), age_s=1.0)


def test_the_message_the_json_and_the_summary_show_the_evidence():
    first, second = crash(50), crash(80)
    history = [failed_attempt(first, diagnose(first), 0)]
    verdict = with_recurrence(second, diagnose(second), history, HOUR_NS)
    found = as_json(second, verdict)
    assert (found["cause"], found["domain"], found["hosts"]) == ("cuda_error", "machine", ["node-1"])
    assert [(one["hosts"], one["step"]) for one in found["evidence"]["history"]["earlier"]] == [
        (["node-1"], 50)
    ]
    assert "attempt 2-5b8a: cuda error on rank 3 (node-1), in step 50" in found["message"]
    assert read_summary(summary_line(verdict).replace(" ", "")[8:-1]).cause.domain.value == "machine"


def test_a_rank_that_died_unheard_has_the_step_of_those_that_wait_for_it():
    made = crash(20, signal="SIGSEGV")
    made = replace(made, ranks=(*(replace(rank, step=50) for rank in made.ranks[:3]), made.ranks[3]))
    failure = failed_attempt(made, diagnose(made), 0)
    assert (failure.step, failure.is_ambiguous, failure.hosts_share) == (50, True, 0.5)


def test_a_rank_that_is_only_the_first_to_fail_says_nothing_of_its_host():
    made = job(*map(idle, range(3)), crash(50).ranks[3])
    assert diagnose(made).culprits == (3,) and failed_attempt(made, diagnose(made), 0).hosts_share == 1
