"""Many simulated jobs in one real Prometheus, scraped once a minute while Grafana expects 15 s."""

import pytest

from dashboards.source.states import AMBER, GREY
from tests.alerts.scenes import END_S, ONSET_S, PLACE, STEP_S
from tests.harness.delivery import EPOCH_S, Pushed, Scraped, history
from tests.harness.grafana import grafana
from tests.harness.prometheus import prometheus

pytestmark = pytest.mark.extended

ODD_NAME = 'a "b" (c|.*) \\d $e + & #'
# Worst first: each run's state and its culprit.
RUNS = {
    "crash": ("crashed", "rank 2 on node-1"),
    "dies_of_a_mismatch": ("crashed", "rank 2 on node-1"),
    "gpu_error": ("crashed", "rank 2 on node-1"),
    "stopped": ("hung, then killed", "rank 1 on node-0"),
    "mismatch": ("mismatch", "rank 1 on node-0"),
    "hang": ("blocked by a rank", "rank 2 on node-1"),
    "network": ("stuck", None),
    "all_killed": ("no fresh data", None),
    "pod_killed": ("no fresh data", None),
    "slow": ("slow", "rank 3 on node-1"),
    "declared": ("paused", None),
    ODD_NAME: ("running", None),
    "cancelled": ("cancelled", None),
    "clears": ("ended", None),
    "ended": ("ended", None),
}
TOP_BAR = ["Training: all runs", "Training: one run"]
OWNED = ("hang", "ended")
XID = 'DCGM_FI_DEV_XID_ERRORS{{UUID="GPU-{0}"}} {1} {2}\n'
GPU = 'fr_rank_gpu_info{{run="hang",attempt="{3}",rank="{0}",uuid="GPU-{0}"}} 1 {2}\n'
# Nor does the simulator have these. Each rises by this much a second.
RISING = {
    'fr_collective_bus_bytes_total{{{},agent="node-0/0",group="0",op="all_reduce"}}': 1e9,
    'fr_collective_duration_seconds_sum{{{},agent="node-0/0",group="0",op="all_reduce",source="gpu"}}': 0.5,
    'fr_wait_counter_active_seconds{{{},rank="1",counter="compile"}}': 1,
}


def start(folder, deliveries, end_s=END_S, more=""):
    path = history(folder / "history", deliveries, end_s)
    path.write_text(more + path.read_text())
    return prometheus(folder, rules=(), history=path)


@pytest.fixture(scope="module")
def front():
    with grafana() as opened:
        yield opened


@pytest.fixture(scope="module")
def view(front, scene, tmp_path_factory):
    """The healthy run is there twice, since it is both scraped and pushed."""
    jobs = [scene("healthy", run) if run == ODD_NAME else scene(run) for run in RUNS]
    deliveries = [(job, Scraped(60, pods=job.run in OWNED)) for job in jobs]
    deliveries.append((scene("healthy", ODD_NAME), Pushed(60)))
    now = (EPOCH_S + END_S, scene("hang").attempt)
    made_up = "".join(line.format(rank, 77 + rank, *now) for line in (XID, GPU) for rank in range(4))
    slow = f'run="slow",attempt="{scene("slow").attempt}"'
    for series, rate in RISING.items():
        made_up += "".join(f"{series.format(slow)} {rate * s} {now[0] - 120 + s}\n" for s in (0, 60, 120))
    with start(tmp_path_factory.mktemp("fleet"), deliveries, more=made_up) as server:
        yield lambda run=None, range_s=900, **chosen: front.view(server, run, range_s, 15, now[0], **chosen)


def test_all_runs_have_their_state_and_culprit_worst_first(view):
    rows = view().rows("Runs, worst first")
    assert [row["State"] for row in rows] == [state for state, _ in RUNS.values()]
    shown = {row["Run"]: (row["State"], row.get("Culprit", "").partition(":")[0] or None) for row in rows}
    assert shown == RUNS
    (hang,) = (row for row in rows if row["Run"] == "hang")
    assert (hang["Owner"], hang["Awaited ranks"], hang["Ranks reporting"]) == ("ada", "2", "4 of 4")
    assert hang["Since progress"] + hang["Time to timeout"] == pytest.approx(600, abs=60)
    assert hang["Since"] / 1000 == pytest.approx(EPOCH_S + ONSET_S, abs=5)


def test_the_tallies_count_attempts_and_the_history_holds_only_those_that_had_trouble(view):
    titles = ("Stuck or crashed", "State not known", "Slow", "Paused", "Running")
    assert [view().figure(title) for title in titles] == [[7], [2], [1], [1], [1]]
    listed = {legend.partition(",")[0] for legend in view().lines("Attempts that had trouble")}
    assert listed == {*list(RUNS)[:7], "slow", "clears"}


@pytest.mark.parametrize("chosen", [{"owner": "ada"}, {"namespace": ["team", "other"]}])
def test_the_list_of_runs_can_be_filtered(view, chosen):
    assert (view().offered["owner"], view().offered["namespace"]) == (["ada"], ["team"])
    assert [row["Run"] for row in view(**chosen).rows("Runs, worst first")] == list(OWNED)
    assert view(**chosen).figure("Incidents") == [1] and view(cluster="far").figure("Incidents") == []


def test_failing_hosts_are_those_of_the_culprits(view):
    assert view().rows("Failing hosts") == [
        {"Host": "node-1", "Attempts": 5, "Runs": 5, "Machine or network faults": 1},
        {"Host": "node-0", "Attempts": 2, "Runs": 2},
    ]


@pytest.mark.parametrize(
    ("run", "ranks"),
    [
        ("hang", ["waiting", "waiting", "at fault", "waiting"]),
        ("mismatch", ["waiting", "at fault", "waiting", "waiting"]),
        ("declared", ["excused", "waiting", "waiting", "waiting"]),
        ("slow", ["running", "running", "running", "slow"]),
        (ODD_NAME, ["running"] * 4),
    ],
)
def test_one_run_shows_its_own_state_culprit_and_ranks(view, run, ranks):
    one, (state, who) = view(run), RUNS[run]
    assert one.figure("State") == [state]
    assert one.figure("At fault") == [who or "Nobody is named"]
    named = {who: ranks[int(who.split()[1])]} if who else {}
    assert one.latest("Ranks over time") == named | {f"rank {rank}": text for rank, text in enumerate(ranks)}


@pytest.mark.parametrize(("run", "verdict", "rank"), [("hang", "absent", "2"), ("crash", "crashed", "2")])
def test_one_run_says_why_and_what_to_do(view, scene, run, verdict, rank):
    one, cause = view(run), scene(run).told[-1].verdict.cause
    assert one.rows("Why, and what to do") == [
        {"Verdict": verdict, "Cause": cause.name, "Domain": cause.domain.value, "What to do": cause.advice}
        | {"Rank": rank, "Host": "node-1", "In": PLACE}
    ]
    first = one.rows("Ranks that stand out")[0]
    assert (first["Rank"], first["Status"], first["Host"]) == (rank, "at fault", "node-1")


def test_a_hang_shows_the_op_and_the_culprits_gpu(view):
    (op,) = view("hang").rows("Unfinished ops")
    assert (op["Op"], op["Involves culprit"], op["Ranks waiting"]) == ("all_reduce", "rank 2", "3")
    assert view("hang").rows("The culprits' GPUs") == [{"Rank": "2", "GPU": "GPU-2", "Last Xid": 79}]


def test_gpu_timed_ops_give_the_bus_bandwidth_and_an_active_wait_counter_is_listed(view):
    one = view("slow")
    assert one.latest("Bus bandwidth") == pytest.approx({"all_reduce on default_pg": 2e9})
    assert one.rows("Active now, on any node") == [
        {"Counter": "compile", "Ranks": "1", "Longest on rank": "1", "For": 120}
    ]


def test_only_the_straggler_makes_others_wait(view):
    assert view("slow").latest("Who makes others wait") == {"rank 3 on node-1": pytest.approx(0.23, abs=0.05)}


def test_a_pause_is_amber_and_shows_who_is_awaited(front, scene, tmp_path):
    with start(tmp_path, [(scene("works"), Scraped(15))], 150) as server:
        one, every = (front.view(server, run, 60, 15, EPOCH_S + 150) for run in ("works", None))
        assert (one.figure("State"), one.figure("Awaited")) == (["paused"], ["rank 2"])
        assert one.figure("At fault") == ["Nobody is named"]
        (row,) = one.rows("Ranks that stand out")
        assert (row["Status"], row["Rank"], row["Host"], row["Detail"]) == ("awaited", "2", "node-1", PLACE)
        assert [(row["State"], row["Awaited ranks"]) for row in every.rows("Runs, worst first")] == [
            ("paused", "2")
        ]
        for board in (one, every):
            assert AMBER in board.colours() and "green" not in board.colours()


def test_the_link_of_each_row_opens_that_run_whatever_its_name(view):
    every = view()
    rows = every.cells("Runs, worst first")
    assert len(rows) == len(RUNS)
    for row in rows:
        one = every.follow(*row["Run"]["links"])
        assert (one.offered["run"], one.chosen["attempt"]) == ([row["Run"]["value"]], row["Attempt"]["value"])


@pytest.mark.parametrize("address", ["/d/fr-otel-runbooks?viewPanel=1", "/d/fr-otel-trace?var-trace_id=5b8a"])
def test_the_top_bar_leads_back_to_the_runs(view, address):
    board = view().follow(address)
    opened = [board.follow(board.top_links[title]).board["title"] for title in TOP_BAR]
    assert opened == TOP_BAR


def test_a_run_that_arrives_twice_counts_once_and_no_panel_is_empty_for_the_slow_scrapes(view):
    one = view(ODD_NAME)
    assert (one.figure("Ranks reporting"), one.latest("Agents reporting")) == (["4 of 4"], {"agents": 2})
    assert one.latest("Step time") == pytest.approx({"median rank": STEP_S}, rel=0.05)
    assert one.latest("Ops a second") == pytest.approx({"all_reduce on default_pg": 1 / STEP_S}, rel=0.2)
    assert set(one.lines("State over time")[ODD_NAME][-8:]) == {"running"}


def test_lost_time_and_incidents_are_those_of_the_time_range(view):
    (hang,) = (row for row in view().rows("Lost time by run") if row["Run"] == "hang")
    # Its nodes were last scraped at the end and 55 s before.
    hours = 2 * (2 * (END_S - ONSET_S) - 55) / 3600
    assert hang == {"Run": "hang", "Owner": "ada", "GPU-hours": pytest.approx(hours, rel=0.05)}
    assert view(range_s=120, owner="ada").figure("GPU-hours lost to hangs")[0] < hours
    assert (view().figure("Incidents"), view(range_s=30).figure("Incidents")) == ([8], [0])


def test_gpu_hours_are_shown_by_owner_and_by_cause(front, scene, tmp_path):
    deliveries = [(scene("hang"), Scraped(60, pods=True)), (scene("ended"), Scraped(60))]
    with start(tmp_path, deliveries) as server:
        ada, every = (
            front.view(server, None, 900, 15, EPOCH_S + END_S, **only) for only in ({"owner": "ada"}, {})
        )
        hours = {row["Went to"]: row["GPU-hours"] for row in ada.rows("GPU-hours by cause")}
        owned, unowned = every.rows("GPU-hours by owner")
    seconds = {part: hours[part] * 3600 / 4 for part in ("steps", "hang")}
    assert seconds == pytest.approx({"steps": ONSET_S, "hang": END_S - ONSET_S}, rel=0.1)
    used = sum(hours.values())
    lost = used - hours["steps"] - hours.get("other", 0)
    assert owned.pop("Owner") == "ada" and "Owner" not in unowned
    assert owned == pytest.approx({"Used": used, "Lost": lost, "Goodput": hours["steps"] / used})


def test_what_has_no_data_is_grey_and_samples_that_linger_do_not_pass_for_health(view, scene):
    assert view("all_killed").latest("Ranks over time") == {"rank 2": "no data", "rank 3": "no data"}
    assert view("never ran").colours() == {GREY}
    assert "green" not in view("all_killed", range_s=30, attempt=scene("all_killed").attempt).colours()
