"""The shipped files, checked by their own validators and against the catalog and the docs."""

import re
import subprocess
from functools import cache

import pytest
import yaml

from dashboards import queries
from fr_otel.catalog import activity, state, timing
from fr_otel.catalog.metric import RUN_LABELS
from tests.harness.prometheus import ALERTMANAGER_CONFIG, RULE_GROUPS, RULES
from tests.harness.prometheus import ALERTS as DEFAULT
from tests.harness.servers import REPO, program

(DEFAULT_GROUP,) = yaml.safe_load(DEFAULT.read_text())["groups"]
JOINING = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
ALL_RULES = DEFAULT_GROUP["rules"] + JOINING
ALERTS = sorted({rule["alert"] for rule in ALL_RULES if "alert" in rule})
RECORDED = {rule["record"] for rule in ALL_RULES if "record" in rule}
CATALOG = {metric.name: metric for part in (activity, timing, state) for metric in part.METRICS}
UNIT_TESTS = sorted(RULES.parent.glob("tests/*.yml"))


@cache
def cases_in(path):
    return yaml.safe_load(path.read_text())["tests"]


def passes(*command):
    done = subprocess.run([program(command[0]), *command[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules():
    passes("promtool", "check", "rules", "--lint-fatal", DEFAULT, RULES)


def test_the_default_alerts_fit_one_mimir_group_stand_alone_and_have_one_severity_each():
    rules = DEFAULT_GROUP["rules"]
    assert len({rule["alert"] for rule in rules}) == len(rules) <= 20
    assert [rule["alert"] for rule in rules if re.search(r":fr_|ALERTS", rule["expr"])] == []
    assert {rule["labels"]["severity"] for rule in rules} == {"critical", "warning"}


def test_amtool_accepts_the_configuration():
    passes("amtool", "check-config", ALERTMANAGER_CONFIG)


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.extended] * (path.stem != "endings")) for path in UNIT_TESTS],
    ids=lambda path: path.stem,
)
def test_the_promtool_tests_pass(path):
    # Without an order, promtool evaluates the groups in a random one.
    assert yaml.safe_load(path.read_text())["group_eval_order"] == RULE_GROUPS
    passes("promtool", "test", "rules", path)


@pytest.mark.parametrize("alert", sorted({rule["alert"] for rule in JOINING if "alert" in rule}))
def test_each_alert_is_tested_silent_firing_and_on_a_look_alike(alert):
    fires = {}
    for test in (test for path in UNIT_TESTS for test in cases_in(path)):
        if kind := re.match(rf"{alert} (is silent|fires|ignores)\b", test["name"]):
            checks = [check for check in test["alert_rule_test"] if check["alertname"] == alert]
            fires.setdefault(kind[1], set()).add(any(check["exp_alerts"] for check in checks))
    assert fires == {"is silent": {False}, "fires": {True}, "ignores": {False}}


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_links_to_its_own_runbook_and_is_documented(alert):
    links = {rule["annotations"]["runbook_url"] for rule in ALL_RULES if rule.get("alert") == alert}
    board = queries.load("runbooks")
    (number,) = (panel["id"] for panel in board["panels"] if panel["title"] == alert)
    assert {link.partition("}}")[2] for link in links} == {f"/d/{board['uid']}?viewPanel={number}"}
    assert f"`{alert}`" in (REPO / "docs/alerts.md").read_text()


def test_every_name_and_label_that_is_selected_is_in_the_catalog_or_recorded():
    text = "\n".join(path.read_text() for path in (DEFAULT, RULES, *UNIT_TESTS))
    selectors = re.findall(r"\b((?:\w+:)?fr_[\w:]*\w)(?:\{([^}]*)\})?", text)
    assert {name for name, _ in selectors} - RECORDED - CATALOG.keys() == set()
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
