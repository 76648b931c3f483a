"""The Job and the JobSet that restart. No cluster is used: their own commands are run here."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.deploy.test_kubernetes import render, start_pod, the
from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port, wait_until

SCRIPT = REPO / "deploy/kubernetes/restart/script/exit-by-domain.sh"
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


def wrapped(tmp_path, shell, run="run"):
    env = {"PATH": os.environ["PATH"], "FR_OTEL_DIR": str(tmp_path), "FR_OTEL_RUN": run}
    return subprocess.Popen(
        [SCRIPT, "sh", "-c", shell], env=env | {"VERDICT_WAIT_SECONDS": "0"}, cwd=tmp_path
    )


def leaves(domain, status=1):
    return (
        f'mkdir -p "$FR_OTEL_RUN"; echo FR_OTEL_DOMAIN={domain} > "$FR_OTEL_RUN/verdict.env"; exit {status}'
    )


def test_only_a_machine_or_the_network_restarts_the_job(recipe, tmp_path):
    domains = ("machine", "network", "code", "data", "unknown")
    statuses = {domain: wrapped(tmp_path, leaves(domain), run=f"a {domain}").wait() for domain in domains}
    assert [domain for domain in domains if not fails_for_good(recipe[1], statuses[domain])] == list(
        domains[:2]
    )


def test_an_earlier_verdict_a_good_end_and_the_jobs_own_75_restart_nothing(tmp_path):
    assert wrapped(tmp_path, leaves("machine", 0)).wait() == 0
    assert wrapped(tmp_path, "exit 3").wait() == 3
    assert wrapped(tmp_path, "exit 75").wait() == 1


def test_sigterm_reaches_the_launcher(tmp_path):
    pod = wrapped(tmp_path, "trap 'exit 9' TERM; sleep 0.2; touch ready; while :; do sleep 0.05; done")
    wait_until((tmp_path / "ready").exists, "the launcher to start")
    pod.terminate()
    assert pod.wait() == 9


def test_the_pod_mounts_the_script_that_it_runs(recipe):
    objects, job = recipe
    pod, config_map = job["spec"]["template"]["spec"], the("ConfigMap", objects)
    (container,) = pod["containers"]
    (volume,) = (volume for volume in pod["volumes"] if "configMap" in volume)
    assert volume["configMap"] == {"name": config_map["metadata"]["name"], "defaultMode": 0o755}
    path = Path(container["command"][0])
    assert {"name": volume["name"], "mountPath": str(path.parent)} in container["volumeMounts"]
    assert config_map["data"] == {path.name: SCRIPT.read_text()}


def test_shellcheck_accepts_the_script():
    done = subprocess.run([program("shellcheck"), SCRIPT], capture_output=True, text=True)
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
