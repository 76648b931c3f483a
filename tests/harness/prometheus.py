"""Real Prometheus, Alertmanager and an OTLP metrics receiver on loopback, and a webhook that keeps its pages.

with alertmanager(tmp_path) as pager, prometheus(tmp_path, job.metrics_urls, pager=pager) as server:
    server.query("fr_world_size")    # [({"run": ..., ...}, 4.0), ...]
    server.firing()                  # the labels of each firing alert
    pager.pages                      # the webhook's bodies
"""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from tests.harness.servers import ALERTMANAGER_TEMPLATES, REPO, program

RULES = REPO / "deploy/prometheus/rules.yml"
ALERTS = REPO / "deploy/prometheus/alerts.yml"
ALERTMANAGER_CONFIG = REPO / "deploy/alertmanager/alertmanager.yml"

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _answers(url):
    try:
        _direct.open(url, timeout=5).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _serving(command, log, ready_url):
    with open(log, "wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)
    try:
        deadline = time.monotonic() + 120
        while not _answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def http_server(answer, headers_to=None):
    """Serves `answer(method, path, body) -> (status, headers, body)` and yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            if headers_to is not None:
                headers_to.append(self.headers)
            status, headers, body = answer(self.command, self.path, sent)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": str(len(body)), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Server:
    """Anything with Prometheus's HTTP API."""

    def __init__(self, url, process, folder):
        self.url = url
        self.process = process
        self.folder = folder

    def api(self, path, **params):
        """The `data` of /api/v1/PATH. An error fails the test with the server's own words."""
        query = urllib.parse.urlencode({k: v for k, v in params.items() if v is not None})
        try:
            with _direct.open(f"{self.url}/api/v1/{path}?{query}", timeout=120) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{params}: {error.read().decode()}") from None

    def query(self, expr, at=None):
        """(labels, value) for each series."""
        data = self.api("query", query=expr, time=at)
        if data["resultType"] == "scalar":
            return [({}, float(data["result"][1]))]
        return [(item["metric"], float(item["value"][1])) for item in data["result"]]

    def query_range(self, expr, start, end, step):
        """(labels, [(time, value), ...]) for each series."""
        found = self.api("query_range", query=expr, start=start, end=end, step=step)["result"]
        return [(item["metric"], [(at, float(value)) for at, value in item["values"]]) for item in found]

    def send(self, query, at_s, range_s):
        """The series for one of `dashboards.queries`."""
        if query.step_s:
            return self.query_range(query.expr, at_s - range_s, at_s, query.step_s)
        return self.query(query.expr, at_s)

    def firing(self):
        return [alert["labels"] for alert in self.api("alerts")["alerts"] if alert["state"] == "firing"]

    def rule_groups(self):
        return self.api("rules")["groups"]

    def scrape(self, targets):
        """Replaces the targets: `host:port`, or the URL of /metrics."""
        hosts = [urllib.parse.urlsplit(target).netloc if "//" in target else target for target in targets]
        staged = self.folder / "targets.tmp"
        staged.write_text(json.dumps([{"targets": hosts}]))
        staged.replace(self.folder / "targets.json")


def _backfill(openmetrics, data):
    command = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "-q", openmetrics, data]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def prometheus(
    tmp_path,
    targets=(),
    *,
    rules=(ALERTS,),
    interval_s=1,
    pager=None,
    history=None,
    discovery=None,
    flags=(),
    name="prometheus",
    labels=None,
):
    """Scrapes `targets`, and the entries in the folder `discovery`, and evaluates `rules` as often.

    `history` is an OpenMetrics file with timestamps, loaded before the start. The first scrape comes
    5 s after the start, since Prometheus takes in its targets no sooner.
    """
    binary = program(name)
    folder = Path(tempfile.mkdtemp(prefix="prometheus-", dir=tmp_path))
    files = [str(folder / "targets.json"), *([f"{discovery}/*.json"] if discovery else [])]
    config = {
        "global": {
            "scrape_interval": f"{interval_s}s",
            "evaluation_interval": f"{interval_s}s",
            "external_labels": labels or {},
        },
        "rule_files": list(map(str, rules)),
        "scrape_configs": [
            {"job_name": "any-name", "file_sd_configs": [{"files": files, "refresh_interval": "1s"}]}
        ],
    }
    if pager:
        config["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [pager.address]}]}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    if history:
        _backfill(history, folder / "data")
    address = _free_address()
    server = Server(f"http://{address}", None, folder)
    server.scrape(targets)
    command = [
        binary,
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
        "--enable-feature=exemplar-storage",
        "--web.enable-remote-write-receiver",
        "--rules.alert.resend-delay=1s",
        *flags,
    ]
    with _serving(command, folder / "log", f"{server.url}/-/ready") as server.process:
        yield server


class Pager:
    def __init__(self):
        self.address = _free_address()
        self.url = f"http://{self.address}"
        # The body of each webhook call, in order.
        self.pages = []
        # The same for what was sent to Slack and to PagerDuty.
        self.slack = []
        self.pagerduty = []

    def _take(self, method, path, body):
        {"/slack": self.slack, "/pagerduty": self.pagerduty}.get(path, self.pages).append(json.loads(body))
        return 200, {}, b"ok"

    def send(self, alerts):
        request = urllib.request.Request(
            f"{self.url}/api/v2/alerts", json.dumps(alerts).encode(), {"Content-Type": "application/json"}
        )
        _direct.open(request, timeout=30).close()

    def alerts(self):
        with _direct.open(f"{self.url}/api/v2/alerts", timeout=30) as response:
            return json.load(response)


@contextlib.contextmanager
def alertmanager(tmp_path, *, group_wait_s=None, group_interval_s=None, destinations=False):
    """Runs the shipped configuration. Only addresses and secrets change, and the waits where given.

    With `destinations`, the routes to Slack and PagerDuty are uncommented, as the file tells its user to do.
    """
    binary = program("alertmanager")
    folder = Path(tempfile.mkdtemp(prefix="alertmanager-", dir=tmp_path))
    (folder / ALERTMANAGER_TEMPLATES).mkdir(parents=True)
    (folder / ALERTMANAGER_TEMPLATES / "default.tmpl").symlink_to(program("default.tmpl"))
    (folder / ALERTMANAGER_TEMPLATES / "email.tmpl").touch()
    pager = Pager()
    with http_server(pager._take) as webhook:
        text = ALERTMANAGER_CONFIG.read_text().replace("/etc/alertmanager/secrets", str(folder))
        config = yaml.safe_load(text.replace("# - {receiver", "- {receiver") if destinations else text)
        (folder / "slack-url").write_text(f"{webhook}/slack")
        (folder / "pagerduty-key").write_text("the-key")
        config["global"] = {"pagerduty_url": f"{webhook}/pagerduty"}
        config["receivers"][0]["webhook_configs"] = [{"url": f"{webhook}/page"}]
        for route in (config["route"], *config["route"].get("routes", ())):
            for key, seconds in (("group_wait", group_wait_s), ("group_interval", group_interval_s)):
                if seconds is not None:
                    route[key] = f"{seconds}s"
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
        command = [
            binary,
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/data",
            f"--web.listen-address={pager.address}",
            "--cluster.listen-address=",
        ]
        with _serving(command, folder / "log", f"{pager.url}/-/ready"):
            yield pager


@contextlib.contextmanager
def victoria(tmp_path, targets, rules, pager, labels):
    """VictoriaMetrics scrapes `targets` each second, and vmalert evaluates `rules` on it."""
    folder = Path(tempfile.mkdtemp(prefix="victoria-", dir=tmp_path))
    hosts = [urllib.parse.urlsplit(target).netloc for target in targets]
    job = {"job_name": "any-name", "scrape_interval": "1s", "static_configs": [{"targets": hosts}]}
    (folder / "scrape.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    store, ruler = _free_address(), _free_address()
    storing = [
        program("victoria-metrics"),
        f"-httpListenAddr={store}",
        f"-storageDataPath={folder}/data",
        f"-promscrape.config={folder}/scrape.yml",
        "-search.latencyOffset=2s",
    ]
    ruling = [
        program("vmalert"),
        f"-httpListenAddr={ruler}",
        *(f"-rule={path}" for path in rules),
        f"-datasource.url=http://{store}",
        f"-remoteWrite.url=http://{store}",
        f"-notifier.url={pager.url}",
        "-rule.evalDelay=2s",
        *(f"-external.label={name}={value}" for name, value in labels.items()),
    ]
    with (
        _serving(storing, folder / "store.log", f"http://{store}/health"),
        _serving(ruling, folder / "log", f"http://{ruler}/health") as process,
    ):
        yield Server(f"http://{ruler}", process, folder)


@contextlib.contextmanager
def otlp_store(tmp_path, forward_to):
    """VictoriaMetrics's vmagent takes OTLP metrics at the yielded URL and writes them to a Prometheus.

    It stands in for Prometheus 3's own receiver. As there, pushed series get no staleness markers.
    """
    folder = Path(tempfile.mkdtemp(prefix="vmagent-", dir=tmp_path))
    address = _free_address()
    command = [
        program("vmagent"),
        f"-httpListenAddr={address}",
        f"-remoteWrite.url={forward_to.url}/api/v1/write",
        f"-remoteWrite.tmpDataPath={folder}/queue",
        "-remoteWrite.forcePromProto",
        "-remoteWrite.queues=1",
        "-remoteWrite.flushInterval=200ms",
        "-opentelemetry.usePrometheusNaming",
    ]
    with _serving(command, folder / "log", f"http://{address}/health"):
        yield f"http://{address}/opentelemetry/v1/metrics"
