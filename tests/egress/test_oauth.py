"""Upstreams whose token the broker gets by OAuth's client credentials grant."""

import asyncio
import base64
import json
import random
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
import trustme
from pydantic import ValidationError

from tests.egress.servers import echo, http_server, reply, server_context
from tests.egress.tunnels import parse, policy_for, request, talk
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import oauth
from toolcell_runtime.egress.config import UpstreamConfig
from toolcell_runtime.egress.usage import EgressError

SECRET = "c1ient/s3cret+with:signs"
CLIENT = {"client_id": "billing app", "client_secret": "{client}"}


class Api:
    """An API and its token server, both on `server`, behind an upstream."""

    def __init__(self, server, upstream=None, grant=None, **settings):
        self.server, self.issued, self.revoked, self.life = server, [], set(), 3600
        server.routes |= {"/token": self.issue, "/v1/a": self.answer}
        settings = {"token_url": f"{server.url}/token", **CLIENT, **settings}
        upstream = {"url": f"{server.url}/v1", "methods": ["GET", "POST"], **(upstream or {})}
        config = {
            "secrets": {"client": {"env": "TEST_CLIENT"}},
            "upstreams": {"api": upstream | {"oauth": settings}},
        }
        self.policy = policy_for(config, upstreams=["api"], **grant or {})

    def issue(self, _):
        self.issued.append(f"eyJ.access-{len(self.issued)}.sig")
        return reply({"access_token": self.issued[-1], "expires_in": self.life})

    def answer(self, request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        return echo(request) if token in {*self.issued} - self.revoked else reply(status=401)

    def seen(self, path):
        return [each for each in self.server.requests if each.target == path]

    async def send(self, *headers, **options):
        self.broker = self.policy.open()
        raw = await talk(self.broker, self.policy.ports[1], request("/v1/a", *headers, **options))
        everything = f"{raw}{self.broker.connections}{self.broker.http.copy()}"
        assert "access-" not in everything
        assert "s3cret" not in everything
        return parse(raw)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setenv("TEST_CLIENT", SECRET)
    clock = SimpleNamespace(now=1e9)
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(oauth, "time", clock)
    return clock


async def until(check):
    async with asyncio.timeout(60):
        while not await check():
            await asyncio.sleep(0.01)


async def test_the_upstream_gets_the_token_and_the_tool_never_does(server):
    api = Api(server, scopes=["read", "write"], parameters={"audience": "https://api"})
    echoed = json.load(await api.send("Authorization: Bearer mine"))
    assert echoed["headers"]["Authorization"] == "Bearer [secret]"
    [asked], [seen] = api.seen("/token"), api.seen("/v1/a")
    assert seen.headers.get_all("Authorization") == [f"Bearer {api.issued[0]}"]
    login = base64.b64decode(asked.headers["Authorization"].removeprefix("Basic "))
    assert login == b"billing+app:c1ient%2Fs3cret%2Bwith%3Asigns"
    assert dict(parse_qsl(asked.body.decode())) == {
        "grant_type": "client_credentials",
        "scope": "read write",
        "audience": "https://api",
    }
    assert "s3cret" not in f"{api.policy.description}{api.policy.environment}"
    assert api.policy.description["upstreams"]["api"]["oauth"]["scopes"] == ["read", "write"]


async def test_the_client_can_log_in_through_the_body(server):
    api = Api(server, client_auth="body")
    assert (await api.send()).status == 200
    [asked] = api.seen("/token")
    assert "Authorization" not in asked.headers
    assert dict(parse_qsl(asked.body.decode()))["client_secret"] == SECRET


async def test_calls_share_one_fetch_even_if_the_first_is_cancelled(server):
    api, asked, go = Api(server), threading.Event(), threading.Event()
    server.routes["/token"] = lambda request: (asked.set(), go.wait(60), api.issue(request))[-1]
    first, *others = [asyncio.create_task(api.send()) for _ in range(20)]
    await asyncio.to_thread(asked.wait, 60)
    first.cancel()
    go.set()
    assert {each.status for each in await asyncio.gather(*others)} == {200}
    assert (await api.send()).status == 200
    assert len(api.issued) == 1


async def test_a_token_is_renewed_before_it_expires_and_the_old_one_stays_masked(server, clock):
    api = Api(server)
    await api.send()
    clock.now += 3500
    await api.send()
    assert len(api.issued) == 1
    clock.now += 60

    async def uses_the_second():
        assert (await api.send()).status == 200
        return "access-1" in api.seen("/v1/a")[-1].headers["Authorization"]

    await until(uses_the_second)
    server.routes["/v1/a"] = reply(api.issued)
    assert json.load(await api.send()) == ["[secret]", "[secret]"]


async def test_an_outage_of_the_token_server_matters_only_once_the_token_expires(server, clock):
    api = Api(server)
    await api.send()
    server.routes["/token"] = reply(status=503)
    clock.now += 3560
    assert (await api.send()).status == 200
    clock.now += 60
    assert (await api.send()).status == 502
    asked = len(api.seen("/token"))  # The renewal in the background may have failed by itself.
    assert [(await api.send()).status for _ in range(5)] == [502] * 5
    assert "It answered 503" in api.broker.refusals()
    assert len(api.seen("/token")) == asked
    server.routes["/token"] = api.issue
    clock.now += oauth.RETRY_SECONDS
    assert (await api.send()).status == 200


async def test_after_a_401_a_get_is_repeated_with_a_new_token(server):
    api = Api(server)
    await api.send()
    api.revoked.update(api.issued)
    assert {each.status for each in await asyncio.gather(*(api.send() for _ in range(5)))} == {200}
    assert len(api.issued) == 2
    assert [each.status for each in api.broker.http.copy().requests] == [200]


async def test_after_a_401_a_post_is_not_repeated_and_the_next_has_a_new_token(server):
    api = Api(server)
    await api.send()
    api.revoked.update(api.issued)
    post = {"method": "POST", "body": "pay"}
    assert (await api.send("Content-Length: 3", **post)).status == 401
    assert (await api.send("Content-Length: 3", **post)).status == 200
    assert [each.body for each in api.seen("/v1/a")] == [b"", b"pay", b"pay"]


async def test_endless_401s_do_not_flood_the_token_server(server, clock):
    api = Api(server)
    server.routes["/v1/a"] = reply(status=401)
    await api.send()
    assert len(api.seen("/v1/a")) == 2
    assert {(await api.send()).status for _ in range(20)} == {401}
    assert len(api.issued) == oauth.MAX_REJECTIONS_A_MINUTE + 1
    clock.now += 60
    await api.send()
    assert len(api.issued) == oauth.MAX_REJECTIONS_A_MINUTE + 2


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (reply({"error": "invalid_client", "error_description": SECRET}, 401), "its client_id"),
        (reply({"error": "invalid_scope"}, 400), "Check its scopes"),
        (reply({"error": SECRET}, 400), "It answered 400."),
        (reply(status=307, Location="/elsewhere"), "Redirects are not followed"),
        (reply(b"<html>" + SECRET.encode()), "not JSON with an access_token"),
        (reply({"access_token": "access-\r\nX: y"}), "not JSON with an access_token"),
        (reply({"access_token": "access-1", "token_type": "mac"}), "not of the type Bearer"),
        (reply(b" " * 2**21), "larger than 1 MiB"),
        ([None], "closed the connection early"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_failure_names_its_cause_and_quotes_nothing(server, answer, said, caplog):
    api = Api(server)
    server.routes["/token"] = answer
    assert (await api.send()).status == 502
    assert "[upstreams.api.oauth]" in api.broker.refusals()
    assert said in api.broker.refusals()
    assert said in caplog.text
    assert "s3cret" not in caplog.text
    assert [each.target for each in server.requests] == ["/token"]


def test_any_answer_gives_a_token_with_a_life_or_a_clear_error():
    assert oauth._read_answer(200, b'{"access_token":"t","expires_in":"3599"}') == ("t", 3599)
    rng = random.Random(20)
    values = ["t", "", "Bearer", "nan", "inf", -1, 0, 1e300, None, [], {}, True, "\ud800"]
    outcomes = set()
    for _ in range(3000):
        names = rng.sample(["access_token", "token_type", "expires_in", "error"], rng.randint(1, 3))
        body = json.dumps({name: rng.choice(values) for name in names}).encode()
        try:
            token, life = oauth._read_answer(200, body[: rng.choice([None, None, 9])])
            outcomes.add(bool(token) and 0 < life <= 86_400)
        except EgressError:
            outcomes.add("error")
    assert outcomes == {True, "error"}


@pytest.mark.parametrize(("networks", "status"), [([], 502), (["127.0.0.1/32"], 200)])
async def test_the_token_url_obeys_the_address_rules(server, networks, status):
    upstream = {"networks": networks, "allow_plain_http": True}
    api = Api(server, upstream, token_url=f"http://login.example:{server.port}/token")
    assert (await api.send()).status == status
    assert ("private address" in api.broker.refusals()) == (not server.requests) == (not networks)


@pytest.mark.parametrize("trusted", [True, False])
async def test_the_token_server_must_have_a_trusted_certificate(server, tmp_path, trusted):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http_server(server_context(ca, "127.0.0.1")) as login:
        settings = {"ca": tmp_path / "ca.pem"} if trusted else {}
        api = Api(server, token_url=f"{login.url}/token", **settings)
        login.routes["/token"] = api.issue
        assert (await api.send()).status == (200 if trusted else 502)
    assert ("certificate was rejected" in api.broker.refusals()) != trusted


def test_the_tool_cannot_also_be_given_the_clients_secret(server):
    with pytest.raises(SetupError, match="keeps the secret client out of the sandbox"):
        Api(server, grant={"secrets": ["client"]})


@pytest.mark.parametrize(
    ("upstream", "settings", "said"),
    [
        ({}, {"client_secret": "written-here"}, "must take its value from"),
        ({}, {"client_secret": "{{client}}"}, "stray braces"),
        ({}, {"token_url": "http://login.example/t"}, "in the clear"),
        ({}, {"token_url": "https://a:b@login.example/t"}, "no space, user, password"),
        ({}, {"token_url": "https://login.example/t?client_secret=x"}, "no credential"),
        ({}, {"token_url": "/oauth/token"}, "must start with"),
        ({}, {"parameters": {"scope": "a"}}, "for the broker to set"),
        ({"headers": {"authorization": "{client}"}}, {}, "oauth would replace"),
    ],
)
def test_mistaken_settings_are_refused(upstream, settings, said):
    good = {"token_url": "https://login.example/t?p=policy", **CLIENT}
    assert UpstreamConfig(url="https://api.example", oauth=good).secrets == {"client"}
    with pytest.raises(ValidationError, match=said):
        UpstreamConfig(url="https://api.example", oauth=good | settings, **upstream)
