import base64
import gzip
import http.client
import json
import ssl
import zlib

import pytest
import trustme

from tests.egress.servers import http_server, reply, server_context
from tests.egress.tunnels import parse, policy_for, request, talk

SECRET = "sk-live/4f9Qz+81LmXw"
KEY = SECRET.encode()


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("TEST_KEY", SECRET)


class Api:
    def __init__(self, url, grant=None, **settings):
        upstream = {"url": f"{url}/v1", "headers": {"X-Api-Key": "{key}"}} | settings
        config = {"secrets": {"key": {"env": "TEST_KEY"}}, "upstreams": {"api": upstream}}
        self.policy = policy_for(config, upstreams=["api"], **grant or {})
        self.broker = self.policy.open()

    async def send(self, *args, **options):
        raw = await talk(self.broker, self.policy.ports[1], request(*args, **options))
        assert KEY[:8] not in raw
        assert SECRET[:8] not in str(self.broker.connections)
        return parse(raw)


@pytest.mark.parametrize("base", ["/botkey/v1", "/%62otkey/v1"])
@pytest.mark.parametrize("rest", ["", "/", "/botkey/{key}?q=1"])
async def test_a_secret_in_the_url_is_filled_in_only_there(server, base, rest):
    api = Api(server.url + "/bot{key}", headers={})
    assert (await api.send("/other/v1")).status == 403
    echoed = json.load(await api.send(base + rest))
    [seen] = server.requests
    assert seen.target == "/botsk-live%2F4f9Qz+81LmXw/v1" + rest
    assert echoed["target"] == "/bot[secret]/v1" + rest


async def test_the_upstream_gets_the_credentials_and_their_echo_is_masked(server):
    login = {"user": "ana", "password": "{key}"}
    api = Api(server.url, query={"token": "{key}"}, basic_auth=login)
    echoed = json.load(await api.send("/v1/a?q=1"))
    [seen] = server.requests
    assert seen.target == "/v1/a?token=sk-live%2F4f9Qz%2B81LmXw&q=1"
    assert seen.headers["X-Api-Key"] == SECRET
    assert base64.b64decode(seen.headers["Authorization"][6:]) == b"ana:" + KEY
    assert echoed["target"] == "/v1/a?token=[secret]&q=1"
    assert echoed["headers"]["X-Api-Key"] == "[secret]"
    assert echoed["headers"]["Authorization"] == "Basic [secret]"
    assert [(each.upstream, each.allowed) for each in api.broker.connections] == [("api", True)]


async def test_headers_that_would_bend_the_request_are_withheld(server):
    bending = [
        *("Range", "If-Range", "X-HTTP-Method-Override", "X_Original_URL", "X-Forwarded-Host"),
        *("x-api-key", "X_Api_Key", "Authorization", "Accept-Encoding", "Upgrade", "Cookie"),
    ]
    headers = [f"{name}: bent" for name in bending]
    await Api(server.url).send("/v1/a", *headers, "Connection: X-Api-Key", "Accept: text/csv")
    assert server.requests[0].headers.items() == [
        ("Host", server.host),
        ("Accept-Encoding", "identity"),
        ("X-Api-Key", SECRET),
        ("Accept", "text/csv"),
    ]


PATHS = ["/quote", "/items/*/price", "/files/**"]


@pytest.mark.parametrize(
    "target",
    ["/v1/quote?a=../b", "/v1/items/a%20b/price", "/v1/files", "/v1/files/a/%C3%A9.b..c/"],
)
async def test_an_allowed_path_is_forwarded_unchanged(server, target):
    assert (await Api(server.url, paths=PATHS).send(target)).status == 200
    assert server.requests[0].target == target


async def test_a_path_outside_the_grant_is_refused_in_every_spelling(server):
    api = Api(server.url, paths=PATHS, query={"token": "{key}"})
    tricks = [
        *("..", "%2e%2E", ".%2e", "..;", "..%3b", "%252e%252e", "%c0%ae%c0%ae", "%u002e%u002e"),
        *("..%20", "..%00", "%EF%BC%8E%EF%BC%8E", "a%2f..%2f..", "a%5c..", "a\\..", ".", ""),
    ]
    for target in (
        *(f"/v1/files/{trick}/admin" for trick in tricks),
        *("/quote", "/v1quote", "/v1/quotes", "/v1/quote/a", "/v1/QUOTE", "/v1/filesystem", "*"),
        *("/v1/items/a/b/price", "/v1/items/a%3F/price", "/v1/items/a#/price", "//x/v1/quote"),
        *("/v1/quote?_method=DELETE", "/v1/quote?a=1;%74oken[]=x", f"{server.url}/v1/quote"),
    ):
        assert (await api.send(target)).status == 403, target
    assert server.requests == []
    assert not any(each.allowed for each in api.broker.connections)


async def test_only_granted_methods_pass(server):
    for method in ("POST", "DELETE", "TRACE", "CONNECT", "get"):
        response = await Api(server.url).send("/v1/a", method=method)
        assert response.reason.endswith("it allows only GET, HEAD.")
    assert (await Api(server.url, methods=["delete"]).send("/v1/a", method="DELETE")).status == 200
    assert len(server.requests) == 1


async def test_there_is_no_tunnel_to_an_upstream_even_under_a_wildcard(server):
    grant = {"hosts": [f"*.test:{server.port}"], "networks": ["127.0.0.0/8"]}
    api = Api(f"https://api.test:{server.port}", grant)
    for host, status in (("api.test", 403), ("API.test.", 403), ("www.test", 200)):
        connect = request(f"{host}:{server.port}", method="CONNECT")
        assert parse(await talk(api.broker, api.policy.ports[0], connect)).status == status


async def test_an_upstreams_connection_serves_no_request_that_passed_by_its_rules(server):
    api = Api(server.url, paths=["/a"])
    proxy, port = api.policy.ports
    granted = request(f"http://127.0.0.1:{port}/v1/a")
    raw = await talk(api.broker, proxy, granted, granted, request(f"{server.url}/admin"))
    assert [seen.target for seen in server.requests] == ["/v1/a", "/v1/a"]
    assert len({seen.peer_port for seen in server.requests}) == 1
    assert b"HTTP/1.1 403" in raw
    assert "TOOLCELL_UPSTREAM_API" in api.broker.refusals()


async def test_two_upstreams_on_one_server_share_no_connection(server):
    """Each may have its own CA and client certificate."""
    upstreams = {name: {"url": f"{server.url}/{name}"} for name in ("one", "two")}
    policy = policy_for({"upstreams": upstreams}, upstreams=list(upstreams))
    broker, urls = policy.open(), dict(policy.environment)
    requests = [request(urls[f"TOOLCELL_UPSTREAM_{name}"]) for name in ("ONE", "TWO")]
    await talk(broker, policy.ports[0], *requests)
    assert [seen.target for seen in server.requests] == ["/one", "/two"]
    assert [each.upstream for each in broker.connections] == ["one", "two"]


async def test_a_key_can_be_the_user_beside_a_filler_password(server):
    await Api(server.url, basic_auth={"user": "{key}", "password": "X"}).send("/v1/a")
    assert base64.b64decode(server.requests[0].headers["Authorization"][6:]) == KEY + b":X"


async def test_a_body_cannot_swallow_the_next_request(server):
    api = Api(server.url, methods=["GET", "POST"])
    assert (await api.send("/v1/a", "Content-Length: 1", body="x")).status == 403
    post = request("/v1/a", "Content-Length: 1", method="POST", body="x")
    await talk(api.broker, api.policy.ports[1], post + request("/v1/a"))
    assert len({seen.peer_port for seen in server.requests}) == 2


async def test_a_redirect_is_not_followed_and_the_head_is_masked(server):
    server.routes["/v1/a"] = (
        b"HTTP/1.1 103 Hints\r\nLink: %s\r\n\r\n"
        b"HTTP/1.1 302 Moved %s\r\nLocation: /v1/b?key=%s\r\nSet-Cookie: session=1\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Trailer: %s\r\n\r\n" % ((KEY,) * 4)
    )
    response = await Api(server.url).send("/v1/a")
    assert (response.status, response.reason) == (302, "Moved [secret]")
    assert response.headers["Location"] == "/v1/b?key=[secret]"
    assert "Set-Cookie" not in response.headers
    assert len(server.requests) == 1


def chunked(data, coding="identity"):
    head = f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Encoding: {coding}\r\n\r\n"
    return [head.encode(), *(b"1\r\n%c\r\n" % byte for byte in data), b"0\r\n\r\n"]


@pytest.mark.parametrize(
    ("coding", "encode"),
    [
        ("identity", bytes),
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
    ],
)
async def test_a_secret_is_masked_in_the_decoded_body_across_chunks(server, coding, encode):
    server.routes["/v1/a"] = chunked(encode(b"key " + KEY + b" end"), coding)
    response = await Api(server.url).send("/v1/a")
    assert response.read() == b"key [secret] end"
    assert "Content-Encoding" not in response.headers


@pytest.mark.parametrize(
    "answer",
    [
        reply(KEY[:9], 206),
        reply(KEY, Content_Encoding="br"),
        reply(gzip.compress(gzip.compress(KEY)), Content_Encoding="gzip, gzip"),
        b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n" + KEY,
        KEY + b"\r\n\r\n",
    ],
    ids=["partial", "brotli", "twice", "upgrade", "not http"],
)
async def test_a_response_that_cannot_be_checked_is_withheld(server, answer):
    server.routes["/v1/a"] = answer
    assert (await Api(server.url).send("/v1/a")).status == 502


@pytest.mark.parametrize(
    "answer",
    [
        [reply(KEY)[:-2], None],
        reply(gzip.compress(KEY, 0)[:-10], Content_Encoding="gzip"),
    ],
    ids=["plain", "gzip"],
)
async def test_a_body_cut_inside_a_secret_shows_none_of_it(server, answer):
    server.routes["/v1/a"] = answer
    response = await Api(server.url).send("/v1/a")
    with pytest.raises(http.client.IncompleteRead):
        response.read()


async def test_a_compression_bomb_meets_the_byte_cap(server):
    server.routes["/v1/a"] = reply(gzip.compress(bytes(4 << 20)), Content_Encoding="gzip")
    assert (await Api(server.url).send("/v1/a")).read() == bytes(4 << 20)
    api = Api(server.url, {"max_traffic_mib": 1})
    with pytest.raises(http.client.IncompleteRead):
        (await api.send("/v1/a")).read()
    assert "max_traffic_mib" in api.broker.refusals()


async def test_tls_checks_the_name_and_the_ca_and_offers_a_client_certificate(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    context = server_context(ca, "api.test")
    ca.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    good = {"ca": tmp_path / "ca.pem", "certificate": tmp_path / "me.pem"}
    good["networks"] = ["127.0.0.1/32"]
    with http_server(context) as server:
        for host, change, reason in (
            ("other.test", {}, "certificate was rejected"),
            ("api.test", {"ca": None}, "certificate was rejected"),
            ("api.test", {"certificate": None}, "api.test"),
            ("api.test", {"networks": []}, "private address"),
        ):
            response = await Api(f"https://{host}:{server.port}", **good | change).send("/v1/a")
            assert response.status > 400 and reason in response.reason
        assert server.requests == []
        assert (await Api(f"https://api.test:{server.port}", **good).send("/v1/a")).status == 200
