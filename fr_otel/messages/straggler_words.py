"""Says which ranks are slow, what they cost, and where their time goes."""

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.messages import wording
from fr_otel.model.lost_time import Place
from fr_otel.model.pace import Basis, Lag
from fr_otel.model.verdict import Verdict
from fr_otel.text import duration, printable

_MOST_SHOWN = 4
_HOST_ONLY = (
    "ops are not timed here, so only lateness on the host can be seen, and a busy GPU may hide it; "
    "TORCH_NCCL_ENABLE_TIMING=1 also shows a slow GPU"
)
_PLACES = {
    Place.INPUT: "its extra time goes to input: it waits for its next batch",
    Place.HOST: "its extra time is on the host, and is neither in a DataLoader nor in garbage collection",
    Place.GPU: "its extra time is on its GPU, where the same work takes longer",
}


def situation(indexed: IndexedJob, verdict: Verdict) -> str:
    over = indexed.from_files or all(rank.state in DEAD for rank in indexed.ranks.values())
    return f"the job {'ran, but waited' if over else 'runs, but waits'} for {wording.ranks(verdict.culprits)}"


def _seconds(seconds: float) -> str:
    if 0.001 <= seconds < 0.01:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds:.1f} s" if 1 <= seconds < 10 else duration(seconds)


def _cost(indexed: IndexedJob, lag: Lag) -> str:
    share = f"{lag.share:.0%} of the job's time"
    if lag.step_delay_s is None:
        return f"{wording.who(indexed, lag.rank)} keeps the others waiting for {share}"
    step = _seconds(lag.step_delay_s / lag.share)
    return f"{wording.who(indexed, lag.rank)} adds {_seconds(lag.step_delay_s)} to a step of {step}: {share}"


def _since(lag: Lag) -> str:
    if lag.from_start:
        return f"it has been slow for at least {_seconds(lag.lasted_s)}"
    since = "" if lag.since_step is None else f", since about step {lag.since_step}"
    return f"it has been slow for {_seconds(lag.lasted_s)}{since}"


def _place(indexed: IndexedJob, lag: Lag) -> str:
    slot = lag.slot
    if slot is None:
        return f"collectives on {wording.group(indexed, lag.group)}"
    text = f"{printable(slot.op, 60)} on {wording.group(indexed, slot.group)}"
    text += ", the step's first op" if slot.opens_step else ""
    return text + wording.from_site(slot.site)


def _why(indexed: IndexedJob, lag: Lag) -> list[str]:
    rows = [_PLACES[lag.place]] if lag.place else []
    pace = indexed.ranks[lag.rank].pace
    if pace and pace.throttled and lag.place in (Place.GPU, None):
        rows.append(f"its GPU is throttled by {printable(' and '.join(pace.throttled), 200)}")
    return rows


def describe(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    lags = verdict.lags
    if not lags:
        return [verdict.reason] if verdict.reason else []
    shown = lags if len(lags) <= _MOST_SHOWN else lags[: _MOST_SHOWN - 1]
    rows = [_cost(indexed, lag) for lag in shown]
    if rest := [lag.rank for lag in lags[len(shown) :]]:
        hosts = {indexed.ranks[lag.rank].host for lag in lags}
        where = f", all on {printable(host, 80)}" if len(hosts) == 1 and (host := hosts.pop()) else ""
        rows.append(f"so do {wording.ranks(rest)}{where}")
    rows += [_since(lags[0]), f"it is late for {_place(indexed, lags[0])}", *_why(indexed, lags[0])]
    return rows + [_HOST_ONLY] * any(lag.basis is Basis.ARRIVAL for lag in lags)
