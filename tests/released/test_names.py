"""Programs, dashboards and alerts that were written against a release keep working."""

import re

from tests.released.names import REPO, current_names, listed_in, matches

RELEASED = set(listed_in("names.txt"))
RETIRED = [line for line in listed_in("retired.txt") if not line.startswith("stored ")]


def retired_names():
    return {name for name in RELEASED if any(matches(line, name) for line in RETIRED)}


def test_no_released_name_has_gone_unless_it_is_retired():
    assert len(RELEASED) > 600
    metrics = {name.split()[1] for name in retired_names() if name.startswith("metric ")}
    labels = {name for name in RELEASED if name.startswith("label ") and name.split()[1] in metrics}
    assert sorted(RELEASED - current_names() - retired_names() - labels) == []


def test_each_retired_name_was_released_has_gone_and_is_in_the_changelog():
    assert [line for line in RETIRED if not any(matches(line, name) for name in RELEASED)] == []
    assert sorted(retired_names() & current_names()) == []
    mentioned = [
        text for text in re.findall(r"`([^`\n]+)`", (REPO / "CHANGELOG.md").read_text()) if text != "*"
    ]
    for name in retired_names():
        own = name.split()[1 if name.startswith("metric ") else -1]
        assert any(matches(text, own) for text in mentioned), f"CHANGELOG.md does not mention `{own}`"
