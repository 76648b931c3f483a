"""Goodput in `runs`, the report and the attempt's trace: of a real job, and of made-up folders."""

import re
from collections import Counter
from itertools import pairwise

import pytest

from fr_otel.commands.history.attempts import Finding, PastAttempt, State, with_restarts
from fr_otel.model.goodput import Account, Part
from tests.commands.history.past import KILLED, RAISED, attempt, command, hang, ns, pick
from tests.harness.prometheus import otlp_store, prometheus

LAUNCHER = ("ab" * 16, "cd" * 8)


def true_seconds(job):
    """Of each part in both attempts, as the job itself timed them."""
    rows, truth = map(str.split, (job.folder / "phases").read_text().splitlines()), [Counter(), Counter()]
    for (number, part, since_s), (_, _, until_s) in pairwise(rows):
        truth[int(number)][part] += float(until_s) - float(since_s)
    return truth


@pytest.mark.extended
def test_a_real_job_with_a_restart_is_accounted_for(launch, receiver, tmp_path, capsys):
    with prometheus(tmp_path, rules=()) as server, otlp_store(tmp_path, server) as endpoint:
        env = receiver.env | {
            "OTEL_METRICS_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": endpoint,
            "TRACEPARENT": "00-{}-{}-01".format(*LAUNCHER),
        }
        job = launch(script="known_costs.py", ranks=2, env=env, cold=True, options=["--max-restarts=1"])
        assert job.wait(240) == 0, job.output
        job.until(lambda: not job.agents(), "the agents' end")
        job.until(lambda: len(server.query('fr_rank_state{state="ended"} > 0')) >= 2, "the last push")
        stored, _ = command(capsys, "runs", "--prometheus", server.url, "--json")
        counted = server.query("sum by (part) (fr_gpu_seconds_total) / 2")
    saved, _ = command(capsys, "runs", job.dir, "--json")
    truth = true_seconds(job)
    whole = truth[0] + truth[1]

    def near(seconds, parts):
        return {part: pytest.approx(seconds[part], rel=0.1, abs=whole.total() / 50) for part in parts}

    for row, own in zip(saved + stored, truth * 2, strict=True):
        seen = row["seconds_by_part"]
        assert seen == near(own, seen)
        assert row["goodput"] == pytest.approx(own["steps"] / own.total(), abs=0.03)
        assert row["gpu_hours"] == pytest.approx(2 * own.total() / 3600, rel=0.02)
    counted = {labels["part"]: value for labels, value in counted}
    assert counted == near(whole, saved[0]["seconds_by_part"])

    first, second = sorted((s for s in receiver.attempt_spans if not s.parent_id), key=lambda s: s.start_ns)
    assert (first.error, second.error) == (True, False) and first.links == second.links == [LAUNCHER]
    children = [span for span in receiver.attempt_spans if span.parent_id == first.span_id]
    phases = sorted((span for span in children if not span.error), key=lambda span: span.start_ns)
    assert [span.name for span in phases if span.name not in ("steps", "other", "wait")] == [
        *("startup", "checkpoint", "evaluation", "checkpoint", "hang")
    ]
    assert sum(span.seconds for span in phases) == pytest.approx(first.seconds, abs=0.01)
    (incident,) = (span for span in children if span.error)
    (stuck,) = (span for span in receiver.spans if span.name.startswith("STUCK"))
    assert (incident.name, incident.links) == ("HANG absent", [(stuck.trace_id, stuck.span_id)])
    command(capsys, "report", job.dir, "-o", tmp_path / "page.html")
    assert re.search(r"\d+% of \d+ \w+ went to steps that were kept", (tmp_path / "page.html").read_text())
    with capsys.disabled():
        for row, own in zip(saved, truth, strict=True):
            print({part: (round(own[part], 2), round(s, 2)) for part, s in row["seconds_by_part"].items()})


def account(start_s, first_step, last_step, **seconds):
    return Account(ns(start_s), tuple(seconds.items()), first_step, last_step)


def parts(row):
    return {part: seconds for part, seconds in row["seconds_by_part"].items() if seconds}


def test_an_attempt_is_charged_with_the_gap_after_it_and_with_the_steps_that_were_made_again(
    tmp_path, capsys
):
    first = account(0, 0, 1000, startup=100, steps=1000, checkpoint=200, hang=300)
    attempt(tmp_path, "run", 50, 1600, hang(1330, (3,)), ending=KILLED, account=first)
    attempt(
        tmp_path, "run", 1850, 1900, number=2, ending=RAISED, account=account(1800, None, None, startup=100)
    )
    attempt(tmp_path, "run", 9050, 9900, number=3, account=account(9000, 700, 1400, startup=100, steps=700))
    attempt(tmp_path, "run", 9960, 10050, number=4, account=account(9950, 0, 10, startup=50, steps=50))

    rows, _ = command(capsys, "runs", tmp_path, "--json")
    assert list(map(parts, rows)) == [
        {"startup": 100, "steps": 700, "repeated": 300, "checkpoint": 200, "hang": 300, "gap": 200},
        {"startup": 100},
        {"startup": 100, "steps": 700, "other": 100},
        {"startup": 50, "steps": 50},
    ]
    assert pick(rows, "goodput") == [(0.3889,), (None,), (0.7778,), (0.5,)]
    assert pick(rows[:1], "gpu_hours", "hung_gpu_hours", "restart_gpu_hours") == [(2, 0.333333, 0.277778)]
    text, _ = command(capsys, "runs", tmp_path)
    assert " 39% " in text and re.search(
        r"\(no owner\) +3.22 +1.61 +0.39 +0.22 +- +- +0.33 +0.22 +0.33 +0.11", text
    )
    command(capsys, "report", tmp_path, "--attempt", "1-ab", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "50% of 48 min went to steps that were kept, over the run&#x27;s 4 attempts" in page
    assert "Attempt 1 (this report): 39% of 30 min" in page and "steps made again 17%" in page


def test_an_attempts_provisional_id_is_not_charged_and_does_not_hide_the_restart():
    def past(name, start_s, end_s, state, verdict, own=None):
        return PastAttempt(
            "run", name, 4, ns(start_s) / 1e9, ns(end_s) / 1e9, state, Finding(verdict), account=own
        )

    failed, provisional, resumed = with_restarts(
        [
            past("1-a", 10, 110, State.FAILED, "crashed", account(0, 0, 100, startup=10, steps=100)),
            past("2-a", 170, 190, State.ENDED, "healthy"),
            past("2-b", 170, 300, State.ENDED, "healthy", account(150, 60, 160, startup=50, steps=100)),
        ]
    )
    assert (failed.parts[Part.GAP], failed.parts[Part.REPEATED]) == pytest.approx((40, 40))
    assert [sum(one.parts.values()) for one in (provisional, resumed)] == pytest.approx([0, 150])


def test_a_folder_with_no_account_has_its_hangs_and_no_goodput(tmp_path, capsys):
    attempt(tmp_path, "run", 0, 1900, hang(1030, (3,)), ending=KILLED)
    (row,), _ = command(capsys, "runs", tmp_path, "--json")
    assert (parts(row), row["goodput"]) == ({"hang": 900, "other": 1000}, None)
