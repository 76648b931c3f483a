"""Every attempt that runs now, with the state that its agents export."""

from typing import NamedTuple

from fr_otel.catalog import state as gauges
from fr_otel.catalog.state import JobState
from fr_otel.sources.prometheus.api import Prometheus
from fr_otel.text import printable

# The agents whose heartbeat moves, and which still have a rank that runs or hangs on its way out.
LIVE = (
    f"changes({gauges.HEARTBEAT.name}[150s]) > 0 and on (run, attempt, agent) ("
    f'{gauges.STATE.name}{{state!~"ended|cancelled|crashed"}} > 0 '
    f'or {gauges.JOB_STATE.name}{{state="stalled"}} > 0)'
)
_WORST_FIRST = (
    *(JobState.CRASHED, JobState.KILLED, JobState.STALLED, JobState.OUT_OF_STEP, JobState.UNKNOWN),
    *(JobState.PAUSED, JobState.SLOW, JobState.STARTING, JobState.RUNNING),
)
_ORDER = {state.value: place for place, state in enumerate(_WORST_FIRST)}


class LiveRun(NamedTuple):
    run: str
    attempt: str
    owner: str
    state: str
    # For how long it has been in that state.
    for_s: float
    world_size: int
    cause: str
    # As in `0-7`, and empty for none.
    culprits: str
    awaited: str


def live_runs(url: str, now_s: float | None = None) -> list[LiveRun]:
    """Returns the attempts that run now, the worst first. `now_s` overrides the server's clock."""
    server = Prometheus(url)
    now_s = server.now() if now_s is None else now_s

    def ask(by: str, selector: str) -> list[tuple[dict[str, str], float]]:
        expr = f"max by (run, attempt, {by}) ({selector} > 0 and on (run, attempt, agent) ({LIVE}))"
        return server.vector(expr, now_s)

    def key(labels: dict[str, str]) -> tuple[str, str]:
        return labels.get("run", ""), labels.get("attempt", "")

    sizes = {key(labels): int(size) for labels, size in ask("", gauges.WORLD_SIZE.name)}
    roles = ask("role, ranks", f'{gauges.JOB_RANKS.name}{{role=~"culprits|awaited"}}')
    ranks = {(key(labels), labels.get("role")): labels.get("ranks", "") for labels, _ in roles}
    states = ask("owner, state, cause", gauges.JOB_STATE.name)
    runs: dict[tuple[str, str], LiveRun] = {}
    # Where an attempt's nodes differ, the worst has the word.
    for labels, since_s in sorted(
        states, key=lambda one: (_ORDER.get(one[0].get("state", ""), 0), key(one[0]))
    ):
        name = key(labels)
        run, attempt, owner, state, cause = (
            printable(labels.get(part, ""), 200) for part in ("run", "attempt", "owner", "state", "cause")
        )
        culprits, awaited = (printable(ranks.get((name, role), ""), 60) for role in ("culprits", "awaited"))
        lasted_s = max(now_s - since_s, 0)
        runs.setdefault(
            name, LiveRun(run, attempt, owner, state, lasted_s, sizes.get(name, 0), cause, culprits, awaited)
        )
    return list(runs.values())
