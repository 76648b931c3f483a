"""The hook and the agent choose the same ops."""

from collections import Counter

import pytest

from fr_otel import config
from fr_otel.export.otlp.destination import destination
from fr_otel.export.traces.ids import Ids, OpKey
from fr_otel.export.traces.spans import GroupInfo, Member
from fr_otel.export.traces.tracer import Tracer
from fr_otel.model.record import Record
from fr_otel.sampling import is_sampled, next_sampled


def test_the_first_ops_are_sampled_and_then_one_in_a_hundred_out_of_time_with_any_step():
    chosen = list(filter(is_sampled, range(1, 101_000)))
    assert chosen[:1000] == list(range(1, 1001)) and len(chosen) == 2000
    assert [next_sampled(seq) for seq in chosen[:-1]] == chosen[1:]
    assert {seq % 50 for seq in chosen[1000:]} == set(range(50))


def spans_of_a_node(own, groups, ops):
    spans = []
    tracer = Tracer(Ids("run", "1", None), {r: Member(r) for r in own}, lambda s, _: spans.append(s), 30)
    for name, ranks in groups.items():
        ended = [(Record(name, "all_reduce", seq), GroupInfo("", ranks)) for seq in range(1, ops + 1)]
        for rank in set(own) & set(ranks):
            tracer.add(rank, ended, 0.0)
    return spans


def test_a_node_keeps_to_its_budget_however_many_groups_there_are_and_traces_stay_whole():
    # The first node has groups of its own, so the two spend their budgets differently.
    groups = {str(n): [(0, 1, 2, 3), (0, 1), (1, 2)][n % 3] for n in range(60)} | {"3fa9c0": (0, 3)}
    first, second = (spans_of_a_node(own, groups, 1099) for own in ((0, 1), (2, 3)))

    assert 2900 < len({span.trace_id for span in first}) - 11 * len(groups) <= 3000
    sizes = Counter(span.trace_id for span in (*first, *second))
    assert all(sizes[span.trace_id] == span.group_size + 1 for span in (*first, *second))
    assert all(is_sampled(span.record.seq) for span in first)


def test_messages_that_each_have_a_new_tag_are_not_all_taken_for_early_ones():
    ids = Ids("run", "1", None)
    assert 20 < sum(ids.samples_op(OpKey("0", 1, (0, 1, tag)), False) for tag in range(5000)) < 100


@pytest.mark.parametrize(
    ("sampler", "argument", "own", "ratio", "problems"),
    [
        ("", "0.5", "", None, 0),
        ("always_on", "0.5", "", 1, 0),
        ("parentbased_always_off", "", "", 0, 0),
        (" TraceIdRatio", '"0.25"', "", 0.25, 0),
        ("parentbased_traceidratio", "", "", 1, 0),
        ("always_off", "", "0.1", 0.1, 0),
        ("jaeger_remote", "", "", None, 1),
        ("traceidratio", "a tenth", "", None, 1),
    ],
)
def test_opentelemetrys_sampler_is_followed(sampler, argument, own, ratio, problems):
    environ = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}
    settings, said = config.load(environ | {"FR_OTEL_SAMPLE_RATIO": own})
    assert (settings.trace_ratio, len(said)) == (ratio, problems)
    assert (destination(settings, "traces") is None) == (ratio == 0)
