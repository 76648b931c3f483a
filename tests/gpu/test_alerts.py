"""NCCL jobs on two launchers that share no folder: Prometheus's alerts and `diagnose --prometheus` agree."""

import pytest

from tests.alerts.stack import STALL_S, Watched
from tests.gpu import standin
from tests.gpu.hangs import HANGS
from tests.gpu.scripts import script_of
from tests.harness.jobs import ON_GPUS, launcher
from tests.harness.prometheus import prometheus

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("alerts"), pytest.mark.timeout(600)]

HUNG = (
    "connecting: first op of a group",
    "connecting: new_group with a device",
    "stuck GPU: marks",
    "stuck GPU: in a grid",
    "victims: replays",
    "victims: a recv on a gloo group",
)
HEALTHY = {
    "far ahead": "for _ in range(500): busy_kernel(0.5); dist.all_reduce(x)",
    "slow to connect": "inject('connect_seconds', 400); step()" if standin.is_loaded() else "step()",
}


def run_of(name):
    return "".join(filter(str.isalnum, name))


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """All jobs hang at once, since an alert takes long to come."""
    if not ON_GPUS:
        pytest.skip("needs a CUDA build of torch: make test-nccl")
    folder = tmp_path_factory.mktemp("alerts")
    with prometheus(folder) as server, launcher(folder) as launch:
        watched = Watched(launch, server)
        for name, code in HEALTHY.items():
            script = script_of(f"{code}\nload_batch()", "lazy")
            watched.start(run_of(name), **script, env={"FR_OTEL_INIT_SECONDS": 600})
        for name in HUNG:
            watched.start(run_of(name), **script_of(HANGS[name].code, HANGS[name].start))
        yield watched


@pytest.mark.parametrize("name", HUNG)
def test_the_alert_and_diagnose_name_the_culprit(watched, name):
    hang, run = HANGS[name], run_of(name)
    watched.until(run, 'ALERTS{RUN, alertstate="firing"}')
    assert {rank for _, rank in watched.ever_fired(run)} - {None} == set(hang.culprits)
    verdict = watched.diagnose(run)[1]
    watched.jobs[run].kill()
    assert (verdict["verdict"], tuple(verdict["culprits"])) == (hang.kind, hang.culprits), verdict


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_nothing(watched, name):
    run = run_of(name)
    watched.until(run, f"time() - min(fr_attempt_start_time_seconds{{RUN}}) > {4 * STALL_S}")
    assert not watched.ever_fired(run) and watched.diagnose(run)[0] == 0
    watched.jobs[run].kill()


def test_an_unmodified_job_reaches_a_receiver_and_prometheus(watched, receiver):
    env = {**receiver.env, "FR_OTEL_STALL_SECONDS": 60}
    job = watched.start("plain", "ddp", steps=10**6, args=["--step-seconds=0.2"], cold=True, env=env)
    watched.until("plain", "count(sum by (rank) (fr_collectives_total{RUN}) > 5) == 4")
    job.until(lambda: any(len(spans) == 5 for spans in receiver.traces().values()), "a whole trace")
    job.kill()
