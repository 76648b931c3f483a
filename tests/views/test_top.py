"""The frames of `fr-otel top`."""

import re
from dataclasses import replace

import pytest

from fr_otel.model.snapshot import RankState, WaitCounter
from fr_otel.views.overview import Overview
from fr_otel.views.rates import Meter, Rates
from fr_otel.views.terminal import width_of, wrap
from fr_otel.views.top import frame
from tests.views import scenes


@pytest.fixture(scope="module")
def views():
    return {name: Overview(getattr(scenes, name)()) for name in ("stuck", "large", "slow", "hostile")}


def text(view, width=80, height=24, colour=False, rates=None):
    return "\n".join(frame(view, rates or Rates({}), width, height, colour, "12:00:00"))


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 10), (61, 17), (200, 60), (80, None)])
def test_a_frame_fits_its_screen(views, width, height):
    for view in views.values():
        lines = text(view, width, height).split("\n")
        assert max(map(width_of, lines)) <= width
        assert height is None or len(lines) <= height


def test_at_1024_ranks_every_part_shows_in_80_by_24(views):
    shown = text(views["large"])
    assert "rank 517 (node-64, pid 4517) is alive but never entered" in shown
    assert re.search(r"X 1 at fault  w 1023 waiting  \(\d+ ranks a cell\)", shown)
    assert re.search(r"^ *\d+ [w ]*X[w ]*$", shown, re.M)
    assert re.search(r"WHO WAITS FOR WHOM.*\nrank 517 .*\n<- ranks", shown)
    assert re.search(r"^default_pg +1024 .*1023 waiting, 1 absent\n.*\nmesh_tp +128×8", shown, re.M)
    assert re.search(r"^517 X +node-64 +in load_batch", shown, re.M)


def test_with_room_each_rank_has_its_own_cell(views):
    grid = re.findall(r"^ *(\d+) ((?:[wX]{8} ?){8})$", text(views["large"], height=None), re.M)
    assert [int(first) for first, _ in grid] == list(range(0, 1024, 64))
    assert "".join(cells for _, cells in grid).replace(" ", "").index("X") == 517


def test_a_short_list_of_ranks_keeps_the_culprit(views):
    assert all(re.search(r"^3 X ", text(views["stuck"], height=height), re.M) for height in range(17, 30))


def test_colour_adds_nothing_that_the_marks_do_not_say(views):
    coloured = text(views["stuck"], colour=True)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == text(views["stuck"])


def test_hostile_text_cannot_drive_the_terminal(views):
    shown = text(views["hostile"], 300, None)
    assert "\\x1b[2J" in shown
    assert shown.replace("\n", "").isprintable()


def test_only_active_wait_counters_are_listed():
    job = scenes.stuck()
    counters = (WaitCounter("compile", 1, 1, 0, 0, 40.0), WaitCounter("resting", 0, 9, 1, 1))
    shown = text(Overview(replace(job, ranks=(*job.ranks[:3], replace(job.ranks[3], counters=counters)))))
    assert re.search(r"^compile +40 s +rank 3$", shown, re.M)
    assert "resting" not in shown


def test_a_straggler_shows_with_the_rates(views):
    shown = text(views["slow"], rates=Rates({"0": 15.4}, 0.26))
    assert "260 ms a step" in shown
    assert "X 1 slow  w 3 kept waiting\n0 wwXw" in shown
    assert re.search(r"^default_pg +4 +15.4 +all_reduce #400$", shown, re.M)


def test_wrapping_counts_wide_characters_twice():
    assert wrap("界" * 7, 8, 2) == ["界界界界", "  界界界"]


def after(job, ops, **changes):
    return replace(
        job, ranks=tuple(replace(rank, records=rank.records[:ops]) for rank in job.ranks), **changes
    )


def test_a_rate_follows_the_ops_own_times_and_not_when_files_are_read():
    job, meter = scenes.slow(), Meter()
    assert meter.read(after(job, 100), 0).collectives == {}
    assert meter.read(after(job, 140), 0.3).collectives["0"] == pytest.approx(4 / 0.26, rel=0.05)


def test_a_rate_falls_to_zero_when_the_job_stands_still():
    job, meter = scenes.slow(), Meter()
    meter.read(after(job, 100), 0)
    rates = [meter.read(after(job, 140), now).collectives["0"] for now in range(2, 60, 2)]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == 0 < rates[0]


def test_a_new_attempt_or_a_lost_node_has_no_rate():
    job, meter = scenes.slow(), Meter()
    meter.read(after(job, 100), 0)
    assert meter.read(after(job, 140, attempt="1-new"), 2).collectives == {}
    lost = replace(job, ranks=tuple(replace(rank, state=RankState.LOST) for rank in job.ranks))
    assert meter.read(lost, 4) == Rates({}, None)
