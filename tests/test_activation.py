"""Switching on: by the variable under each way of starting ranks, and from code."""

import subprocess
import sys

import pytest

import fr_otel
from fr_otel.runfolder.reader import read_run
from tests.harness.jobs import JOBS, clean_environ
from tests.harness.waiting import free_port

TRAIN = "dist.all_reduce(torch.ones(1))"


def on_ranks(launch, code, **how):
    return launch(script="script.py", args=[code], ranks=2, **how).succeeds()


def test_off_it_loads_one_small_module_and_changes_nothing():
    code = (
        "import os, sys, threading, torch.distributed as dist;"
        "print([name for name in sys.modules if name.startswith('fr_otel')], threading.active_count(),"
        " 'TORCH_FR_BUFFER_SIZE' in os.environ, hasattr(dist.distributed_c10d.rendezvous, '__wrapped__'))"
    )
    done = subprocess.run([sys.executable, "-c", code], env=clean_environ(), capture_output=True, text=True)

    assert done.stdout == "['fr_otel'] 1 False False\n"


def test_the_api_can_be_imported_and_used_before_torch():
    code = "from fr_otel import expected_wait, step, stop\nwith expected_wait('x'): step(); stop()"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


@pytest.mark.release
def test_a_plain_process_is_a_job_of_one_rank(launch, receiver):
    job = launch.prepare(receiver.env)
    code = f"dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); {TRAIN}"
    job.run([sys.executable, JOBS / "script.py", code]).succeeds()

    assert sorted(span.name for span in receiver.spans) == ["all_reduce on default_pg", "rank 0 all_reduce"]


@pytest.mark.release
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_from_mp_spawn_share_an_agent_and_their_parent_starts_nothing(launch, receiver, method):
    job = launch.prepare(receiver.env)
    job.run([sys.executable, JOBS / "spawned.py", method, free_port()]).succeeds()

    assert "the parent has 1 thread" in job.output
    assert sorted(span.rank for span in receiver.spans if span.parent_id) == [0, 1]
    assert len(receiver.traces()) == 1
    assert sum(line.startswith("run ") for line in job.said) == 1


def test_dataloader_workers_start_nothing(launch):
    code = """
        import threading
        dist.init_process_group("gloo")
        def count_ours(_):
            return sum(thread.name.startswith("fr-otel") for thread in threading.enumerate())
        loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=count_ours)
        show("workers have", list(loader))
        dist.barrier()
    """
    job = on_ranks(launch, code)

    assert job.output.count("workers have [0, 0]") == 2
    assert [rank.rank for rank in read_run(job.dir).ranks] == [0, 1]


@pytest.mark.parametrize("order", ["{start}; {init}", "{init}; {start}"], ids=["before init", "after init"])
def test_start_and_stop_do_the_same_from_code(launch, receiver, order):
    setup = order.format(start="fr_otel.start(run='coded')", init="dist.init_process_group('gloo')")
    code = f"import fr_otel; {setup}; {TRAIN}; {TRAIN}; fr_otel.stop(); {TRAIN}; fr_otel.stop()"
    job = on_ranks(launch, code, env={**receiver.env, "FR_OTEL": None})

    job.until(lambda: not job.agents(), "the agent to leave")
    assert sorted(len(spans) for spans in receiver.traces().values()) == [3, 3]
    assert {span.resource["fr.run"] for span in receiver.spans} == {"coded"}
    assert {rank.state.value for rank in read_run(job.dir).ranks} == {"ended"}


def test_start_after_stop_carries_on_in_the_same_attempt_and_repeats_nothing(launch, receiver):
    code = f"""
        import fr_otel
        dist.init_process_group("gloo")
        for _ in range(2):
            fr_otel.start()
            {TRAIN}
            fr_otel.stop()
    """
    job = on_ranks(launch, code, env={**receiver.env, "FR_OTEL": None})

    job.until(lambda: not job.agents(), "the agents to leave")
    assert sorted((s.attributes["collective.seq"], s.rank) for s in receiver.spans if s.parent_id) == [
        (seq, rank) for seq in (1, 2) for rank in (0, 1)
    ]
    assert len({span.resource["fr.attempt"] for span in receiver.spans}) == 1


@pytest.mark.release
@pytest.mark.parametrize("on", ["1", None], ids=["with FR_OTEL", "without"])
def test_in_process_uses_the_callers_exporter_and_registry_and_starts_no_agent(launch, on):
    code = f"""
        import fr_otel, prometheus_client
        from opentelemetry import trace
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        exporter, registry = InMemorySpanExporter(), prometheus_client.CollectorRegistry()
        fr_otel.start(in_process=True, span_exporter=exporter, registry=registry)
        dist.init_process_group("gloo")
        {TRAIN}
        fr_otel.stop()
        spans = [span for span in exporter.get_finished_spans() if "collective.op" in span.attributes]
        show("attempts", rank, sum(span.name == "attempt" for span in exporter.get_finished_spans()))
        counts = [s.value for f in registry.collect() for s in f.samples if s.name == "fr_collectives_total"]
        names = sorted(span.name.removeprefix("LATE ") for span in spans)
        show("rank", rank, names, counts, type(trace.get_tracer_provider()).__name__)
        show("trace", spans[0].context.trace_id)
    """
    job = on_ranks(launch, code, env={"FR_OTEL": on})

    assert "rank 0 ['all_reduce on default_pg', 'rank 0 all_reduce'] [1] ProxyTracerProvider" in job.output
    assert "rank 1 ['rank 1 all_reduce'] [1] ProxyTracerProvider" in job.output
    assert "attempts 0 1" in job.output and "attempts 1 0" in job.output
    assert len({line for line in job.output.splitlines() if line.startswith("trace ")}) == 1
    assert not list(job.tmp.glob(".fr-otel-*/*"))


@pytest.mark.release
@pytest.mark.parametrize("how", ["http", pytest.param("grpc", marks=pytest.mark.extended), "own exporter"])
def test_in_process_leaves_the_global_random_generator_alone(launch, receiver, how):
    code = f"""
        import fr_otel, random
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        exporter = OTLPSpanExporter() if {how == "own exporter"} else None
        before = random.getstate()
        fr_otel.start(in_process=True, span_exporter=exporter)
        dist.init_process_group("gloo")
        {TRAIN}
        wait_for("sent")
        fr_otel.stop()
        show("untouched", random.getstate() == before)
    """
    busy = {"traces": 503, "metrics": 503}
    receiver.answer = lambda signal: busy.pop(signal, None)
    env = receiver.grpc_env() if how == "grpc" else receiver.env
    job = launch(script="script.py", args=[code], ranks=1, env={**env, "OTEL_METRICS_EXPORTER": "otlp"})
    job.until(lambda: receiver.spans and receiver.points, "spans and metrics")
    job.tell("sent")
    assert "untouched True" in job.succeeds().output


def test_in_process_ranks_name_the_culprit_through_their_folder(launch):
    code = f"""
        import fr_otel
        fr_otel.start(in_process=True)
        dist.init_process_group("gloo")
        {TRAIN}
        if rank == 1:
            wait_for("release")
        {TRAIN}
    """
    job = launch(script="script.py", args=[code], ranks=2, env={"FR_OTEL": None})

    job.wait_for(r"rank 1 \(.*never entered all_reduce #2")
    assert job.output.count("STALL") == 1


def test_a_bad_setting_gets_one_warning_and_the_job_runs_on(launch, receiver):
    env = {**receiver.env, "FR_OTEL_STALL_SECONDS": "soon", "FR_OTEL_SAMPLE_RATE": "1"}
    job = launch(steps=2, env=env).succeeds()

    assert [line for line in job.said if not line.startswith("run ")] == [
        "FR_OTEL_STALL_SECONDS=soon is not valid: it must be a number of seconds, 0.1 or more",
        "FR_OTEL_SAMPLE_RATE is not a setting; did you mean FR_OTEL_SAMPLE_RATIO?",
    ]
    assert len(receiver.traces()) == 4


@pytest.mark.parametrize(
    ("env", "said"),
    [({"FR_OTEL": "maybe"}, 1), ({"FR_OTEL": "OFF"}, 0), ({"OTEL_SDK_DISABLED": "true"}, 0)],
    ids=["neither on nor off", "off", "disabled"],
)
def test_it_stays_off_unless_it_is_clearly_on(launch, env, said):
    job = launch(steps=2, ranks=2, env=env).succeeds()

    assert [line.startswith("off: FR_OTEL=maybe") for line in job.said] == [True] * said
    assert not job.dir.exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"stall_seconds": -1}, "FR_OTEL_STALL_SECONDS"),
        ({"stal_seconds": 5}, "stal_seconds is not a setting"),
        ({"registry": object()}, "in_process=True"),
    ],
)
def test_start_raises_on_a_bad_setting(arguments, named):
    with pytest.raises(fr_otel.SettingError, match=named):
        fr_otel.start(**arguments)


def test_a_recorder_that_the_user_turned_off_is_said_to_be_off_and_never_looks_healthy(launch):
    job = launch(steps=2000, ranks=2, args=["--step-seconds=0.1"], env={"TORCH_FR_BUFFER_SIZE": 0})

    job.wait_for("the Flight Recorder is off")
    job.until(lambda: job.metrics().find("fr_verdict", verdict="unknown"), "an unknown verdict")
