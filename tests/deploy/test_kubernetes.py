"""No cluster is used: these check what kustomize renders, and run the Job's own command here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deploy.kubernetes import build
from tests.harness.prometheus import RULES, prometheus
from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port, wait_until


def render(folder):
    done = subprocess.run([program("kustomize"), "build", REPO / folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


@pytest.fixture(scope="module")
def objects():
    return render("deploy/kubernetes")


def the(kind, objects):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def test_the_built_in_kinds_fit_the_api_schema(objects, tmp_path):
    def validate(documents):
        (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
        command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml"]
        return subprocess.run(command, capture_output=True, text=True)

    built_in = [each for each in objects if not each["apiVersion"].startswith("monitoring.coreos.com/")]
    assert {each["kind"] for each in built_in} == {"ConfigMap", "Service", "Job"}
    done = validate(built_in)
    assert done.returncode == 0, done.stdout + done.stderr
    assert validate([{**the("Service", objects), "spec": {"clusterIp": "None"}}]).returncode != 0


def test_the_prometheus_rule_holds_the_shipped_rules(objects):
    assert build.TARGET.read_text() == build.prometheus_rule(), "run `python -m deploy.kubernetes.build`"
    assert the("PrometheusRule", objects)["spec"] == yaml.safe_load(RULES.read_text())


def test_the_config_maps_hold_the_dashboards_where_grafanas_sidecar_finds_them(objects):
    for store, rendered in (
        ("jaeger", objects),
        ("tempo", render("dashboards") + render("dashboards/tempo")),
    ):
        maps = [each for each in rendered if each["kind"] == "ConfigMap"]
        names = ("runs.json", "run.json", f"{store}/trace.json")
        assert sorted(text for each in maps for text in each["data"].values()) == sorted(
            (REPO / "dashboards" / name).read_text() for name in names
        )
        assert {each["metadata"]["labels"]["grafana_dashboard"] for each in maps} == {"1"}


def test_every_object_fits_in_the_annotation_that_kubectl_apply_keeps(objects):
    assert max(len(json.dumps(each)) for each in objects) < 256 * 1024


def test_the_pod_monitor_reaches_the_port_that_the_agent_opens(objects):
    monitor, pod = the("PodMonitor", objects)["spec"], the("Job", objects)["spec"]["template"]
    (container,), (endpoint,) = pod["spec"]["containers"], monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert container["ports"] == [{"name": endpoint["port"], "containerPort": 9464}]
    assert {"name": "OTEL_EXPORTER_PROMETHEUS_HOST", "value": "0.0.0.0"} in container["env"]


def test_the_service_gives_the_first_pod_the_name_that_the_others_call(objects):
    job, service = the("Job", objects), the("Service", objects)
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert {"name": "MASTER_ADDR", "value": f"{name}-0.{pod['subdomain']}"} in container["env"]
    assert f"--nnodes={job['spec']['completions']}" in container["command"]


def test_the_image_and_its_base_are_pinned_and_what_it_copies_exists(objects):
    (container,) = the("Job", objects)["spec"]["template"]["spec"]["containers"]
    dockerfile = (REPO / "deploy/example/Dockerfile").read_text()
    assert re.search(r":\d+\.\d+\.\d+$", container["image"])
    assert f"-t {container['image']} " in dockerfile
    assert re.search(r"^FROM \S+:\d+\.\d+\.\d+", dockerfile, re.M)
    copied = [path for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for path in line.split()]
    assert [path for path in copied if not (REPO / path).exists()] == []


def start_pod(container, index, on_this_machine, log):
    """Expands `$(NAME)` as the kubelet does. `on_this_machine` replaces addresses and folders."""
    fields = {
        "metadata.namespace": "research",
        "metadata.labels['batch.kubernetes.io/job-name']": "train",
        "metadata.name": f"train-{index}-abcde",
        "spec.nodeName": f"gpu-{index}",
    }
    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for item in container["env"]:
        given = (
            expand(item["value"]) if "value" in item else fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        )
        env[item["name"]] = on_this_machine.get(item["name"], given)
    env |= {"JOB_COMPLETION_INDEX": str(index), **on_this_machine}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = list(map(expand, container["command"]))
    with open(log, "wb") as output:
        return subprocess.Popen(command, cwd=REPO / "deploy/example", env=env, stdout=output, stderr=output)


@pytest.mark.extended
def test_the_jobs_command_trains_on_two_pods_and_prometheus_sees_each_end(objects, tmp_path):
    (container,) = the("Job", objects)["spec"]["template"]["spec"]["containers"]
    ports = [free_port(), free_port()]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "STEPS": "120",
    }
    with prometheus(tmp_path, [f"127.0.0.1:{port}" for port in ports], interval_s=5) as server:
        own = [
            {"OTEL_EXPORTER_PROMETHEUS_PORT": str(port), "FR_OTEL_DIR": str(tmp_path / f"evidence-{port}")}
            for port in ports
        ]
        pods = [start_pod(container, i, shared | own[i], tmp_path / f"pod-{i}.log") for i in range(2)]
        try:
            assert [pod.wait(200) for pod in pods] == [0, 0], (tmp_path / "pod-0.log").read_text()
        finally:
            for pod in pods:
                pod.terminate()
                pod.wait()
        ended = 'last_over_time(fr_rank_state{state="ended"}[5m])'
        found = wait_until(
            lambda: len(both := server.query(ended)) == 2 and both, "both ends to be stored", 10
        )
    assert {(labels["run"], labels["rank"], labels["host"]) for labels, _ in found} == {
        ("research.train", "0", "gpu-0"),
        ("research.train", "1", "gpu-1"),
    }
