"""The report, in a real browser."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fr_otel.model.record import DurationSource
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import OutOfStep, Verdict, VerdictKind
from fr_otel.sources.load import load_job
from fr_otel.views.overview import Overview
from fr_otel.views.report import timeline
from fr_otel.views.report.page import render
from tests.harness.browser import browser_page
from tests.harness.dumps import dump, entry, hang, job_of
from tests.harness.sim import paces
from tests.harness.sim.draw import Case
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault
from tests.harness.waiting import wait_until
from tests.views import scenes

NCCL = Path(__file__).resolve().parents[3] / "shared/dumps/nccl"
WAITING, CULPRIT = [0xF5, 0xB3, 0x42], [0xFD, 0xEA, 0xEA]


@pytest.fixture(scope="module")
def browser():
    with browser_page(height=1000) as page:
        page.on("console", lambda said: said.type == "error" and page.problems.append(said.text))
        page.on("request", lambda sent: sent.url.endswith(".html") or page.problems.append(sent.url))
        yield page


@pytest.fixture
def show(browser, tmp_path):
    def open_report(job):
        path = tmp_path / "report.html"
        path.write_text(render(Overview(job)), encoding="utf-8")
        browser.goto(path.as_uri())
        return browser

    browser.problems.clear()
    yield open_report
    assert browser.problems == []


@pytest.fixture
def touch(browser):
    """Makes the page a phone's. Takes the fingers' places, moment by moment, and lifts them at the end."""
    session = browser.context.new_cdp_session(browser)
    browser.set_viewport_size({"width": 360, "height": 640})
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})

    def gesture(*moments):
        for index, places in enumerate([*moments, []]):
            kind = "touchStart" if not index else "touchMove" if places else "touchEnd"
            points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    yield gesture
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": False})
    browser.set_viewport_size({"width": 1280, "height": 1000})


def rows(page, section):
    cells = "rows => rows.map(row => Array.from(row.cells, cell => cell.textContent))"
    return page.locator(f"#{section} tbody tr:visible").evaluate_all(cells)


def place(page, row, across):
    """A point near the top of one of four rows, clear of its text."""
    box = page.locator("canvas").bounding_box()
    return box["x"] + across * box["width"], box["y"] + 24 + 30 * row + 5


def colour(page, row, across):
    read = "(c, [x, y]) => Array.from(c.getContext('2d').getImageData(x * c.width, y, 1, 1).data.slice(0, 3))"
    return page.locator("canvas").evaluate(read, [across, 24 + 30 * row + 5])


def window_after(page, act):
    """The length of time in view, in seconds, once `act` has changed it."""
    before = page.inner_text("#window")
    act()
    page.locator("#window").filter(has_not_text=before).wait_for()
    number, unit = page.inner_text("#window").split()[:2]
    return float(number) * {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60}[unit]


def test_the_verdict_comes_first_and_names_the_rank(show):
    page = show(scenes.stuck())
    first = page.locator("section").first.inner_text()
    assert first.startswith("STALL")
    assert "rank 3 (node-0, pid 4003) is alive but never entered all_reduce" in first
    assert page.locator(".grid i").all_inner_texts() == ["0 w", "1 w", "2 w", "3 X"]


def test_the_timeline_draws_the_waits_and_the_absence(show):
    page = show(scenes.stuck())
    assert [colour(page, row, 0.97) for row in range(4)] == [WAITING, WAITING, WAITING, CULPRIT]
    page.mouse.move(*place(page, 1, 0.97))
    assert re.search(
        r"rank 1 on node-0: waiting for rank 3\nall_reduce #3 on mesh_dp \[1, 3\]\nunfinished after 45 s",
        page.inner_text("#tip"),
    )
    page.mouse.move(*place(page, 3, 0.97))
    assert "never entered all_reduce" in page.inner_text("#tip")


def test_a_gap_between_early_ops_is_not_the_hung_op(show):
    page = show(job_of(hang(culprit=3), history=True))
    empty = (n / 100 for n in range(10, 40) if colour(page, 0, n / 100) == [0, 0, 0])
    gap = next(at for at in empty if colour(page, 0, at - 0.01) == colour(page, 0, at + 0.01) == [0, 0, 0])
    for row in (0, 3):
        page.mouse.click(*place(page, row, gap))
        assert page.is_hidden("#tip")


def test_details_open_by_click_and_stay_to_be_copied(show):
    page = show(scenes.stuck())
    page.mouse.click(*place(page, 1, 0.97))
    page.mouse.move(*place(page, 0, 0.97))
    page.mouse.move(1, 1)
    page.click("#tip-copy")
    assert page.evaluate("String(getSelection())").startswith(
        "rank 1 on node-0: waiting for rank 3\nall_reduce #3"
    )
    assert page.inner_text("#tip-copy") == "Copied"
    page.click("#tip-close")
    assert page.is_hidden("#tip")


def test_the_keyboard_starts_at_the_culprit_and_reaches_every_op(show):
    page = show(scenes.stuck())
    page.focus("canvas")
    for key, told in [
        ("Enter", "rank 3 on node-0: at fault\nnever entered all_reduce #2"),
        ("ArrowUp", "rank 2 on node-0: waiting for rank 3\nall_reduce #2 on default_pg"),
        ("Home", "rank 2 on node-0: waiting for rank 3\nall_gather #1 on mesh_tp"),
        ("ArrowRight", "rank 2 on node-0: waiting for rank 3\nreduce_scatter #2 on mesh_tp"),
    ]:
        page.keyboard.press(key)
        assert page.inner_text("#tip").startswith(told)
    page.keyboard.press("Escape")
    assert page.is_hidden("#tip")


def test_on_a_phone_fingers_open_details_move_and_zoom(show, touch):
    page = show(scenes.stuck())
    page.locator("canvas").scroll_into_view_if_needed()
    touch([place(page, 1, 0.97)])
    page.locator("#tip", has_text="unfinished after 45 s").wait_for()
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= 360 - box["width"] and 0 <= box["y"] <= 640 - box["height"]
    page.click("#tip-close")

    def fingers(*moments):
        return lambda: touch(*([place(page, 0, across) for across in moment] for moment in moments))

    whole = window_after(page, lambda: page.click("#zoom-all"))
    assert window_after(page, fingers((0.5, 0.6), (0.4, 0.7), (0.3, 0.8))) < whole / 2
    drawn = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
    page.evaluate(drawn)
    before = page.inner_text("#window").partition(" from ")
    fingers((0.8,), (0.6,), (0.4,))()
    page.locator("#window").filter(has_not_text=before[2]).wait_for()
    after = page.inner_text("#window").partition(" from ")
    assert after[0] == before[0] and after[2] > before[2]


@pytest.mark.extended
def test_on_a_phone_256_ranks_fit_the_screen_and_can_be_read(show, touch):
    page = show(Simulated(Layout(tp=8, dp=32, steps=1), (Fault("sleep", 117),)).job())
    rightmost = "all => Math.max(...all.map(one => one.getBoundingClientRect().right))"
    assert page.locator("td, .grid i, .outline p").evaluate_all(rightmost) <= 360
    assert page.locator(".grid .culprit").bounding_box()["width"] >= 14
    assert "1 at fault: rank 117" in page.inner_text("#verdict .legend")
    page.locator(".grid i").nth(200).click()
    assert page.inner_text("#cell") == "rank 200 on node-25: waiting"
    assert page.is_hidden("#graph svg") and "for rank 117" in page.inner_text("#graph")


@pytest.mark.extended
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_labels_on_pale_bars_can_be_read(show, scheme):
    second = entry(time_created_ns=10**18, time_discovered_completed_ns=10**18 + 10**9)
    job = job_of({0: dump([second], 1)}, history=True)
    assert job.ranks[0].records[0].source is DurationSource.UPPER_BOUND
    page = show(job)
    page.evaluate("""() => {
        const pen = document.querySelector("canvas").getContext("2d"), write = pen.fillText;
        pen.fillText = (text, x, y) => {
            const bar = pen.getImageData(x, y, 1, 1).data;
            if (/^all_reduce/.test(text)) window.label ??= [pen.fillStyle, ...bar];
            write.call(pen, text, x, y);
        };
    }""")
    page.emulate_media(color_scheme=scheme)
    try:
        page.click("#zoom-in")
        ink, *bar, alpha = wait_until(lambda: page.evaluate("window.label"), "a label")
        panel = page.locator("#timeline").evaluate("one => getComputedStyle(one).backgroundColor")
    finally:
        page.emulate_media(color_scheme="light")

    def light(rgb):
        linear = [((value / 255 + 0.055) / 1.055) ** 2.4 for value in rgb]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    behind = map(int, re.findall(r"\d+", panel))
    mixed = [(own * alpha + other * (255 - alpha)) / 255 for own, other in zip(bar, behind, strict=True)]
    dark, bright = sorted([light(bytes.fromhex(ink[1:])), light(mixed)])
    assert bright / dark >= 4.5


def test_the_timeline_zooms_by_button_drag_and_key(show):
    page = show(scenes.slow())
    whole = window_after(page, lambda: page.click("#zoom-all"))
    assert whole == pytest.approx(100 * 0.26, rel=0.1)
    assert window_after(page, lambda: page.click("#zoom-in")) == pytest.approx(whole / 2, rel=0.02)

    def drag():
        page.mouse.move(*place(page, 0, 0.4))
        page.mouse.down()
        page.mouse.move(*place(page, 0, 0.6))
        page.mouse.up()

    dragged = window_after(page, drag)
    assert dragged == pytest.approx(whole / 10, rel=0.1)
    assert window_after(page, lambda: page.keyboard.press("s")) > dragged


def test_stacks_are_grouped_with_the_culprits_first(show):
    summaries = show(scenes.stuck()).locator("#stacks summary").all_inner_texts()
    assert summaries[0] == "rank 3 in load_batch (train.py:159)"
    assert [text.partition(" in ")[0] for text in summaries[1:]] == ["ranks 0-2"]


def test_the_tables_show_members_progress_and_stalled_ops(show):
    page = show(scenes.stuck())
    assert ["4", "mesh_dp", "stalled", "rank 3", "gloo", "2", "1, 3", "#2: rank 3; #3: rank 1"] in rows(
        page, "groups"
    )
    assert rows(page, "collectives")[0][:4] == [
        "all_reduce #2 on default_pg [0, 1, 2, 3]",
        "Float [1]",
        "0,2",
        "1,3",
    ]


def test_a_straggler_is_named_and_spends_the_least_time_in_ops(show):
    page = show(scenes.slow())
    assert page.inner_text(".badge") == "SLOW"
    first, *others = rows(page, "ranks")
    assert first[:2] == ["2", "slow"]
    assert all(int(first[5].rstrip("%")) + 15 < int(row[5].rstrip("%")) for row in others)
    assert all(row[1:3] == ["kept waiting", "rank 2"] for row in others)
    assert page.locator("#graph .name").all_text_contents() == ["rank 2", "ranks 0,1,3"]
    drawn = json.loads(page.text_content("#timeline-data"))["rows"]
    assert [row["rank"] for row in drawn if "late" in row] == [2]
    page.locator("canvas").press("Enter")
    page.keyboard.press("ArrowLeft")
    assert re.search(r"it came 5[\d.]+ ms late", page.inner_text("#tip"))


def test_in_a_mismatch_each_side_has_its_own_op_in_the_stalled_table(show):
    page = show(Simulated(Layout(dp=4), (Fault("wrong_op", 0),)).job())
    assert [(row[0].split()[0], row[2]) for row in rows(page, "collectives")[:2]] == [
        ("broadcast", "0 at fault"),
        ("all_reduce", "1-3"),
    ]


def test_the_graph_keeps_the_wait_for_a_second_culprit(show):
    page = show(Simulated(Layout(dp=4), (Fault("sleep", 1), Fault("sleep", 2))).job())
    assert page.locator(".arrow").count() == 2
    assert "for ranks 1,2" in page.text_content("#graph .box.waiting")
    assert "for ranks 1,2" in page.text_content(".outline .waiting")


def test_filters_know_ranks_and_say_what_they_hide(show):
    page = show(Simulated(Layout(tp=8, dp=8, steps=1), (Fault("sleep", 5),)).job())
    for section, typed, column, found in [
        ("ranks", "rank 13", 0, ["13"]),
        ("ranks", " Ranks 12 - 14, 20 node-1", 0, ["12", "13", "14"]),
        ("ranks", "fault (", 0, ["5"]),
        ("groups", "rank=11", -2, ["0-63", "3-59:8", "8-15"]),
        ("groups", "mesh_tp 11", -2, ["8-15"]),
    ]:
        page.fill(f"#{section} .filter", typed)
        assert sorted(row[column] for row in rows(page, section)) == found, typed
    assert page.inner_text("#ranks output") == "1 of 64 rows; the filter hides 63"


def test_a_deadlock_is_drawn_as_a_loop(show):
    page = show(scenes.stuck("swap", 1, 0.32))
    assert page.locator("#graph .box.culprit").count() == 0
    assert sum("C" in path.get_attribute("d") for path in page.locator(".arrow").all()) == 2


def test_at_1024_ranks_the_culprit_leads_every_part(show):
    page = show(scenes.large())
    assert page.locator(".grid i").count() == 1024
    assert page.locator(".grid .culprit").get_attribute("title") == "rank 517 on node-64: at fault"
    assert page.locator("#graph .name").first.text_content() == "rank 517"
    assert page.locator("#graph .box").count() < 20
    page.locator("canvas").hover(position={"x": 900, "y": 34})
    assert page.inner_text("#tip").startswith("rank 517")
    page.fill("#ranks .filter", "node-127 1023 5023")
    assert [row[0] for row in rows(page, "ranks")] == ["1023"]


def test_hostile_text_stays_text(show):
    page = show(scenes.hostile())
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    for section in ("verdict", "graph", "stacks", "ranks", "groups", "collectives", "counters"):
        assert "</script><img src=x" in page.text_content(f"#{section}"), section
    page.locator("canvas").hover(position={"x": 1100, "y": 34})
    assert "</script><img src=x" in page.inner_text("#tip")


@pytest.mark.parametrize(
    "job",
    [Job((), 4), job_of({0: dump([], 2), 1: dump([], 2)})],
    ids=["no rank", "recorder off"],
)
def test_without_data_it_is_not_green(show, job):
    page = show(job)
    assert page.inner_text(".badge") == "UNKNOWN"
    assert page.locator(".good, .running").count() == 0
    assert "not waiting" not in page.inner_text("body")
    assert ("No op is on record for ranks 0,1." if job.ranks else "no data from") in page.inner_text("#ranks")


def test_a_rank_without_a_dump_is_shown_as_such(show):
    dumps = hang(culprit=3)
    del dumps[1]
    page = show(job_of(dumps, history=True))
    assert page.locator(".grid i").all_inner_texts() == ["0 w", "1 ?", "2 w", "3 X"]
    assert re.fullmatch(r"all_reduce #5 on .*, finished", rows(page, "ranks")[0][-1])
    assert all(row[-3].startswith("≤") for row in rows(page, "collectives")[1:])


def test_absurd_times_break_nothing(show):
    times = (0, 1, 2**63 - 1)
    made = dump([entry(seq=i + 1, done=False, time_created_ns=at) for i, at in enumerate(times)], 1)
    page = show(job_of({0: made}, history=True))
    window_after(page, lambda: page.click("#zoom-in"))


def test_a_long_record_is_cut_to_its_end_and_says_so(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_OPS", 80)
    job = scenes.slow()
    text = render(Overview(job))
    data = json.loads(re.search(r'id="timeline-data">(.*?)</script>', text)[1])
    assert [len(row["ops"]) // 5 for row in data["rows"]] == [20] * 4
    assert data["rows"][0]["ops"][-2] == job.ranks[0].records[-1].seq
    assert "last 20 ops are shown" in text


def test_ranks_out_of_sight_are_not_called_missing():
    job = scenes.slow()
    assert "2 out of sight" in render(Overview(replace(job, ranks=job.ranks[:2], partial=True)))


def test_details_close_when_the_page_scrolls(show):
    page = show(scenes.stuck())
    page.mouse.click(*place(page, 1, 0.97))
    assert page.is_visible("#tip")
    page.evaluate("scrollBy(0, 300)")
    page.locator("#tip").wait_for(state="hidden")


def test_a_filter_applies_again_after_back(show, tmp_path):
    page = show(Simulated(Layout(tp=4, dp=4, steps=1), (Fault("sleep", 5),)).job())
    page.fill("#ranks .filter", "rank 13")
    (other := tmp_path / "other.html").write_text("<p>elsewhere")
    page.goto(other.as_uri())
    page.go_back()
    page.locator("#ranks output", has_text="1 of 16 rows").wait_for()
    assert [row[0] for row in rows(page, "ranks")] == ["13"]


def test_stalled_ops_are_found_by_a_rank_that_entered_them_and_by_their_own_words(show):
    page = show(Simulated(Layout(tp=2, pp=4, dp=4, steps=2), (Fault("gpu", 14, 0.1),), "nccl").job())

    def found(typed):
        page.locator("#collectives .filter").first.fill(typed)
        return page.locator("#collectives table").first.locator("tbody tr:visible").all_inner_texts()

    every = found("")
    naming = [row for row in every if re.search(r"(?<![#\d])14\b", row)]
    assert naming and set(naming) <= set(found("rank 14")) < set(every)
    assert set(found("2,14")) == set(found("2, 14")) == {*found("rank 2"), *found("rank 14")}
    assert all(row in found(row) for row in every[::4])


def test_a_moving_wait_is_amber_and_says_what_moves(show, tmp_path):
    page = show(scenes.live(Case("works"), tmp_path, 14))
    assert page.inner_text(".badge") == "PAUSED"
    assert page.locator("#verdict.paused .grid i").all_inner_texts() == ["0 w", "1 a"]
    assert "it computes" in page.text_content("#graph .box.awaited")
    page.locator("canvas").press("Enter")
    assert re.match(r"rank 1 on node-0: awaited\nin stage_two .*; it computes", page.inner_text("#tip"))


def test_the_place_where_the_ranks_parted_is_shown_and_marked_in_the_timeline(show, tmp_path):
    page = show(scenes.live(Case("skips", Layout(dp=3)), tmp_path, 13))
    assert "if not (odd and True):" in page.inner_text("#parted .condition")
    odd, usual = page.locator("#parted li").all_inner_texts()
    assert odd.startswith("rank 1 left the common path") and "reduce_scatter" in usual
    page.locator("canvas").press("Enter")
    assert "its first op after the ranks parted" in page.inner_text("#tip")


def test_a_job_that_is_out_of_step_is_not_green(show):
    said = Verdict(VerdictKind.HEALTHY, out_of_step=OutOfStep((2,), "0"))
    page = show(replace(scenes.slow(), reported=said))
    assert page.inner_text("#verdict.bad .badge") == "DESYNC"
    assert page.locator(".running").count() == 0 and "1 out of step" in page.inner_text("#verdict .legend")


def test_a_slow_stage_is_in_the_headline_with_an_estimate(show):
    page = show(
        scenes.paced(paces.Run("1f1b", 8, 20, stages=4, extra=paces.adds(0.4, 6, 7, where="compute")))
    )
    headline = page.inner_text("#verdict.slow h1")
    assert re.search(
        r"an estimated \d+% .* a stage of the pipeline or ring that works longer .* ranks 6,7", headline
    )
    assert [text.split()[-1] for text in page.locator(".heat .costly").all_inner_texts()] == ["6", "7"]


def test_on_a_phone_the_heat_map_has_its_figures_and_only_the_slow_rank_is_red(show, touch):
    slow = paces.adds(0.5, 45, where="compute")
    page = show(scenes.paced(paces.Run("1f1b", 64, 12, stages=4, microbatches=4, timing="gpu", extra=slow)))
    (cell,) = page.locator(".heat li[class]").all()
    assert re.fullmatch(r"\+\d\d%\s+rank 45", cell.inner_text())
    box, frame = cell.bounding_box(), page.locator(".heat").bounding_box()
    assert frame["y"] < box["y"] < frame["y"] + frame["height"] - box["height"]
    assert box["x"] + box["width"] <= 360
    page.locator(".heat").press("Home")
    wait_until(lambda: page.locator(".heat").evaluate("one => one.scrollTop") == 0, "the first ranks")


def test_a_log_has_inferred_arrows_and_its_lines_times(show, tmp_path):
    timeout = (
        "[rank{0}]:[E0301 10:00:30.59512345{0} ProcessGroupNCCL.cpp:741] [PG GUID {1}(mesh_dp) Rank 0] "
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=8, "
        "NumelOut=8, Timeout(ms)=10000) ran for 10020 milliseconds before timing out.\n"
    )
    bystander = (
        "[rank2]:[E0301 10:00:39.100000000 ProcessGroupNCCL.cpp:1982] [PG ID 0 PG GUID 0(default_pg) Rank 2] "
        "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to "
        "dump the debug info. Last enqueued NCCL work: 9, last completed NCCL work: 9.\n"
    )
    (log := tmp_path / "job.log").write_text(timeout.format(0, 3) + timeout.format(1, 4) + bystander)
    page = show(load_job(str(log), world_size=3))
    assert page.locator(".arrow.inferred").count() == 1
    assert [row[2] for row in rows(page, "ranks")] == ["", "rank 2 (inferred)", "rank 2 (inferred)"]
    assert not any(row[1] == "mesh_dp" and "all" in row[-1] for row in rows(page, "groups"))
    page.mouse.click(*place(page, 0, 0.5))
    assert "issued at about 10:00:20.575, and logged at 10:00:30.595" in page.inner_text("#tip")


@pytest.mark.skipif(not NCCL.is_dir(), reason="the reference dumps are not beside the checkout")
@pytest.mark.parametrize(("name", "culprits"), [("gpu_error_1st", (12, 14)), ("lock_gil_1st", (9, 14))])
def test_real_nccl_hangs_show_each_waiting_rank_in_its_own_op(show, name, culprits):
    job = load_job(str(NCCL / name), history=True)
    page = show(job)
    assert page.locator("#graph .culprit .name").all_text_contents() == [f"rank {n}" for n in culprits]
    view = Overview(job)
    assert len(view.waits_in) == 14
    assert all(record in view.indexed.ranks[rank].records for rank, record in view.waits_in.items())
