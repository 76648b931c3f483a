"""The history in Prometheus, from a fixed number of queries however many runs there are."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from fr_otel.catalog import activity, goodput, timing
from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Metric
from fr_otel.commands.history.attempts import Finding, Incident, PastAttempt, State, final_state
from fr_otel.model.goodput import Account, Part
from fr_otel.model.verdict import VerdictKind
from fr_otel.sources.prometheus.api import CLOCKS_S, Labels, Points, Prometheus, quoted
from fr_otel.text import printable

DEFAULT_DAYS = 30
# Two missed reports at the longest usual interval, and 15 s.
_LIVE_S = 135
_USUAL_INTERVAL_S = 15.0
# Nothing that fr-otel writes is larger, and a larger number is no date.
_LARGEST = 1e11
_HEALTHY, _STRAGGLER = VerdictKind.HEALTHY.value, VerdictKind.STRAGGLER.value
_NOT_HUNG = (_HEALTHY, _STRAGGLER, VerdictKind.PAUSED.value, VerdictKind.UNKNOWN.value)
_NOT_SLOW = f'verdict!="{_STRAGGLER}"'

_Series = list[tuple[Labels, Points]]


class _Answers(defaultdict[str, _Series]):
    """Holds one attempt's part of each query's answer, by the query's name."""

    def value(self, query: str) -> float:
        return max((points[-1][1] for _, points in self[query]), default=0.0)

    def by(self, query: str, label: str) -> dict[str, float]:
        return {labels.get(label, ""): points[-1][1] for labels, points in self[query]}


def read_prometheus(url: str, run: str | None, since_s: float | None) -> list[PastAttempt]:
    server = Prometheus(url)
    now_s = server.now()
    back_s = DEFAULT_DAYS * 86400 if since_s is None else max(now_s - since_s, 0)
    window = f"[{math.ceil(back_s) + 2 * CLOCKS_S}s]"
    scope = 'run!=""' if run is None else f"run={quoted(run)}"
    answers: defaultdict[tuple[str, str], _Answers] = defaultdict(lambda: _Answers(list))

    def ask(queries: dict[str, str]) -> None:
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda expr: server.matrix(expr, now_s + CLOCKS_S), queries.values())
            for name, result in zip(queries, results, strict=True):
                for labels, points in result:
                    if points := [point for point in points if 0 < point[1] < _LARGEST]:
                        attempt = labels.get("run", ""), labels.get("attempt", "")
                        answers[attempt][name].append((labels, points))

    ask(_queries(scope, window))
    # A straggler has culprits too, and for days on end.
    if troubled := "|".join(re.escape(name) for (_, name), own in answers.items() if own["causes"]):
        ask({"hosts": f"{gauges.CULPRIT_INFO.name}{{{scope},attempt=~{quoted(troubled)}}}{window}"})
    return [_attempt(*name, own, now_s) for name, own in answers.items() if own.value("start")]


def _queries(scope: str, window: str) -> dict[str, str]:
    def most(metric: Metric, by: str = "", only: str = "", over: str = "max") -> str:
        """Returns a query for the metric's highest value, which also merges scraped and pushed copies."""
        return f"max by (run, attempt, {by}) ({over}_over_time({metric.name}{{{scope},{only}}}{window}))"

    finished = most(gauges.STATE, "rank, state", 'state=~"ended|cancelled|crashed"')
    return {
        "start": f"min by (run, attempt) ({most(gauges.START_TIME, 'agent')})",
        "heartbeat": most(gauges.HEARTBEAT),
        "end": most(gauges.END_TIME),
        "size": most(gauges.WORLD_SIZE, "owner"),
        "finished": f"sum by (run, attempt, state) ({finished})",
        "verdicts": most(gauges.VERDICT, "verdict", over="sum"),
        "culprits": most(gauges.CULPRIT, "verdict, rank", over="sum"),
        "now": f"max by (run, attempt, verdict) ({gauges.VERDICT.name}{{{scope}}} offset {CLOCKS_S}s)",
        "incidents": f"sum by (run, attempt) ({most(activity.INCIDENTS, 'agent, verdict, cause, domain')})",
        "hung": f"sum by (run, attempt) ({most(activity.HUNG, 'agent')})",
        "slowdown": f"max by (run, attempt) (avg_over_time(fr_slowdown_ratio{{{scope}}}{window}))",
        "step": most(timing.USUAL_STEP, over="last"),
        "born": most(goodput.PROCESS_START),
        "parts": most(goodput.GPU_SECONDS, "part"),
        # Only values above 0 are kept, and 0 is a step.
        "edges": f"{most(goodput.STEP_RANGE, 'edge', over='last')} + 1",
        "causes": f"{gauges.CAUSE.name}{{{scope},{_NOT_SLOW}}}{window}",
    }


def _attempt(run: str, attempt: str, answers: _Answers, now_s: float) -> PastAttempt:
    size, ended_s = int(answers.value("size")), answers.value("end")
    finished = answers.by("finished", "state")
    if finished and sum(finished.values()) >= size and ended_s:
        state = final_state(finished)
    else:
        ended_s = answers.value("heartbeat")
        state = State.RUNNING if now_s - ended_s < _LIVE_S else State.LOST
        if state is State.LOST and final_state(finished) is not State.ENDED:
            state = final_state(finished)
    incidents = tuple(_incidents(answers, state, ended_s))
    standing = incidents[-1].finding if incidents and not incidents[-1].cleared else None
    return PastAttempt(
        run=printable(run, 200),
        attempt=printable(attempt, 40),
        world_size=size,
        started_s=answers.value("start"),
        ended_s=ended_s,
        state=state,
        finding=standing or _from_verdicts(answers, state, any_cleared=bool(incidents)),
        incidents=incidents,
        hung_rank_s=answers.value("hung"),
        step_s=answers.value("step") or None,
        slowdown=answers.value("slowdown") or None,
        owner=printable(max(answers.by("size", "owner"), default=""), 100) or None,
        account=_account(answers, size),
    )


def _account(answers: _Answers, size: int) -> Account | None:
    """Returns the attempt's account without the restart before it, which `runs` charges to the last."""
    if not (answers.value("born") and size):
        return None
    seconds = {part: gpu_s / size for part, gpu_s in answers.by("parts", "part").items() if part != Part.GAP}
    seconds[Part.STEPS.value] = seconds.get(Part.STEPS.value, 0.0) + seconds.pop(Part.REPEATED.value, 0.0)
    edges = {edge: int(step) - 1 for edge, step in answers.by("edges", "edge").items()}
    return Account(
        int(answers.value("born") * 1e9), tuple(seconds.items()), edges.get("first"), edges.get("last")
    )


def _incidents(answers: _Answers, state: State, ended_s: float) -> Iterator[Incident]:
    """Yields the incidents. A gauge shows when there was trouble, and a counter how many there were."""
    causes = answers["causes"]
    times = sorted({at_s for _, points in causes for at_s, _ in points})
    if not times:
        return
    steps = sorted(later[0] - earlier[0] for _, points in causes for earlier, later in pairwise(points))
    interval_s = min(steps[(len(steps) - 1) // 2], 60) if steps else _USUAL_INTERVAL_S
    gaps = [(later - earlier, earlier, later) for earlier, later in pairwise(times)]
    cuts = sorted(gaps, reverse=True)[: max(int(answers.value("incidents")) - 1, 0)]
    edges = sorted(at_s for gap_s, *ends in cuts if gap_s > 1.5 * interval_s for at_s in ends)
    for first_s, last_s in zip([times[0], *edges[1::2]], [*edges[::2], times[-1]], strict=True):
        slack_s = 0 if state is State.ENDED else 2 * interval_s + 5
        cleared = last_s < times[-1] or last_s < ended_s - slack_s
        yield Incident(first_s, _finding(answers, first_s, last_s), cleared)


def _finding(answers: _Answers, first_s: float, last_s: float) -> Finding:
    named = [(labels, dict(points)) for labels, points in answers["hosts"]]
    findings = []
    for labels, points in answers["causes"]:
        if not (at_s := max((at_s for at_s, _ in points if first_s <= at_s <= last_s), default=0.0)):
            continue
        # One report's samples bear one time, so these are the culprits that went with this cause.
        culprits = [one for one, times in named if at_s in times]
        verdict, cause, domain = (
            printable(labels.get(key, ""), 40) for key in ("verdict", "cause", "domain")
        )
        hosts = tuple(sorted({printable(one["host"], 100) for one in culprits if one.get("host")}))
        findings.append((at_s, Finding(verdict, _ranks(culprits), hosts, cause or None, domain or None)))
    return max(findings, key=lambda pair: (pair[1].detail, pair[0]))[1]


def _from_verdicts(answers: _Answers, state: State, any_cleared: bool) -> Finding:
    """Returns the finding on a job that is well or slow, or whose release exported no causes."""
    samples = answers.by("verdicts", "verdict")
    hung = [] if any_cleared else [kind for kind in samples if kind not in _NOT_HUNG]
    if state is State.RUNNING and (now := answers.by("now", "verdict")):
        verdict = max(now, key=lambda kind: (kind not in _NOT_HUNG, kind != _HEALTHY))
    elif hung and state not in (State.ENDED, State.RUNNING):
        verdict = max(hung, key=samples.__getitem__)
    elif state in (State.FAILED, State.LOST):
        verdict = (VerdictKind.CRASHED if state is State.FAILED else VerdictKind.UNKNOWN).value
    else:
        verdict = _STRAGGLER if samples.get(_STRAGGLER, 0) > samples.get(_HEALTHY, 0) else _HEALTHY
    named = [(labels, points[-1][1]) for labels, points in answers["culprits"]]
    named = [(labels, count) for labels, count in named if labels.get("verdict") == verdict]
    # A rank that was named only briefly was a first guess, or the culprit of an earlier stall.
    most = max((count for _, count in named), default=0)
    return Finding(printable(verdict, 40), _ranks([labels for labels, count in named if count > most / 2]))


def _ranks(series: list[Labels]) -> tuple[int, ...]:
    numbers = (labels.get("rank", "") for labels in series)
    return tuple(sorted({int(number) for number in numbers if re.fullmatch(r"[0-9]{1,7}", number)}))
