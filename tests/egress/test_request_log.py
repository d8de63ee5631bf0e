"""What the broker keeps of each HTTP request, and what it hides there."""

import json
import random
from urllib.parse import quote, quote_plus, unquote

import pytest

from tests.egress.servers import reply
from tests.egress.tunnels import policy_for, request, talk
from toolcell.v1.record_pb2 import HttpRequests
from toolcell_runtime.contracts.validation.redaction import spellings
from toolcell_runtime.egress.request_log import MAX_PATH_CHARACTERS, MAX_REQUESTS
from toolcell_runtime.store.ledger.redaction import redact_requests

SECRET = "sk-live/4f9Qz+81LmXw"


@pytest.fixture
def send(server, monkeypatch):
    """Sends requests through the proxy, on one connection, and returns their records."""
    monkeypatch.setenv("TEST_KEY", SECRET)
    config = {"secrets": {"key": {"env": "TEST_KEY"}}}
    policy = policy_for(config, hosts=[server.host], secrets=["key"])

    async def send(*requests):
        await talk(broker := policy.open(), policy.ports[0], *requests)
        return broker.http.copy()

    return send


def summary(each):
    return each.method, each.path, each.status, each.bytes_sent, each.bytes_received, each.reason


async def test_each_request_on_a_connection_is_kept_with_its_status_and_sizes(server, send):
    server.routes |= {"/a": reply(b"12345"), "/b": reply(b"no", 404)}
    http = await send(
        request(f"{server.url}/a?q=1"),
        request(f"{server.url}/b", "Content-Length: 3", method="POST", body="abc"),
    )
    assert list(map(summary, http.requests)) == [
        ("GET", "/a?q=1", 200, 0, 5, ""),
        ("POST", "/b", 404, 3, 2, ""),
    ]
    assert {(each.host, each.port) for each in http.requests} == {("127.0.0.1", server.port)}
    assert all(0 < each.start_unix_nano <= each.end_unix_nano for each in http.requests)


async def test_refused_and_failed_requests_are_kept_with_the_reason(server, send):
    [refused] = (await send(request("http://Other.example/take?this"))).requests
    assert (refused.host, refused.path, refused.status) == ("other.example", "/take?this", 0)
    assert "not among the hosts granted" in refused.reason
    server.routes["/cut"] = [reply(b"123", Content_Length=10), None]
    [cut] = (await send(request(f"{server.url}/cut"))).requests
    assert (cut.status, cut.bytes_received) == (200, 3)
    assert "closed the connection early" in cut.reason
    [unusable] = (await send(request("https://ana:hunter2@other.example/x"))).requests
    assert (unusable.host, unusable.path) == ("", "https://[secret]@other.example/x")


async def test_a_tunnel_is_only_a_connection(server, send):
    assert await send(request(server.host, method="CONNECT")) == HttpRequests()


async def test_an_upstream_is_recorded_without_the_credentials_that_are_added(server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", SECRET)
    upstream = {"url": server.url + "/bot{key}", "query": {"auth": "{key}"}}
    config = {"secrets": {"key": {"env": "TEST_KEY"}}, "upstreams": {"api": upstream}}
    policy = policy_for(config, upstreams=["api"])
    sent = request("/botkey/a?b=c"), request("/botkey/a", method="DELETE")
    await talk(broker := policy.open(), policy.ports[1], *sent)
    allowed, refused = broker.http.copy().requests
    assert (allowed.upstream, allowed.path, allowed.status) == ("api", "/botkey/a?b=c", 200)
    assert (refused.method, refused.status) == ("DELETE", 0)
    assert "allows only GET" in refused.reason


async def test_secrets_are_masked_even_where_a_long_path_is_cut(server, send):
    padding = "x" * (MAX_PATH_CHARACTERS - 10)
    http = await send(
        request(f"{server.url}/{quote(SECRET, safe='')}?a={SECRET}&Access_Token=given&page=2"),
        request(f"{server.url}/{padding}{SECRET}/and/more"),
    )
    short, long = http.requests
    assert (short.path, short.path_cut) == ("/[secret]?a=[secret]&Access_Token=[secret]&page=2", 0)
    assert (long.path, long.path_cut) == (f"/{padding}[secret]/", True)


async def test_requests_past_the_limit_are_served_and_counted(server, send):
    server.routes["/"] = reply()
    http = await send(*(request(f"{server.url}/?{n}") for n in range(MAX_REQUESTS + 3)))
    assert (len(http.requests), http.omitted) == (MAX_REQUESTS, 3)
    assert (http.requests[-1].path, len(server.requests)) == ("/?999", MAX_REQUESTS + 3)


def redacted(value, path, **fields):
    http = HttpRequests(requests=[{"path": path, **fields}])
    redact_requests(http, spellings(json.dumps({"v": value}).encode(), ["/v"]))
    return http.requests[0].path


def test_a_sensitive_value_is_hidden_however_it_is_percent_encoded():
    rng = random.Random(20)

    def partly(text):
        forms = ("%{:02x}", "%{:02X}")
        return "".join(
            chr(byte)
            if 32 < byte < 127 and byte != ord("%") and rng.random() < 0.6
            else rng.choice(forms).format(byte)
            for byte in text.encode()
        )

    for _ in range(500):
        value = "Q" + "".join(rng.choices("ab1 +/@%&é😀'(\"", k=rng.randint(6, 12))) + "Z"
        for written in (
            partly(value),
            partly(partly(value)),
            quote_plus(value, safe="@'("),
            partly(json.dumps(value)[1:-1]),
        ):
            assert unquote(redacted(value, f"/a/{written}?b=c")) == "/a/[redacted]?b=c", written


def test_a_path_without_the_value_is_left_as_it_was_sent():
    assert redacted("ana@example.com", "/a%2Fb?q=%c3%A9+x") == "/a%2Fb?q=%c3%A9+x"


def test_no_part_of_a_value_stays_where_a_path_was_cut():
    path = redacted("4242424242424242", "/" + "x" * 200 + "42424242", path_cut=True)
    assert set(path) == {"/", "x"}
