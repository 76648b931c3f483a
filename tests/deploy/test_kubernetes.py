"""No cluster is used: these check what kustomize renders, and run the Job's own command here."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deploy.kubernetes import build
from tests.harness.prometheus import ALERTS, RULES, prometheus
from tests.harness.servers import REPO, program
from tests.harness.waiting import free_port, wait_until

EXAMPLES = sorted(REPO.glob("deploy/kubernetes/examples/*.yaml"))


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


def pods_in(path):
    """The pod templates in a custom resource, wherever it keeps them."""

    def search(value):
        if isinstance(value, dict) and "containers" in value.get("spec", ()):
            yield value
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from search(inner)

    return [
        {"metadata": {"name": "pod", **pod.get("metadata", {})}, "spec": pod["spec"]}
        for pod in search(list(yaml.safe_load_all(path.read_text())))
    ]


@pytest.mark.parametrize(
    "path", [REPO / "deploy/kubernetes/job/job.yaml", *EXAMPLES], ids=lambda path: path.stem
)
def test_each_examples_ranks_are_watched_scraped_and_readable(path):
    pod = pods_in(path)[-1]
    labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
    env = {
        item["name"]: item.get("value") or item["valueFrom"]["fieldRef"]["fieldPath"]
        for item in container["env"]
    }
    assert (env["FR_OTEL"], env["OTEL_EXPORTER_PROMETHEUS_HOST"], env["POD_NAME"]) == (
        "1",
        "0.0.0.0",
        "metadata.name",
    )
    assert labels["fr-otel/scrape"] == "true" and labels["fr-otel/owner"]
    scraped = labels.get("fr-otel/port") or str(container["ports"][0]["containerPort"])
    assert env.get("OTEL_EXPORTER_PROMETHEUS_PORT", "9464") in (scraped, "metadata.labels['fr-otel/port']")
    assert not (pod["spec"].get("hostNetwork") and "ports" in container)
    assert container["securityContext"]["capabilities"] == {"add": ["SYS_PTRACE"]}


def test_the_built_in_kinds_fit_the_api_schema(objects, tmp_path):
    def validate(documents):
        (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(documents))
        command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml"]
        return subprocess.run(command, capture_output=True, text=True)

    built_in = [each for each in objects if not each["apiVersion"].startswith("monitoring.coreos.com/")]
    assert {each["kind"] for each in built_in} == {"ConfigMap", "Service", "Job"}
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for path in EXAMPLES for pod in pods_in(path)]
    done = validate(built_in + pods)
    assert done.returncode == 0, done.stdout + done.stderr
    assert validate([{**the("Service", objects), "spec": {"clusterIp": "None"}}]).returncode != 0


def test_the_prometheus_rule_holds_the_shipped_rules(objects):
    stale = [path.name for path, text in build.files().items() if path.read_text() != text]
    assert stale == [], "run `python -m deploy.kubernetes.build`"
    rules = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"] == "PrometheusRule"}
    assert rules == {
        "fr-otel": yaml.safe_load(RULES.read_text()),
        "fr-otel-alerts": yaml.safe_load(ALERTS.read_text()),
    }


def test_the_config_maps_hold_the_dashboards_where_grafanas_sidecar_finds_them(objects):
    for store, rendered in (
        ("jaeger", objects),
        ("tempo", render("dashboards") + render("dashboards/tempo")),
    ):
        maps = [each for each in rendered if each["kind"] == "ConfigMap"]
        names = ("runs.json", "run.json", "runbooks.json", f"{store}/trace.json")
        assert sorted(text for each in maps for text in each["data"].values()) == sorted(
            (REPO / "dashboards" / name).read_text() for name in names
        )
        assert {each["metadata"]["labels"]["grafana_dashboard"] for each in maps} == {"1"}


def test_every_object_fits_in_the_annotation_that_kubectl_apply_keeps(objects):
    assert max(len(json.dumps(each)) for each in objects) < 256 * 1024


def test_the_pod_monitor_reaches_the_port_that_the_agent_opens(objects):
    monitor, pod = the("PodMonitor", objects)["spec"], the("Job", objects)["spec"]["template"]
    (container,), (endpoint, _) = pod["spec"]["containers"], monitor["podMetricsEndpoints"]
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
        "metadata.labels['fr-otel/owner']": "research",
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


@pytest.mark.extended
def test_the_pod_monitors_relabelings_give_each_pod_one_target_with_its_owner(objects, tmp_path):
    """The discovered labels, and the steps before the PodMonitor's own, are modelled on the Operator's."""
    ports = {name: free_port() for name in ("named", "labelled", "v6")}

    def container(pod, name, ip="127.0.0.1", **meta):
        meta = {"name": pod, "container_name": name, "ip": ip, "label_fr_otel_owner": "ada", **meta}
        labels = {f"__meta_kubernetes_pod_{key}": str(value) for key, value in meta.items()}
        return {"targets": [f"127.0.0.1:{ports['named']}"], "labels": labels}

    found = [
        container("named", "train", container_port_name="fr-otel"),
        container("named", "sidecar"),
        container("labelled", "train", label_fr_otel_port=ports["labelled"], container_port_name="fr-otel"),
        container("labelled", "sidecar", label_fr_otel_port=ports["labelled"]),
        container("v6", "train", "::1", label_fr_otel_port=ports["v6"]),
    ]
    jobs = []
    for number, endpoint in enumerate(the("PodMonitor", objects)["spec"]["podMetricsEndpoints"]):
        steps = [
            {
                "action": "keep",
                "sourceLabels": ["__meta_kubernetes_pod_container_port_name"],
                "regex": endpoint.get("port", ".*"),
            },
            {"sourceLabels": ["__meta_kubernetes_pod_name"], "targetLabel": "pod"},
            {"sourceLabels": ["__meta_kubernetes_pod_container_name"], "targetLabel": "container"},
            *endpoint["relabelings"],
        ]
        steps = [{key.replace("Label", "_label"): value for key, value in step.items()} for step in steps]
        jobs.append({"job_name": str(number), "static_configs": found, "relabel_configs": steps})
    with prometheus(tmp_path, rules=()) as server:
        (server.folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(server.api("targets")["activeTargets"]) >= 3, "the targets")
        targets = [target["labels"] for target in server.api("targets")["activeTargets"]]
    assert sorted((labels["pod"], labels["instance"], labels["owner"]) for labels in targets) == [
        ("labelled", f"127.0.0.1:{ports['labelled']}", "ada"),
        ("named", f"127.0.0.1:{ports['named']}", "ada"),
        ("v6", f"[::1]:{ports['v6']}", "ada"),
    ]
