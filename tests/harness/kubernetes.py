"""A real Kubernetes control plane on loopback. With no kubelet, its pods stay Pending until a test ends them.

with control_plane(tmp_path) as cluster:
    team = cluster.namespace()
    team.apply(objects)
    team.get("pods")
"""

import contextlib
import json
import os
import secrets
import subprocess
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import yaml

from tests.harness.servers import program
from tests.harness.waiting import free_port, wait_until

# The operators' own definitions are on no package registry. Those made here take any `spec`.
CUSTOM_KINDS = {
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "AlertmanagerConfig": "monitoring.coreos.com/v1alpha1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "RayJob": "ray.io/v1",
}


def _definition(kind, api_version):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@dataclass(frozen=True)
class Cluster:
    """A client, for the namespace `name`. It knows no cluster but the one whose files are in `folder`."""

    folder: Path
    name: str = "default"

    def attempt(self, client, *words, given=None):
        """Runs kubectl or helm."""
        command = [program(client), f"--namespace={self.name}", *words]
        env = {"PATH": os.environ["PATH"], "HOME": self.folder, "KUBECONFIG": self.folder / "kubeconfig"}
        return subprocess.run(command, input=given, env=env, capture_output=True, text=True)

    def run(self, client, *words, given=None):
        done = self.attempt(client, *words, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def namespace(self, name=None):
        name = name or f"test-{secrets.token_hex(4)}"
        self.run("kubectl", "create", "namespace", name)
        return replace(self, name=name)

    def apply(self, objects):
        """A warning fails the test too."""
        words = ("apply", "--validate=strict", "--warnings-as-errors", "--filename=-")
        self.run("kubectl", *words, given=yaml.safe_dump_all(objects))

    def get(self, kinds):
        return json.loads(self.run("kubectl", "get", kinds, "--output=json"))["items"]

    def fail_pod(self, pod, exit_code, conditions=()):
        """Reports its end as a kubelet would, dated so far back that the Job's back-off is over."""
        at = (datetime.now(timezone.utc) - timedelta(minutes=20)).strftime("%Y-%m-%dT%H:%M:%SZ")
        state = {"terminated": {"exitCode": exit_code, "finishedAt": at}}
        ends = [{"name": container["name"], "state": state} for container in pod["spec"]["containers"]]
        held = [{"type": condition, "status": "True"} for condition in conditions]
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": ends, "conditions": held}})
        self.run("kubectl", "patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", patch)


@contextlib.contextmanager
def _running(folder, name, *options):
    with open(folder / f"{name}.log", "wb") as log:
        process = subprocess.Popen([program(name), *options], stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def scheduler(cluster):
    """Runs the real scheduler while the context lasts. It places pods on the nodes that a test has made."""
    options = ("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false")
    return _running(cluster.folder, "kube-scheduler", *options)


def _write_access(folder, port):
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))


@contextlib.contextmanager
def control_plane(folder):
    """etcd, the API server, and the controllers of Jobs and of service accounts."""
    (clients, peers), port = (f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    _write_access(folder, port)
    storing = (
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--unsafe-no-fsync",
    )
    serving = (
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--authorization-mode=RBAC",
        "--token-auth-file=tokens",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        "--service-cluster-ip-range=10.0.0.0/24",
    )
    controlling = (
        "--kubeconfig=kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=job,serviceaccount",
    )
    cluster = Cluster(folder)
    with _running(folder, "etcd", *storing), _running(folder, "kube-apiserver", *serving) as server:

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            return cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, "the API server", 180)
        with _running(folder, "kube-controller-manager", *controlling):
            cluster.apply([_definition(*each) for each in CUSTOM_KINDS.items()])
            cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
            yield cluster
