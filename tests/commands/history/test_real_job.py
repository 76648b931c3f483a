"""A real job that hangs, is ended and restarts, as its folder and a real Prometheus remember it."""

import os
import subprocess
import sys

import pytest

from tests.commands.history.past import command, pick
from tests.harness.prometheus import otlp_store, prometheus
from tests.test_actions import ABORT, HANGS_ONCE

GID = 4321
# It starts as root, to load the program from wherever that is, and becomes someone else to read the folder.
AS_ANOTHER_USER = """
import os, sys, fr_otel.commands.history.from_folders, fr_otel.commands.history.output
from fr_otel.commands.cli.main import build_parser
args = build_parser().parse_args(["runs", "."])
os.setgroups([]), os.setgid(int(sys.argv[1])), os.setuid(65534)
args.command(args)
"""


@pytest.mark.extended
def test_the_folder_and_prometheus_tell_the_same_story(launch, tmp_path, capsys):
    with prometheus(tmp_path, rules=()) as server, otlp_store(tmp_path, server) as endpoint:
        env = ABORT | {
            "OTEL_METRICS_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": endpoint,
            "OTEL_METRIC_EXPORT_INTERVAL": 500,
            "FR_OTEL_UNIX_GROUP": GID,
        }
        job = launch(script="script.py", args=[HANGS_ONCE], ranks=2, env=env, options=["--max-restarts=1"])
        job.succeeds().until(lambda: not job.agents(), "the agents' end")
        job.until(lambda: len(server.query('fr_rank_state{state="ended"} > 0')) >= 2, "the last push")
        stored, _ = command(capsys, "runs", "--prometheus", server.url, "--json")
    saved, _ = command(capsys, "runs", job.dir, "--json")

    assert pick(saved, "verdict", "culprits") == [("unresponsive", [1]), ("healthy", [])]
    fields = ("run", "attempt", "state", "verdict", "cause", "culprits", "hosts")
    assert pick(stored, *fields) == pick(saved, *fields)
    for rows in (saved, stored):
        assert len(rows[0]["incidents"]) == 1 and rows[0]["hung_gpu_hours"] > 0 < rows[0]["restart_gpu_hours"]
    if os.geteuid() == 0:
        for gid, may_read in ((GID, True), (GID + 1, False)):
            as_other = [sys.executable, "-c", AS_ANOTHER_USER, str(gid)]
            done = subprocess.run(as_other, cwd=job.dir, capture_output=True, text=True)
            assert ("unresponsive" in done.stdout) == may_read, done.stderr
