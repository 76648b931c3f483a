"""What real jobs send to an OTLP receiver."""

import statistics

import pytest

from tests.harness.otlp import Receiver

pytestmark = pytest.mark.release


def children(spans):
    return [span for span in spans if span.parent_id]


def assert_whole(receiver):
    traces = receiver.traces()
    assert traces
    for trace_id, spans in traces.items():
        (root,) = [span for span in spans if not span.parent_id]
        ranks = [span.rank for span in children(spans)]
        assert int(trace_id, 16) and root.rank is None
        assert {span.parent_id for span in children(spans)} == {root.span_id}
        assert len(set(ranks)) == len(ranks) == root.attributes["collective.group_size"]
        assert len({span.span_id for span in spans}) == len(spans)
        assert len({(s.attributes["collective.group"], s.attributes["collective.seq"]) for s in spans}) == 1
    return traces


def test_plain_torchrun_gives_one_trace_for_each_collective(launch, receiver):
    job = launch("plain", steps=5, env=receiver.env, cold=True).succeeds()

    assert len(assert_whole(receiver)) == 10
    span = next(s for s in receiver.spans if s.rank == 2 and s.attributes["collective.seq"] == 1)
    assert span.name.removeprefix("LATE ") == "rank 2 all_reduce"
    assert (
        span.attributes.items()
        >= {
            "collective.op": "all_reduce",
            "collective.group": "0",
            "collective.group_desc": "default_pg",
            "collective.backend": "gloo",
            "collective.input_shapes": "[[8, 16]]",
            "collective.input_dtypes": "Float",
            "collective.bytes": 512,
            "collective.duration_source": "host",
            "code.function.name": "train_step",
        }.items()
    )
    ((service, run),) = {(span.resource["service.name"], span.resource["fr.run"]) for span in receiver.spans}
    assert service == "train.py"
    (line,) = [line for line in job.said if "wait counters" not in line]
    assert line == (
        f"run {run}: traces to {receiver.url}; metrics at {job.metrics_urls[0]}; evidence in {job.dir / run}"
    )


def lateness_errors_s(receiver):
    """For each op that rank 3 kept waiting: how far the others' spans end from the moment it was all done."""
    errors, waits, own = [], [], []
    for spans in receiver.traces().values():
        late = next((span for span in spans if span.rank == 3), None)
        for span in children(spans) if late else ():
            if late.start_ns - span.start_ns > 0.15e9:
                errors.append(abs(span.end_ns - late.end_ns) / 1e9)
                waits.append(span.seconds)
                own.append(late.seconds)
    return errors, waits, own


@pytest.mark.parametrize("workload", ["ddp", "fsdp2", "tp_dp", "pipeline", "moe", "overlapped", "compiled"])
def test_a_late_rank_has_the_short_span(launch, receiver, workload):
    launch(workload, fault="late", culprit=3, steps=9, env=receiver.env).succeeds()

    assert_whole(receiver)
    # A rank that is kept off the CPU between a send and its wait can only bound it.
    sources = [span.attributes["collective.duration_source"] for span in children(receiver.spans)]
    assert sources.count("host") > 0.75 * len(sources) and set(sources) <= {"host", "upper_bound"}
    errors, waits, own = lateness_errors_s(receiver)
    # Loose, for a busy machine. benchmarks/durations.py measures how exact they are.
    assert len(errors) >= 4
    assert statistics.median(errors) < 0.1
    assert statistics.median(own) < 0.15 < statistics.median(waits)


def test_traces_join_across_nodes_that_share_nothing(launch, receiver):
    launch("tp_dp", steps=3, nodes=2, shared=False, env=receiver.env).succeeds()

    traces = assert_whole(receiver)
    members = {tuple(sorted(span.rank for span in children(spans))) for spans in traces.values()}
    assert members == {(0, 1), (2, 3), (0, 2), (1, 3), (0, 1, 2, 3)}
    assert len({span.resource["service.name"] for span in receiver.spans}) == 1
    assert len({span.resource["service.instance.id"] for span in receiver.spans}) == 2


def test_a_send_and_its_recv_share_a_trace(launch, receiver):
    launch("pipeline", steps=3, nodes=2, env=receiver.env).succeeds()

    pairs = [children(spans) for spans in assert_whole(receiver).values() if len(spans) == 3]
    assert len(pairs) == 18
    for one, other in pairs:
        assert {one.attributes["collective.op"], other.attributes["collective.op"]} == {"send", "recv"}
        assert (one.attributes["collective.peer"], other.attributes["collective.peer"]) == (
            other.rank,
            one.rank,
        )


def test_ids_differ_between_runs_of_one_name_and_between_groups_made_again(launch, receiver):
    # Groups of one, since gloo can connect a larger one to the addresses that its namesake left in the store.
    code = """
        dist.init_process_group("gloo")
        for _ in range(2):
            group = dist.new_group([rank], use_local_synchronization=True)
            dist.all_reduce(torch.ones(1), group=group)
            dist.barrier()
            dist.destroy_process_group(group)
    """
    for _ in range(2):
        launch(
            script="script.py", args=[code], ranks=2, env={**receiver.env, "FR_OTEL_RUN": "same"}
        ).succeeds()

    assert len(assert_whole(receiver)) == 12


def test_an_op_that_fails_is_an_error_span_whatever_the_sampling(launch, receiver):
    env = {**receiver.env, "FR_OTEL_SAMPLE_RATIO": 0, "FR_OTEL_STALL_SECONDS": 60}
    code = """
        import datetime
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=6))
        dist.barrier()
        if rank == 0:
            try:
                dist.all_reduce(torch.ones(1), group=group)
            except RuntimeError:
                show("it failed")
        dist.barrier()
    """
    job = launch(script="script.py", args=[code], ranks=2, env=env).succeeds()

    assert "it failed" in job.output
    (failed,) = [
        span for span in children(receiver.spans) if span.attributes["collective.op"] == "all_reduce"
    ]
    assert (failed.rank, failed.state, failed.error) == (0, "failed", True)
    assert "imed out" in failed.message


def test_a_stuck_op_is_exported_while_it_hangs_and_its_true_span_follows(launch, receiver):
    job = launch(fault="sleep", steps=5, env={**receiver.env, "FR_OTEL_SAMPLE_RATIO": 0})
    absent = job.until(
        lambda: next((s for s in receiver.spans if s.state == "absent"), None), "an absent span"
    )
    (log,) = job.until(lambda: receiver.logs, "the verdict's log record")

    stuck = receiver.traces()[absent.trace_id]
    assert {span.rank: span.state for span in children(stuck)} == {
        0: "stuck",
        1: "stuck",
        2: "absent",
        3: "stuck",
    }
    assert all(span.error for span in stuck)
    assert "load_batch" in absent.attributes["code.stacktrace"]
    assert (log.trace_id, log.severity, log.attributes["fr.culprits"]) == (absent.trace_id, "ERROR", "2")
    assert f"trace {absent.trace_id}" in log.text

    job.tell("release")
    job.succeeds()
    spans = receiver.traces()[absent.trace_id]
    assert sorted(span.rank for span in spans if span.state == "done") == [0, 1, 2, 3]
    assert len({span.span_id for span in spans}) == len(spans) == 9
    assert [line.split()[0] for line in job.said if line.startswith(("STALL", "CLEARED"))] == [
        "STALL",
        "CLEARED",
    ]
    assert [log.severity for log in receiver.logs] == ["ERROR", "INFO"]


def test_a_stuck_trace_has_one_root_when_the_lowest_rank_is_the_absent_one_on_its_own_node(launch, receiver):
    job = launch(fault="sleep", culprit=0, ranks=2, nodes=2, steps=5, env=receiver.env)
    absent = job.until(
        lambda: next((s for s in receiver.spans if s.state == "absent"), None), "an absent span"
    )
    job.until(lambda: any(not s.parent_id for s in receiver.traces()[absent.trace_id]), "the root")
    job.tell("release")
    job.succeeds()

    assert absent.rank == 0
    assert sum(not span.parent_id for span in receiver.traces()[absent.trace_id]) == 1


def test_sampled_traces_are_whole_and_metrics_count_everything(launch, receiver):
    launch(steps=100, nodes=2, env={**receiver.env, "FR_OTEL_SAMPLE_RATIO": 0.25}).succeeds()

    # One node may also keep an op that was unusually slow there, so look at those that the hash chose.
    drawn = [spans for key, spans in receiver.traces().items() if int(key, 16) % 2**56 >= 0.75 * 2**56]
    assert 20 < len(drawn) <= len(receiver.traces()) < 100
    assert {len(spans) for spans in drawn} == {5}
    assert [point.value for point in receiver.latest("fr_collectives_total")] == [200] * 4


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_the_standard_variables_reach_the_receiver(launch, receiver, transport):
    env = {
        **(receiver.grpc_env() if transport == "grpc" else receiver.env),
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=hunter2",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "llama",
        "OTEL_RESOURCE_ATTRIBUTES": "team=speech",
    }
    job = launch(steps=2, ranks=2, env=env)
    job.until(lambda: len(receiver.spans) == 12 and receiver.points, "spans and metrics")

    assert {(span.resource["service.name"], span.resource["team"]) for span in receiver.spans} == {
        ("llama", "speech")
    }
    assert {headers["x-token"] for headers in receiver.headers} == {"hunter2"}
    assert "hunter2" not in job.succeeds().output


def test_a_receiver_that_takes_only_traces_costs_one_line(launch):
    jaeger = Receiver(signals=("traces",))
    job = launch(fault="sleep", steps=5, env={**jaeger.env, "OTEL_METRIC_EXPORT_INTERVAL": 100})
    job.wait_for("evidence   ")
    job.tell("release")
    job.succeeds()
    jaeger.close()

    assert len([line for line in job.said if "takes no" in line or "cannot send" in line]) == 1
    assert len(jaeger.traces()) == 10
