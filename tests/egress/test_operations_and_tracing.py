import pytest
from pydantic import ValidationError

from tests.egress.servers import reply
from tests.egress.tunnels import parse, policy_for, request, talk
from toolcell_runtime.egress import tracing
from toolcell_runtime.telemetry.call_trace import CallTrace

TRACE, SPAN = "ab" * 16, "cd" * 8
OPERATIONS = ["GET /users/{id}", "GET /users/me", "delete /keys/{id}", "GET /calls/{sid}.json"]


def policy(url, **settings):
    return policy_for({"upstreams": {"api": {"url": f"{url}/v1"} | settings}}, upstreams=["api"])


async def status(policy, method, path):
    raw = await talk(policy.open(), policy.ports[1], request(path, method=method))
    return parse(raw).status


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/v1/users/7", 200),
        ("DELETE", "/v1/users/7", 403),
        ("DELETE", "/v1/keys/7", 200),
        ("GET", "/v1/keys/7", 403),
        ("GET", "/v1/users/", 403),
        ("GET", "/v1/users/7/keys", 403),
        ("GET", "/v1/users/7%2Fkeys", 403),
        ("GET", "/v1/users/..", 403),
        ("GET", "/users/7", 403),
        ("GET", "/v1/calls/CA1.json", 200),
        ("GET", "/v1/calls/CA1.xml", 403),
        ("GET", "/v1/calls/.json", 403),
    ],
)
async def test_only_the_listed_pairs_of_method_and_path_pass(server, method, path, expected):
    assert await status(policy(server.url, operations=OPERATIONS), method, path) == expected
    assert len(server.requests) == (expected == 200)


async def test_an_empty_list_of_operations_allows_nothing(server):
    assert await status(policy(server.url, operations=[]), "GET", "/v1/a") == 403


@pytest.mark.parametrize(
    ("name", "expected"), [("a%2Fb", 200), ("..%2Fkeys", 403), ("a%2F%2Fb", 403), ("a%252Fb", 403)]
)
async def test_allowing_encoded_slashes_allows_no_dot_segment(server, name, expected):
    allowed = policy(server.url, operations=OPERATIONS, allow_encoded_slashes=True)
    assert await status(allowed, "GET", f"/v1/users/{name}") == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"operations": ["/users"]},
        {"operations": ["GET /users/*"]},
        {"operations": ["GET /users/:id"]},
        {"operations": ["GET /users/{id"]},
        {"operations": ["GET /users"], "methods": ["GET"]},
    ],
)
def test_operations_that_would_not_mean_what_they_say_are_refused(settings):
    with pytest.raises(ValidationError):
        policy("http://127.0.0.1:1", **settings)


def test_a_long_list_of_operations_is_described_by_its_digest():
    def described(count):
        operations = [f"GET /{n}" for n in range(count)]
        found = policy("http://127.0.0.1:1", operations=operations).description
        return found["upstreams"]["api"]["operations"]

    assert described(2) == ["GET /0", "GET /1"]
    assert described(100)["count"] == 100
    assert described(100)["sha256"] != described(101)["sha256"]


async def test_each_request_is_a_span_that_the_server_is_told_of(server):
    server.routes["/v1/users/me"] = reply(status=404)
    api = policy(server.url, operations=OPERATIONS)
    broker = api.open(f"00-{TRACE}-{SPAN}-01", "vendor=1")
    forged = f"traceparent: 00-{'ef' * 16}-{'12' * 8}-01"
    await talk(broker, api.ports[1], request("/v1/users/ana?q=1", forged), request("/v1/users/me"))

    trace = CallTrace(TRACE, SPAN, "", "01", "", "rpc", 0, requests=broker.requests)
    spans = trace.spans()[1:]
    assert [(span.name, span.parent_id, span.error) for span in spans] == [
        ("GET /users/{id}", SPAN, False),
        ("GET /users/me", SPAN, True),
    ]
    assert [span.attributes["http.response.status_code"] for span in spans] == [200, 404]
    assert "ana" not in str(spans)
    for seen, span in zip(server.requests, spans, strict=True):
        assert seen.headers.get_all("traceparent") == [f"00-{TRACE}-{span.span_id}-01"]
        assert seen.headers["tracestate"] == "vendor=1"


async def test_requests_past_the_limit_name_the_call_as_their_parent(server, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_TRACED_REQUESTS", 1)
    api = policy(server.url)
    broker = api.open(f"00-{TRACE}-{SPAN}-01")
    await talk(broker, api.ports[1], request("/v1/a"), request("/v1/b"))
    assert len(broker.requests) == 1
    assert [SPAN in seen.headers["traceparent"] for seen in server.requests] == [False, True]
