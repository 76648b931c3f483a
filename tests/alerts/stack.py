"""Real jobs on two launchers that share no folder, watched by a real Prometheus with the shipped rules."""

import json
import subprocess
import sys

from tests.harness.jobs import clean_environ

# High enough that busy cores make no stall of their own.
STALL_S = 10


class Watched:
    def __init__(self, launch, server):
        self.launch = launch
        self.server = server
        self.jobs = {}
        self._targets = []

    def start(self, run, *args, env=None, scraped=True, **how):
        env = {"FR_OTEL_RUN": run, "FR_OTEL_STALL_SECONDS": STALL_S, **(env or {})}
        job = self.jobs[run] = self.launch(*args, nodes=2, shared=False, env=env, **how)
        if scraped:
            self._targets += job.metrics_urls
            self.server.scrape(self._targets)
        return job

    def until(self, run, expr):
        """The result of a query, once there is one. `RUN` stands for the run's label."""
        expr = expr.replace("RUN", f'run="{run}"')
        return self.jobs[run].until(lambda: self.server.query(expr), expr, timeout=180)

    def ever_fired(self, run):
        found = self.server.query(f'last_over_time(ALERTS{{run="{run}", alertstate="firing"}}[1h])')
        return {
            (labels["alertname"], int(labels["rank"]) if "rank" in labels else None) for labels, _ in found
        }

    def diagnose(self, run):
        """The exit code and the JSON of the real command."""
        command = [sys.executable, "-m", "fr_otel", "diagnose", "--prometheus", self.server.url]
        done = subprocess.run(
            [*command, "--run", run, "--json"], capture_output=True, text=True, env=clean_environ()
        )
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)
