"""Whatever is at the address, the user gets an answer or a clear error."""

import json

import pytest

from fr_otel import config
from fr_otel.commands.doctor.settings import in_force
from fr_otel.host import http
from fr_otel.model.errors import InputError
from fr_otel.sources.prometheus.api import Prometheus
from fr_otel.sources.prometheus.reader import read_prometheus
from tests.harness.drip import dripping
from tests.harness.prometheus import http_server, prometheus


@pytest.mark.parametrize("url", ["", "file:///tmp/x", "http://", "http://[", "http://localhost:port"])
def test_what_is_no_http_address_is_refused(url):
    with pytest.raises(InputError, match="is not the address of a Prometheus"):
        Prometheus(url)


@pytest.mark.parametrize(
    ("status", "headers", "body", "said"),
    [
        (200, {}, b"<html>", "does not answer as Prometheus"),
        (200, {}, b"[" * 100_000, "does not answer as Prometheus"),
        (200, {}, b'{"data": {"result": [{"metric": 1, "value": [1, "1"]}]}}', "does not answer as"),
        (200, {}, b'{"data": {"result": [{"metric": {}, "value": [1, "NaN"]}]}}', "does not answer as"),
        (404, {}, b"", "no query API"),
        (401, {}, b"", "wants a valid login"),
        (302, {"Location": "/login"}, b"", "redirects to /login"),
        (503, {}, json.dumps({"error": "too \x1b[2J busy"}).encode(), r"503: too \\x1b\[2J busy"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_answer_is_an_error_that_says_what_came(status, headers, body, said):
    with http_server(lambda *_: (status, headers, body)) as url, pytest.raises(InputError, match=said):
        read_prometheus(url)


def test_a_server_that_is_down_is_named_without_the_password():
    with http_server(lambda *_: (200, {}, b"")) as url:
        pass
    with pytest.raises(InputError, match=f"^cannot reach Prometheus at {url}: .*refused"):
        read_prometheus(url.replace("//", "//me:secret@"))


def test_the_address_may_be_the_browsers_or_lack_its_scheme(tmp_path):
    with prometheus(tmp_path, rules=()) as server:
        for url in (f"{server.url}/graph?g0.expr=up", f"{server.url}/api/v1/", server.url[len("http://") :]):
            assert Prometheus(url).vector("vector(7)") == [({}, 7.0)]


def test_a_login_in_the_address_is_sent_as_basic_authentication():
    logins = []
    answer = json.dumps({"data": {"result": [{"metric": {}, "value": [1, "7"]}]}}).encode()
    with http_server(lambda *_: (200, {}, answer), headers_to=logins) as url:
        assert Prometheus(url.replace("//", "//me:p%40ss@")).now() == 7
    assert [headers["Authorization"] for headers in logins] == ["Basic bWU6cEBzcw=="]


@pytest.mark.parametrize("typed", ["s3cr.et", "Bearer s3cr.et", '"Authorization: bearer s3cr.et"\r\n'])
def test_a_token_and_a_tenant_are_sent_and_the_token_is_never_shown(monkeypatch, typed):
    environ = {"FR_OTEL_PROMETHEUS_TOKEN": typed, "FR_OTEL_PROMETHEUS_TENANT": "speech|vision"}
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    sent, echo = [], json.dumps({"error": "no such token: s3cr.et"}).encode()
    with http_server(lambda *_: (400, {}, echo), headers_to=sent) as url, pytest.raises(InputError) as error:
        Prometheus(url).now()
    assert (sent[0]["Authorization"], sent[0]["X-Scope-OrgID"]) == ("Bearer s3cr.et", "speech|vision")
    assert str(error.value).endswith("no such token: <hidden>")
    settings = config.load(environ)[0]
    assert "s3cr" not in f"{settings} {in_force(settings, environ)}"


def test_a_token_that_cannot_be_sent_is_an_error_that_hides_it(monkeypatch):
    monkeypatch.setenv("FR_OTEL_PROMETHEUS_TOKEN", "s3cr\net")
    with pytest.raises(InputError, match=r"^FR_OTEL_PROMETHEUS_TOKEN=<hidden> is not valid"):
        Prometheus("127.0.0.1")


@pytest.mark.parametrize("part", ["headers", "body", "unsized body"])
def test_an_answer_that_drips_ends_at_the_deadline(part):
    with dripping(part) as url, pytest.raises(http.httpx.TimeoutException):
        http.fetch(http.Client(), "GET", url, 0.2, 1 << 20)
