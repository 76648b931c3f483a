"""The recipes that restart on Kubernetes and with torchrun alone. No cluster is used."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.test_kubernetes import render, start_pod, the
from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port, wait_until

SCRIPT = REPO / "deploy/kubernetes/restart/script/exit-by-domain.sh"
LOOP = REPO / "deploy/torchrun/with-restarts.sh"
FAULTY_HOST = str(REPO / "tests/jobs/faulty_host.py")
QUIET = {"GLOO_SOCKET_IFNAME": "lo"} | {
    f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")
}


@pytest.fixture(scope="module", params=["job", "jobset"])
def recipe(request):
    """What kustomize renders, and the Job that is in it or that its JobSet makes."""
    objects = render(f"deploy/kubernetes/restart/{request.param}")
    if request.param == "job":
        return objects, the("Job", objects)
    (replicated,) = the("JobSet", objects)["spec"]["replicatedJobs"]
    return objects, {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "train"},
        **replicated["template"],
    }


def fails_for_good(job, status):
    """Whether a rule of its podFailurePolicy fails the Job when a pod exits with that."""
    (rule,) = (rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule)
    assert (rule["action"], rule["onExitCodes"]["operator"]) == ("FailJob", "NotIn")
    return status not in rule["onExitCodes"]["values"]


def wrapped(tmp_path, shell, script=SCRIPT, **settings):
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(REPO),
        "FR_OTEL_DIR": str(tmp_path),
        "FR_OTEL_RUN": "run",
        "VERDICT_WAIT_SECONDS": "0",
    }
    return subprocess.Popen([script, "sh", "-c", shell], env=env | settings, cwd=tmp_path)


def leaves(domain, hosts=(), time_ns="$(date +%s%N)"):
    """A launcher that fails, with a verdict in a new attempt's folder."""
    failure = {
        "run": "run",
        "attempt": "1",
        "time_ns": "NOW",
        "cause": "any",
        "domain": domain,
        "hosts": hosts,
    }
    text = json.dumps({"failure": failure}).replace('"NOW"', f"'{time_ns}'")
    return f"mkdir -p run/attempt-$$; echo '{text}' > run/attempt-$$/failure.json; exit 1"


def test_the_pod_asks_for_a_restart_only_where_that_can_help(recipe, tmp_path):
    statuses = [wrapped(tmp_path, leaves(domain)).wait() for domain in ("unknown", "unknown")]
    assert [fails_for_good(recipe[1], status) for status in statuses] == [False, True]


def test_an_earlier_verdict_a_good_end_and_the_jobs_own_75_restart_nothing(tmp_path):
    assert wrapped(tmp_path, "exit 0").wait() == 0
    assert wrapped(tmp_path, leaves("machine", time_ns=1)).wait() == 1
    assert wrapped(tmp_path, "exit 75").wait() == 1


@pytest.mark.parametrize(("host", "attempts"), [("good", 2), ("bad", 1)])
def test_torchrun_is_run_again_up_to_the_limit_but_not_on_the_bad_host(tmp_path, host, attempts):
    assert wrapped(tmp_path, leaves("network", ["bad"]), LOOP, NODE_NAME=host, MAX_RESTARTS="1").wait() == 1
    assert len(list(tmp_path.glob("run/*"))) == attempts


@pytest.mark.parametrize(("script", "status"), [(SCRIPT, 9), (LOOP, 143)])
def test_sigterm_reaches_the_launcher(tmp_path, script, status):
    pod = wrapped(
        tmp_path, "trap 'exit 9' TERM; sleep 0.2; touch ready; while :; do sleep 0.05; done", script
    )
    wait_until((tmp_path / "ready").exists, "the launcher to start")
    pod.terminate()
    assert pod.wait() == status


def test_the_pod_mounts_the_script_that_it_runs(recipe):
    objects, job = recipe
    pod, config_map = job["spec"]["template"]["spec"], the("ConfigMap", objects)
    (container,) = pod["containers"]
    (volume,) = (volume for volume in pod["volumes"] if "configMap" in volume)
    assert volume["configMap"] == {"name": config_map["metadata"]["name"], "defaultMode": 0o755}
    path = Path(container["command"][0])
    assert {"name": volume["name"], "mountPath": str(path.parent)} in container["volumeMounts"]
    assert config_map["data"] == {
        name: SCRIPT.with_name(name).read_text() for name in (path.name, "mark-nodes.py")
    }


def test_shellcheck_accepts_the_scripts():
    done = subprocess.run([program("shellcheck"), SCRIPT, LOOP], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "for_good"), [("gpu", False), ("lone_call", True)])
def test_both_pods_of_a_real_job_ask_for_the_same(recipe, tmp_path, fault, for_good):
    (container,) = recipe[1]["spec"]["template"]["spec"]["containers"]
    container = container | {
        "command": [str(SCRIPT), *container["command"][1:-1], FAULTY_HOST, fault, "gpu-1"]
    }
    shared = QUIET | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "PYTHONPATH": str(REPO),
        "FR_OTEL_STALL_SECONDS": "5",
        "FR_OTEL_ABORT_SECONDS": "10",
    }
    logs = [tmp_path / f"pod-{index}.log" for index in range(2)]
    pods = [start_pod(container, i, shared | {"FR_OTEL_DIR": f"{log}.d"}, log) for i, log in enumerate(logs)]
    try:
        statuses = [pod.wait(200) for pod in pods]
    finally:
        for pod in pods:
            pod.terminate()
            pod.wait()
    assert 0 not in statuses and len(list(tmp_path.glob("*/*/verdict.env"))) == 2, logs[0].read_text()
    assert [fails_for_good(recipe[1], status) for status in statuses] == [for_good] * 2, logs[0].read_text()


@pytest.mark.extended
def test_real_launchers_try_once_more_and_then_go_on_without_the_host_that_failed_twice(tmp_path):
    settings = QUIET | {"VERDICT_WAIT_SECONDS": "15", "PET_LOCAL_ADDR": "127.0.0.1"}
    meeting = f"--nnodes=1:2 --rdzv-backend=c10d --rdzv-id=run --rdzv-endpoint=127.0.0.1:{free_port()}"
    nodes = []
    try:
        for number in range(2):
            # The first serves the store. The second has the ranks 2 and 3, since ranks go by the address.
            options = f"--rdzv-conf=is_host={int(not number)},last_call_timeout=20"
            options += f" --local-addr=127.0.0.{number + 1}"
            shell = f"exec torchrun {meeting} {options} --nproc-per-node=2 {FAULTY_HOST} flaky_gpu gpu-1"
            nodes.append(wrapped(tmp_path, shell, LOOP, NODE_NAME=f"gpu-{number}", **settings))
        assert [node.wait(280) for node in nodes] == [0, 1]
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    failures = [json.loads(path.read_text())["failure"] for path in tmp_path.glob("run/*/failure.json")]
    assert sorted(failure["domain"] for failure in failures) == ["machine", "unknown"]
