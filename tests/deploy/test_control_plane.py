"""The chart, the examples and the failure policies, on a real API server and a real Job controller.

No operator runs. So the Jobs and pods that one would make of a custom resource are made here.
"""

import re
import subprocess
import sys

import pytest
import yaml

from tests.deploy.test_helm import CHART, SITE
from tests.deploy.test_kubernetes import pods_in, render, the
from tests.harness.kubernetes import control_plane, scheduler
from tests.harness.servers import REPO
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.extended

DEPLOY = REPO / "deploy/kubernetes"
RESTART = 75


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


def job_in(objects):
    """The Job that a JobSet or a TrainJob's runtime describes. Trainer sets its size from the TrainJob."""
    spec = (
        objects["JobSet"]["spec"]
        if "JobSet" in objects
        else objects["TrainingRuntime"]["spec"]["template"]["spec"]
    )
    (replicated,) = spec["replicatedJobs"]
    size = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}}
    return head | {"spec": size | replicated["template"]["spec"]}


def start(cluster, name):
    """Applies the file or folder in a new namespace, and returns that."""
    path, team = DEPLOY / name, cluster.namespace()
    objects = render(path) if path.is_dir() else list(yaml.safe_load_all(path.read_text()))
    by_kind = {each["kind"]: each for each in objects}
    team.apply(objects if "Job" in by_kind else [*objects, job_in(by_kind)])
    return team


def pending(team):
    """Both pods of the Job, once they are there."""

    def both():
        pods = [pod for pod in team.get("pods") if pod["status"]["phase"] == "Pending"]
        pods = [pod for pod in pods if "ownerReferences" in pod["metadata"]]
        return len(pods) == 2 and pods

    return wait_until(both, "two pods")


def failure(team):
    """Why the Job has failed, or None."""
    conditions = the("Job", team.get("jobs"))["status"].get("conditions", ())
    return next((each["reason"] for each in conditions if each["type"] == "Failed"), None)


def test_helm_installs_upgrades_and_removes_the_chart(cluster):
    team, routed = cluster.namespace(), [cluster.namespace(name) for name in "ab"]

    def kinds():
        return sorted(each["kind"] for each in team.get("podmonitors,prometheusrules,alertmanagerconfigs,cm"))

    team.run("helm", "install", "fr-otel", CHART)
    assert kinds() == ["AlertmanagerConfig", *["ConfigMap"] * 4, "PodMonitor", "PrometheusRule"]
    team.run("helm", "upgrade", "fr-otel", CHART, "--set", SITE)
    assert kinds() == [*["ConfigMap"] * 4, "PodMonitor", "PrometheusRule", "PrometheusRule"]
    assert [len(each.get("alertmanagerconfigs")) for each in routed] == [1, 1]
    team.run("helm", "uninstall", "fr-otel")
    assert kinds() == []


def test_kubectl_applies_the_monitoring_without_helm(cluster):
    team = cluster.namespace("monitoring")
    team.run("kubectl", "apply", "--warnings-as-errors", "--kustomize", DEPLOY / "monitoring")
    assert len(team.get("podmonitors,prometheusrules,configmaps")) == len(render(DEPLOY / "monitoring"))


def test_the_ray_job_and_its_pods_are_taken_and_a_wrong_pod_is_not(cluster):
    path, team = DEPLOY / "examples/rayjob.yaml", cluster.namespace()
    wait_until(lambda: team.get("serviceaccounts"), "the namespace's service account")
    head, worker = (
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
        for name, pod in zip(("head", "worker"), pods_in(path), strict=True)
    )
    team.apply([yaml.safe_load(path.read_text()), head, worker])
    assert len(team.get("rayjobs,pods")) == 3
    worker["metadata"]["name"] = "wrong"
    worker["spec"]["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
    with pytest.raises(AssertionError, match="Not found"):
        team.apply([worker])


@pytest.mark.parametrize("name", ["job", "examples/jobset.yaml", "examples/trainjob.yaml"])
def test_an_example_fails_with_its_first_pod_and_restarts_no_container_alone(cluster, name):
    team = start(cluster, name)
    pod = pending(team)[0]
    assert (pod["spec"]["restartPolicy"], pod["metadata"]["labels"]["fr-otel/scrape"]) == ("Never", "true")
    team.fail_pod(pod, 1)
    assert wait_until(lambda: failure(team), "the Job to fail") == "BackoffLimitExceeded"


def test_the_job_restarts_three_times_for_a_machine_and_no_more(cluster):
    team = start(cluster, "restart/job")
    for _ in range(3):
        for pod in pending(team):
            team.fail_pod(pod, RESTART)
    last = pending(team)[0]
    assert failure(team) is None
    team.fail_pod(last, RESTART)
    assert wait_until(lambda: failure(team), "the Job to fail") == "BackoffLimitExceeded"


def test_the_job_outlives_a_lost_node_but_not_a_fault_in_its_code(cluster):
    team = start(cluster, "restart/job")
    team.fail_pod(pending(team)[0], 137, ["DisruptionTarget"])
    team.fail_pod(pending(team)[0], 1)
    assert wait_until(lambda: failure(team), "the Job to fail") == "PodFailurePolicy"
    assert "exit code 1 " in the("Job", team.get("jobs"))["status"]["conditions"][-1]["message"]


@pytest.mark.parametrize(
    ("exit_code", "conditions", "for_good"),
    [(RESTART, [], False), (137, ["DisruptionTarget"], False), (1, [], True)],
)
def test_the_jobsets_rule_matches_only_the_failure_that_no_restart_mends(
    cluster, exit_code, conditions, for_good
):
    team = start(cluster, "restart/jobset")
    (rule,) = the("JobSet", team.get("jobsets"))["spec"]["failurePolicy"]["rules"]
    # JobSet requires a name, and allows no hyphen in it.
    assert re.fullmatch("[A-Za-z]+", rule["name"]) and rule["action"] == "FailJobSet"
    team.fail_pod(pending(team)[0], exit_code, conditions)
    assert (wait_until(lambda: failure(team), "the Job to fail") in rule["onJobFailureReasons"]) == for_good


def mark_nodes(team, folder, nodes):
    """Runs the recipe's script as one of its pods would, with their service account."""
    (folder / "namespace").write_text(team.name)
    (folder / "token").write_text(team.run("kubectl", "create", "token", "marks-bad-nodes").strip())
    (folder / "ca.crt").write_bytes((team.folder / "certs/apiserver.crt").read_bytes())
    host, port = re.findall(r"https://(.*):(\d+)", (team.folder / "kubeconfig").read_text())[0]
    env = {"SERVICE_ACCOUNT_DIR": folder, "KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    script = DEPLOY / "restart/script/mark-nodes.py"
    return subprocess.run([sys.executable, script, nodes], env=env, capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", ["restart/job", "restart/jobset"])
def test_the_scheduler_keeps_the_next_pods_off_the_nodes_that_were_marked(cluster, tmp_path, name):
    team = start(cluster, name)
    room = {"cpu": "64", "memory": "64Gi", "pods": "100", "nvidia.com/gpu": "64"}
    for node in "abcd":
        metadata = {"name": node, "labels": {"kubernetes.io/hostname": node}}
        team.apply(
            [{"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"allocatable": room}}]
        )
    team.run("kubectl", "taint", "nodes", "--all", "--overwrite", "node.kubernetes.io/not-ready:NoSchedule")
    team.run("kubectl", "taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
    # Each pod of the job marks the same node.
    assert [mark_nodes(team, tmp_path, nodes) for nodes in ("a", "a", "b,d")] == [""] * 3
    assert "all markers are on other nodes" in mark_nodes(team, tmp_path, "c")
    # No volume can be made here, so the pods are copies without theirs.
    spec = pending(team)[0]["spec"] | {"volumes": []}
    spec["containers"][0]["volumeMounts"] = []
    names = [f"next-{number}" for number in range(4)]
    team.apply(
        [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": one}, "spec": spec} for one in names]
    )

    def placed():
        nodes = [pod["spec"].get("nodeName") for pod in team.get("pods") if pod["metadata"]["name"] in names]
        return all(nodes) and nodes

    with scheduler(cluster):
        assert wait_until(placed, "the pods to be placed") == ["c"] * 4
