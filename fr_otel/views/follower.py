"""Reads one run again and again."""

import time
from collections.abc import Callable, Sequence

from fr_otel.model.errors import InputError
from fr_otel.model.snapshot import Job
from fr_otel.sources.load import is_prometheus, is_url, load_job
from fr_otel.views.overview import Overview, Role
from fr_otel.views.rates import Meter, from_prometheus


class Follower:
    """Holds the latest reading of a run as `view` and `rates`, which `read` replaces."""

    def __init__(
        self,
        target: str | Sequence[str],
        run: str | None,
        attempt: str | None,
        world_size: int | None,
        fetch_other_nodes: Callable[[str], object] = lambda _: None,
    ) -> None:
        """Takes the first reading. `fetch_other_nodes` brings a live run's folder up to date."""
        self._fetch_other_nodes = fetch_other_nodes
        self._targets = [target] if isinstance(target, str) else target
        self._target = self._targets[0]
        self._asked = run
        self._world_size = world_size
        self._attempt = attempt
        self._is_prometheus = is_prometheus(self._target)
        self._meter = Meter()
        self._take(load_job(target, world_size=world_size, run=run, attempt=attempt))
        if self.view.job.partial:
            self.read()

    def read(self) -> None:
        if "-" in self._targets or (self.view.indexed.from_files and not is_url(self._target)):
            return
        if self.view.job.location and not is_url(self._target):
            self._fetch_other_nodes(self.view.job.location)
        try:
            # With two live runs, "the newest" would change at every reading.
            run = self._asked or self.view.job.run
            job = load_job(self._targets, world_size=self._world_size, run=run, attempt=self._attempt)
        except InputError:
            # A run has a provisional name until its ranks have met.
            if self._asked or self._attempt or not {Role.STARTING, Role.MISSING} >= set(self.view.roles):
                raise
            job = load_job(self._targets, world_size=self._world_size)
        self._take(job)

    def _take(self, job: Job) -> None:
        self.rates = (
            from_prometheus(self._target, job)
            if self._is_prometheus
            else self._meter.read(job, time.monotonic())
        )
        self.view = Overview(job)

    @property
    def awaits_rates(self) -> bool:
        """Whether the job moves, and another reading would tell how fast."""
        moving = Role.RUNNING in self.view.roles and not self.view.verdict.stalls
        return moving and not self.rates.collectives and not is_url(self._target)
