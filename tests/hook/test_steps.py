"""Steps of real jobs, as their spans and metrics show them."""

import json

import pytest

UNKNOWN = 999


def steps_by_mark(receiver):
    ops = [span for span in receiver.spans if span.rank is not None]
    assert ops
    shapes = (json.loads(span.attributes["collective.input_shapes"]) for span in ops)
    return {
        (shape[0][0] - 1, span.attributes.get("dl.step")) for shape, span in zip(shapes, ops, strict=True)
    }


@pytest.mark.parametrize(
    ("way", "steps"), [("several", (1, 2, 3, 4, 24)), ("resumed", (501, 502)), ("explicit", (70, 80, 81))]
)
def test_spans_carry_their_step_and_none_before_it_is_known(way, steps, launch, receiver):
    launch(script="stepping.py", args=[way], ranks=2, env=receiver.env).succeeds()
    assert steps_by_mark(receiver) == {(UNKNOWN, None), *zip(steps, steps, strict=True)}


@pytest.mark.extended
def test_a_compiled_optimizer_compiles_as_it_would_without_us_and_gets_no_wrong_step(launch, receiver):
    on = launch(script="stepping.py", args=["compiled"], ranks=2, env=receiver.env)
    off = launch(script="stepping.py", args=["compiled"], ranks=1, env={"FR_OTEL": None})
    assert on.succeeds().wait_for(r"\d+ graphs")[0] == off.succeeds().wait_for(r"\d+ graphs")[0]
    assert all(step in (mark, None) for mark, step in steps_by_mark(receiver))


def test_step_time_and_the_share_spent_waiting_are_exported(launch, receiver):
    arguments = ["--at=0", "--delay=0.1"]
    launch("ddp", fault="late", culprit=1, ranks=2, steps=11, args=arguments, env=receiver.env).succeeds()

    def value(name, rank):
        (point,) = receiver.latest(name, rank=rank)
        return point.value

    assert (value("fr_step", 0), value("fr_steps_total", 0)) == (11, 10)
    # Rank 0 waits through the ten sleeps of rank 1 that fall in known steps, and rank 1 does not.
    assert value("fr_step_seconds_total", 0) > 0.9
    waited = [value("fr_step_collective_seconds_total", rank) for rank in (0, 1)]
    assert waited[0] > waited[1] + 0.5


def test_with_step_traces_a_step_is_one_tree_across_nodes(launch, receiver):
    launch("ddp", nodes=2, steps=5, env={**receiver.env, "FR_OTEL_STEP_TRACES": "1"}).succeeds()
    roots = {s.attributes["dl.step"]: s for s in receiver.spans if s.name == "step"}
    assert sorted(roots) == [1, 2, 3, 4, 5]
    spans = receiver.traces()[roots[3].trace_id]
    parts = {span.span_id: span.rank for span in spans if span.parent_id == roots[3].span_id}
    ops = [span for span in spans if "collective.op" in span.attributes]
    assert sorted(parts.values()) == [0, 1, 2, 3] and len(spans) == 1 + 4 + len(ops)
    assert sorted(span.rank for span in ops) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(parts[span.parent_id] == span.rank and span.attributes["dl.step"] == 3 for span in ops)
    # What came before the first known step still has a trace of its own, and nothing has two.
    seen = [
        (s.rank, s.attributes["collective.seq"]) for s in receiver.spans if s.rank is not None and s.state
    ]
    assert len(seen) == len(set(seen)) and (0, 1) in seen
