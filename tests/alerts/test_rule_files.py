"""The shipped files, checked by their own validators and against the catalog and the docs."""

import re
import subprocess

import pytest
import yaml

from dashboards import queries
from fr_otel.catalog import activity, goodput, state, timing
from fr_otel.catalog.metric import RUN_LABELS
from tests.harness.prometheus import ALERTMANAGER_CONFIG, RULES
from tests.harness.prometheus import ALERTS as DEFAULT
from tests.harness.servers import REPO, program

(DEFAULT_GROUP,) = yaml.safe_load(DEFAULT.read_text())["groups"]
(OTHER_GROUP,) = yaml.safe_load(RULES.read_text())["groups"]
ALL_RULES = DEFAULT_GROUP["rules"] + OTHER_GROUP["rules"]
ALERTS = sorted({rule["alert"] for rule in ALL_RULES})
CATALOG = {metric.name: metric for part in (activity, goodput, timing, state) for metric in part.METRICS}
UNIT_TESTS = RULES.parent / "tests/thresholds.yml"


def passes(*command):
    done = subprocess.run([program(command[0]), *command[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules():
    passes("promtool", "check", "rules", "--lint-fatal", DEFAULT, RULES)


def test_each_file_fits_one_mimir_group_and_no_rule_reads_anothers_result():
    assert max(len(group["rules"]) for group in (DEFAULT_GROUP, OTHER_GROUP)) <= 20
    assert [rule for rule in ALL_RULES if "record" in rule or "ALERTS" in rule["expr"]] == []


def test_each_default_alert_has_one_severity():
    rules = DEFAULT_GROUP["rules"]
    assert len({rule["alert"] for rule in rules}) == len(rules)
    assert {rule["labels"]["severity"] for rule in rules} == {"critical", "warning"}


def test_amtool_accepts_the_configuration():
    passes("amtool", "check-config", ALERTMANAGER_CONFIG)


def test_the_alerts_that_need_many_minutes_of_data_pass_their_promtool_tests():
    passes("promtool", "test", "rules", UNIT_TESTS)


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_links_to_its_own_runbook_and_is_documented(alert):
    links = {rule["annotations"]["runbook_url"] for rule in ALL_RULES if rule.get("alert") == alert}
    board = queries.load("runbooks")
    (number,) = (panel["id"] for panel in board["panels"] if panel["title"] == alert)
    assert {link.partition("}}")[2] for link in links} == {f"/d/{board['uid']}?viewPanel={number}"}
    assert f"`{alert}`" in (REPO / "docs/alerts.md").read_text()


def test_the_runbook_links_of_released_alerts_still_open_their_own_runbooks():
    released = """JobHung JobCrashed MachineFault JobCrashLooping JobSlow JobSilent RankBlocking RankCrashed
        CollectiveMismatch CollectiveStuck RanksMissing RankUnresponsive Straggler Paused WaitCounterStuck
        ExporterStale ExporterLosingData"""
    panels = queries.load("runbooks")["panels"]
    titles = {panel["id"]: panel["title"] for panel in panels}
    assert len(titles) == len(panels), "two alerts link to one panel"
    for number, name in enumerate(released.split(), 1):
        assert titles[number] == f"Training{name}"


def test_every_name_and_label_that_is_selected_is_in_the_catalog():
    text = "\n".join(path.read_text() for path in (DEFAULT, RULES, UNIT_TESTS))
    selectors = re.findall(r"\b((?:\w+:)?fr_[\w:]*\w)(?:\{([^}]*)\})?", text)
    assert {name for name, _ in selectors} - CATALOG.keys() == set()
    for name, matchers in selectors:
        if name in CATALOG:
            labels = set(re.findall(r'(\w+)(?:=~?|![=~])"', matchers))
            assert labels <= {"namespace", "owner", *RUN_LABELS, *CATALOG[name].labels}, name


def test_no_rule_depends_on_the_name_of_the_scrape_job():
    assert not re.search(r"\b(job|instance)(=|!=|!~)", DEFAULT.read_text() + RULES.read_text())


def test_alertmanager_names_only_alerts_that_exist():
    patterns = re.findall(r'alertname =~? "([^"]+)"', ALERTMANAGER_CONFIG.read_text())
    for pattern in patterns:
        matched = [alert for alert in ALERTS if re.fullmatch(pattern, alert)]
        assert len(matched) == (len(ALERTS) if "*" in pattern else pattern.count("|") + 1), pattern
