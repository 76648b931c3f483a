"""Whose job it is: where the name comes from, and all that it reaches."""

import json

import pytest

from fr_otel import config
from fr_otel.agent.identity import Identity
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.hello import read_hello
from fr_otel.launchers import find_place
from tests.commands.history.past import command, pick
from tests.harness.feed import SimulatedHook
from tests.harness.prometheus import http_server

OWNER = 'Zoë <!channel> "speech"'
SOURCES = {
    "FR_OTEL_OWNER": (" ada ", "ada"),
    "OTEL_RESOURCE_ATTRIBUTES": ("team=x,owner=bo%20b", "bo b"),
    "POD_OWNER": ("cy", "cy"),
    "SLURM_JOB_ACCOUNT": ("speech", "speech"),
    "SLURM_JOB_USER": ("dee", "dee"),
}


@pytest.mark.parametrize("first", range(len(SOURCES) + 1))
def test_the_first_source_that_is_set_names_the_owner(first, monkeypatch):
    present = list(SOURCES.items())[first:]
    # The downward API sets a variable to nothing where a pod lacks the label.
    environ = dict.fromkeys(SOURCES, "") | {name: text for name, (text, _) in present}
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", environ["OTEL_RESOURCE_ATTRIBUTES"])
    (hello, _), *_ = SimulatedHook(0, 1, 1, "gloo", 1, []).hello()
    hello = read_hello({**hello, "attributes": find_place(environ).attributes})
    identity = Identity(hello, config.load(environ)[0], False, Outside())
    expected = present[0][1][1] if present else None
    assert identity.owner == identity.resource("run", "1").get("owner") == expected


def test_the_owner_of_a_hung_job_is_wherever_the_job_is_told_of(launch, receiver, tmp_path, capsys):
    posts, targets = [], tmp_path / "targets"

    def slack(method, path, body):
        posts.append(json.loads(body)["text"])
        return 200, {}, b"ok"

    with http_server(slack) as url:
        env = {"FR_OTEL_OWNER": OWNER, "FR_OTEL_WEBHOOK": url, "FR_OTEL_DISCOVERY_DIR": targets}
        job = launch(fault="sleep", culprit=1, ranks=2, env={**receiver.env, **env})
        job.until(lambda: posts and receiver.points and receiver.spans, "the post, the metrics and the spans")
    assert posts[0].splitlines()[1] == 'owner      Zoë &lt;!channel&gt; "speech"'
    assert {sample.labels["owner"] for sample in job.metrics()} == {OWNER}
    assert {point.labels["owner"] for point in receiver.points} == {OWNER}
    assert {span.resource["owner"] for span in receiver.spans} == {OWNER}
    assert [json.loads(entry.read_text())[0]["labels"] for entry in targets.iterdir()] == [{"owner": OWNER}]
    job.until(lambda: list(job.dir.glob("*/*/incident*")), "the saved incident")
    assert command(capsys, "diagnose", job.dir, "--json", status=1)[0]["owner"] == OWNER

    def listed(*filters):
        return pick(command(capsys, "runs", job.dir, "--json", *filters)[0], "owner")

    assert listed() == listed("--owner", OWNER, "--state", "RUNNING", "--state", "lost") == [(OWNER,)]
    assert listed("--owner", "somebody") == listed("--state", "failed") == []
