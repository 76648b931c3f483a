"""Puts the real programs that tests run into ./.servers, without root.

    python -m tests.harness.fetch_servers [--strict] [--extended] [NAME ...]

Debian's packages are downloaded by apt, with lists of its own, and unpacked. The rest comes from
conda-forge (through micromamba, mamba or conda, whichever is installed), PyPI and npm.
"""

import argparse
import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.harness.servers import ALERTMANAGER_TEMPLATES, BIN, SERVERS, find

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
MIRROR = "http://deb.debian.org/debian"


class Unavailable(Exception):
    pass


def _run(*command, cwd=None):
    try:
        done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(str(error)) from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip().splitlines() or ["no message"]
        raise Unavailable(f"{Path(command[0]).name}: {said[-1]}")


class Debian(NamedTuple):
    suite: str
    package: str
    file: str

    def fetch(self, work):
        if not (shutil.which("apt-get") and KEYRING.exists()):
            raise Unavailable("Debian: needs apt-get and the package debian-archive-keyring")
        state = work / self.suite
        options = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": state / "lists",
            "Dir::State::Status": state / "status",
            "Dir::Cache": state,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "APT::Update::Error-Mode": "any",
        }
        apt = ["apt-get", "-q", *(f"-o{key}={value}" for key, value in options.items())]
        if not (state / "updated").exists():
            (state / "lists/partial").mkdir(parents=True, exist_ok=True)
            (state / "status").touch()
            (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {MIRROR} {self.suite} main\n")
            _run(*apt, "update")
            (state / "updated").touch()
        tree = state / f"tree-{self.package}"
        if not tree.exists():
            _run(*apt, "download", self.package, cwd=state)
            _run("dpkg-deb", "-x", next(state.glob(f"{self.package}_*.deb")), tree)
        return tree / self.file


class Conda(NamedTuple):
    spec: str
    file: str

    def fetch(self, work):
        client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if not client:
            raise Unavailable("conda-forge: needs micromamba, mamba or conda")
        prefix = work / self.spec.partition("=")[0]
        if not prefix.exists():
            channel = ("--override-channels", "-c", "conda-forge")
            _run(client, "create", "-qy", "-p", prefix, *channel, "--no-deps", self.spec)
        return prefix / self.file


class Wheel(NamedTuple):
    spec: str
    file: str

    def fetch(self, work):
        target = work / self.spec.partition("=")[0]
        python = sys.executable
        wanted = ("--no-deps", "--only-binary", ":all:", "--target", target, self.spec)
        try:
            _run(python, "-m", "pip", "install", *wanted)
        except Unavailable:
            # An environment that uv made has no pip.
            _run(python, "-m", "uv", "pip", "install", "--python", python, *wanted)
        return target / self.file


class Npm(NamedTuple):
    """A folder with a package.json, whose script `bundle` writes bundle.js."""

    folder: Path

    def fetch(self, work):
        copy = shutil.copytree(self.folder, work / self.folder.name)
        _run("npm", "install", "--ignore-scripts", "--legacy-peer-deps", "--no-audit", "--no-fund", cwd=copy)
        _run("npm", "run", "bundle", cwd=copy)
        return copy / "bundle.js"


# Each program's sources, in the order tried.
PROGRAMS = {
    "prometheus": [
        Debian("bookworm", "prometheus", "usr/bin/prometheus"),
        Conda("prometheus=2.34", "bin/prometheus"),
    ],
    "promtool": [Debian("bookworm", "prometheus", "usr/bin/promtool")],
    "alertmanager": [Debian("bookworm", "prometheus-alertmanager", "usr/bin/prometheus-alertmanager")],
    "amtool": [Debian("bookworm", "prometheus-alertmanager", "usr/bin/amtool")],
    "default.tmpl": [
        Debian("bookworm", "prometheus-alertmanager", "usr/share/prometheus/alertmanager/default.tmpl")
    ],
    # Debian builds Prometheus without its OTLP receiver, so this stores pushed metrics.
    "victoria-metrics": [Debian("trixie", "victoria-metrics", "usr/bin/victoria-metrics")],
    "vmagent": [Debian("trixie", "victoria-metrics", "usr/bin/vmagent")],
    "jaeger-all-in-one": [Conda("jaeger-all-in-one=1.31.0", "bin/jaeger-all-in-one")],
    "rotel": [Wheel("rotel==0.0.1a15", "rotel/rotel-agent")],
    "kustomize": [Conda("kustomize=5", "bin/kustomize"), Debian("trixie", "kustomize", "usr/bin/kustomize")],
    "docker-compose": [
        Conda("docker-compose=5", "bin/docker-compose"),
        Debian("trixie", "docker-compose", "usr/libexec/docker/cli-plugins/docker-compose"),
    ],
    "shellcheck": [Debian("bookworm", "shellcheck", "usr/bin/shellcheck")],
    "helm": [Conda("kubernetes-helm=4", "bin/helm")],
    "vmalert": [Debian("trixie", "victoria-metrics", "usr/bin/vmalert")],
    # Debian's testing suite moves, so the release is not pinned.
    "prometheus3": [Debian("forky", "prometheus", "usr/bin/prometheus")],
    "etcd": [Conda("etcd=3", "bin/etcd")],
    "kube-apiserver": [Conda("kubernetes-server=1.34", "bin/kube-apiserver")],
    "kube-controller-manager": [Conda("kubernetes-server=1.34", "bin/kube-controller-manager")],
    "kube-scheduler": [Conda("kubernetes-server=1.34", "bin/kube-scheduler")],
    "kubectl": [Conda("kubernetes-client=1.34", "bin/kubectl")],
    "grafana.js": [Npm(Path(__file__).with_name("grafana_frontend"))],
}
# Only extended tests run these.
EXTENDED = (
    "vmalert",
    "prometheus3",
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "grafana.js",
)


def _relocate(program):
    """Debian's Alertmanager wants templates in a folder that only root can make, and has no flag for it."""
    fixed, relative = b"/usr/share/prometheus/alertmanager", ALERTMANAGER_TEMPLATES.encode()
    assert len(fixed) == len(relative)
    program.write_bytes(program.read_bytes().replace(fixed, relative))


def fetch(name, work):
    """Puts the program in place and returns nothing, or returns why each source failed."""
    reasons = []
    for source in PROGRAMS[name]:
        staged = work / f"staged-{name}"
        try:
            shutil.copyfile(source.fetch(work), staged)
            if name == "alertmanager":
                _relocate(staged)
            staged.chmod(0o755)
            # A program built for a newer libc fails here, not in a test.
            if not name.endswith((".tmpl", ".js")):
                _run(staged, "--help")
        except (Unavailable, OSError) as error:
            reasons.append(str(error))
        else:
            staged.replace(BIN / name)
            return []
    return reasons


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--extended", action="store_true", help="also get what only extended tests run")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a program cannot be had")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(PROGRAMS)):
        parser.error(f"no such program: {', '.join(unknown)}")
    BIN.mkdir(parents=True, exist_ok=True)
    lacking = []
    with open(SERVERS / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=SERVERS) as work:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in args.names or [name for name in PROGRAMS if args.extended or name not in EXTENDED]:
            if (BIN / name).exists():
                continue
            print(f"fetching {name}", flush=True)
            if reasons := fetch(name, Path(work)):
                installed = find(name)
                outcome = f"using {installed}" if installed else "the tests that need it will be skipped"
                print(f"could not get {name} ({'; '.join(reasons)}): {outcome}", file=sys.stderr)
                if not installed:
                    lacking.append(name)
    return 1 if lacking and args.strict else 0


if __name__ == "__main__":
    sys.exit(main())
