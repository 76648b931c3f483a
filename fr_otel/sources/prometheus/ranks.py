"""What the agents' reports show of each rank: its state, and the ops that it waits in. Pure.

Raises ValueError on labels that no agent writes.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from fr_otel.catalog import activity, timing
from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Metric
from fr_otel.diagnosis.indexed_job import DEAD
from fr_otel.model.record import Frame, Kind, Record, Stage, Status
from fr_otel.model.snapshot import Ending, GroupView, RankSnapshot, RankState, WaitCounter
from fr_otel.model.verdict import Excuse, ExcuseKind
from fr_otel.text import parse_rank_ranges

_UNUSED = (gauges.CULPRIT, gauges.CULPRIT_INFO, gauges.CAUSE, gauges.OP_TRACE, gauges.PENDING)
METRICS = (*(metric for metric in gauges.METRICS if metric not in _UNUSED), activity.STEP, timing.COST)

_PLACE = re.compile(r"(.*) \((.*):(\d{1,9})\)")
_members = lru_cache(maxsize=1 << 14)(parse_rank_ranges)


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class Report(NamedTuple):
    """One scrape of an agent, or one push."""

    agent: str
    series: list[Series]
    # The node's clock at that moment.
    clock_s: float
    # For how long the agent has been silent, if that is too long.
    lost_s: float | None = None

    def all(self, metric: Metric) -> list[Series]:
        """Returns the metric's series that hold. One that no longer does may be there as 0."""
        return [series for series in self.series if series.name == metric.name and series.value > 0]


class _Rank(NamedTuple):
    rank: int
    report: Report
    # Its own series, by their metric's name.
    series: dict[str, list[Series]]

    def all(self, metric: Metric) -> list[Series]:
        """Returns the metric's series that hold. One that has vanished is pushed as 0."""
        return [series for series in self.series.get(metric.name, ()) if series.value > 0]

    def value(self, metric: Metric, **labels: str) -> float | None:
        found = self.series.get(metric.name, ())
        return next((s.value for s in found if labels.items() <= s.labels.items()), None)


def snapshots(reports: Sequence[Report], speaker: Report) -> tuple[RankSnapshot, ...]:
    """Returns the ranks. `speaker` is the report whose verdict counts, and says where the culprits are."""
    places = [series for report in reports for series in report.all(gauges.AWAITED)]
    stacks = {s.labels["rank"]: _stack(s.labels["place"]) for s in (*places, *speaker.all(gauges.JOB_STATE))}
    found = {}
    # Where an agent was started again under another name, the newer one has the last word.
    for report in sorted(reports, key=lambda report: (report.lost_s is None, report.clock_s)):
        ranks: dict[str, _Rank] = {}
        for series in report.series:
            if name := series.labels.get("rank"):
                own = ranks.get(name) or ranks.setdefault(name, _Rank(int(name), report, {}))
                own.series.setdefault(series.name, []).append(series)
        for name, own in ranks.items():
            if own.all(gauges.STATE):
                found[own.rank] = _snapshot(own, stacks.get(name, ()))
    return tuple(found[rank] for rank in sorted(found))


def _stack(place: str) -> tuple[Frame, ...]:
    match = _PLACE.fullmatch(place)
    return (Frame(match[1], match[2], int(match[3])),) if match else ()


def _snapshot(own: _Rank, stack: tuple[Frame, ...]) -> RankSnapshot:
    about = own.all(gauges.STATE)[0].labels
    state = RankState(about["state"])
    blind = {series.labels["kind"] for series in own.all(gauges.BLIND)}
    ending = next(map(_ending, own.all(gauges.END_TIME)), None)
    quiet_s, step = own.value(gauges.QUIET), own.value(activity.STEP)
    lost = own.report.lost_s is not None and state not in DEAD
    return RankSnapshot(
        own.rank,
        RankState.LOST if lost else state,
        about["host"] or None,
        int(own.value(gauges.PID) or 0) or None,
        own.report.agent,
        tuple(_group(own, series.labels) for series in own.all(gauges.GROUP)),
        tuple(sorted(_waits(own, ending), key=lambda record: record.start_ns)),
        records_current="records" not in blind,
        sees_p2p="p2p" not in blind,
        quiet_s=None if state in DEAD else quiet_s,
        data_age_s=own.report.lost_s if lost else own.value(gauges.DATA_AGE),
        excuse=next(_excuses(own), None),
        ending=ending,
        counters=tuple(
            WaitCounter(s.labels["counter"], 1, 1, 0.0, 0.0, s.value) for s in own.all(gauges.COUNTER_AGE)
        ),
        step=None if step is None else int(step),
        stack=stack,
    )


def _ending(series: Series) -> Ending:
    how = series.labels
    return Ending(
        int(series.value * 1e9),
        int(how["exit_code"]) if how["exit_code"] else None,
        how["signal"] or None,
        how["exception"] or None,
        state_before=RankState(how["state_before"]),
        from_op=how["from_op"] == "true",
    )


def _excuses(own: _Rank) -> Iterator[Excuse]:
    for series in own.all(gauges.EXCUSE):
        if series.labels["kind"] != gauges.CONNECTING:
            yield Excuse(ExcuseKind(series.labels["kind"]), series.labels["reason"], own.rank, series.value)


def _group(own: _Rank, about: dict[str, str]) -> GroupView:
    entered = own.value(gauges.SEQUENCE, group=about["group"])
    return GroupView(
        about["group"],
        about["description"],
        about["backend"],
        _members(about["members"]) or None,
        None if entered is None else int(entered),
        about["idle"] == "true",
    )


def _message(rank: int, route: str) -> tuple[Kind, int]:
    sender, receiver = map(int, route.split(">"))
    return (Kind.SEND, receiver) if sender == rank else (Kind.RECV, sender)


def _waits(own: _Rank, ending: Ending | None) -> Iterator[Record]:
    until_ns = ending.at_ns if ending else int(own.report.clock_s * 1e9)
    for age, sequence in ((gauges.OP_AGE, gauges.OP_SEQUENCE), (gauges.FINAL_AGE, gauges.FINAL_SEQUENCE)):
        for series in own.all(age):
            about = series.labels
            op = {name: about[name] for name in sequence.labels}
            kind, peer = Kind.COLLECTIVE, None
            if about["route"]:
                kind, peer = _message(own.rank, about["route"])
            elif about["peer"]:
                kind = Kind.SEND if about["op"] == Kind.SEND.value else Kind.RECV
            record = Record(
                about["group"],
                about["op"],
                int(own.value(sequence, **op) or 0),
                kind,
                Status.OPEN,
                until_ns - int(series.value * 1e9),
                timeout_s=own.value(gauges.OP_TIMEOUT, **op) or None,
                peer=peer,
                age_s=series.value,
                stage=next(
                    (stage for stage in Stage if own.value(gauges.OP_STAGE, **op, stage=stage.value)), None
                ),
            )
            if (outcome := about.get("outcome")) in ("timed_out", "failed"):
                error = outcome.replace("_", " ")
                record = record._replace(
                    status=Status.FAILED, error=error, duration_ns=until_ns - record.start_ns, age_s=None
                )
            yield record
