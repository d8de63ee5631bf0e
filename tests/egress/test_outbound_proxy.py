import base64
import json
import ssl
from ipaddress import ip_address

import pytest
import trustme
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from tests.egress.company_proxy import company_proxy
from tests.egress.servers import http_server, server_context
from tests.egress.tunnels import parse, policy_for, request, talk
from tests.harness import serving
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import Egress, EgressConfig, EgressGrant, connections
from toolcell_runtime.egress.addresses import parse_host_port
from toolcell_runtime.egress.config import ProxyConfig
from toolcell_runtime.egress.outbound_proxy import ProxySettings

PASSWORD = "pr@xy/pass#word"
LOGIN = "ana:pr%40xy%2Fpass%23word"
TOKEN = base64.b64encode(f"ana:{PASSWORD}".encode()).decode()
PUBLIC = "93.184.216.34"
LOOPBACK = ["127.0.0.0/8"]


@pytest.fixture
def proxy(monkeypatch):
    with company_proxy() as proxy:
        for name in ("http_proxy", "https_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://{LOGIN}@{proxy.host}")
        yield proxy


async def test_every_way_out_goes_through_the_proxy_to_the_checked_address(proxy, server):
    host = f"api.test:{server.port}"
    policy = policy_for(hosts=[host], networks=LOOPBACK)
    for attempt in (
        (policy.ports[0], request(f"http://{host}/a")),
        (policy.ports[0], request(host, method="CONNECT"), request("/a")),
        (policy.ports[1], request("/a")),
    ):
        assert b'"target": "/a"' in await talk(policy.open(), *attempt)
    assert proxy.targets == [server.host] * 3
    assert all(f"Proxy-Authorization: Basic {TOKEN}\r\n" in head for head in proxy.heads)
    assert not any("Proxy-Authorization" in seen.headers for seen in server.requests)


async def test_what_a_server_says_first_is_not_lost(proxy, server):
    proxy.greeting = b"220 mail.test\r\n"
    policy = policy_for(hosts=[server.host])
    assert await talk(policy.open(), policy.ports[1]) == proxy.greeting


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upstreams_certificate_is_checked_through_the_proxy(
    scheme, proxy, tmp_path, monkeypatch
):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(pem := tmp_path / "ca.pem")
    monkeypatch.setattr(connections, "system_tls", lambda: ssl.create_default_context(cafile=pem))
    with (
        http_server(server_context(ca, "api.test")) as api,
        company_proxy(server_context(ca, "127.0.0.1") if scheme == "https" else None) as used,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{used.host}")
        for name, status in (("api.test", 200), ("other.test", 502)):
            upstream = {"url": f"https://{name}:{api.port}", "ca": pem, "networks": LOOPBACK}
            policy = policy_for({"upstreams": {"api": upstream}}, upstreams=["api"])
            # On the runtime's own loop, since each loop has its own TLS inside TLS.
            response = parse(uvloop.run(talk(policy.open(), policy.ports[1], request("/"))))
            assert response.status == status
    assert "certificate was rejected" in response.reason
    assert (used.targets, proxy.targets) == ([api.host] * 2, [])


@pytest.mark.parametrize("resolves_names", [False, True])
async def test_the_proxy_hears_of_nothing_that_the_grant_refuses(proxy, server, resolves_names):
    config = {"proxy": {"resolves_names": resolves_names}}
    for name, networks, status in (
        ("other", LOOPBACK, 403),
        ("api", [], 403),
        ("api", LOOPBACK, 200),
    ):
        assert proxy.targets == []
        policy = policy_for(config, hosts=[f"api.test:{server.port}"], networks=networks)
        raw = await talk(
            policy.open(), policy.ports[0], request(f"http://{name}.test:{server.port}")
        )
        assert parse(raw).status == status
    assert proxy.targets == [f"api.test:{server.port}" if resolves_names else server.host]


async def test_a_name_that_cannot_be_checked_goes_to_the_proxy_only_if_it_is_trusted(proxy, server):
    async def unknown(host):
        raise OSError

    async def fetch(**settings):
        egress = Egress(EgressConfig(proxy=settings), unknown)
        policy = egress.policy_for(EgressGrant(hosts=[host]))
        return parse(await talk(policy.open(), policy.ports[0], request(f"http://{host}")))

    host = f"api.test:{server.port}"
    assert "resolves_names = true" in (await fetch()).reason
    assert proxy.targets == []
    assert (await fetch(resolves_names=True)).status == 200
    assert proxy.targets == [host]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (f"HTTP/1.1 407 {PASSWORD}\r\nEcho: {TOKEN}\r\n\r\n{PASSWORD}", "password in HTTP_PROXY"),
        (f"HTTP/1.0 403 {PASSWORD}\r\n\r\n", "answered 403"),
        (f"{PASSWORD}\r\n\r\n", "did not answer in HTTP"),
        ("", "did not answer in HTTP"),
    ],
)
async def test_a_refusal_by_the_proxy_is_explained_and_not_bypassed(proxy, server, answer, cause):
    proxy.answer = answer.encode()
    policy = policy_for(hosts=[server.host])
    broker = policy.open()
    raw = (await talk(broker, policy.ports[0], request(server.url))).decode()
    assert cause in raw and "NO_PROXY" in broker.refusals()
    assert not any(secret in f"{raw}{broker.connections}" for secret in (PASSWORD, TOKEN))
    assert server.requests == []


async def test_an_exception_is_dialled_directly(proxy, server, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    policy = policy_for(hosts=[server.host])
    assert parse(await talk(policy.open(), policy.ports[0], request(server.url))).status == 200
    assert proxy.targets == []


def chosen(host="api.example.com:443", address=PUBLIC, traffic="https", **environment):
    settings = ProxySettings({"HTTPS_PROXY": "proxy.test:3128"} | environment, ProxyConfig())
    proxy = settings.choose(parse_host_port(host), ip_address(address), traffic)
    return proxy and str(proxy.endpoint)


@pytest.mark.parametrize(
    ("covering", "other"),
    [
        ("*", ""),
        ("example.com", "ample.com"),
        (".Example.COM", "www.example.com"),
        ("*.example.com", "*.example.org"),
        ("<local>; a.test, api.example.com:443", "api.example.com:80"),
        ("93.184.0.0/16", "10.0.0.0/8,::1"),
    ],
)
def test_no_proxy_takes_domains_ports_and_ranges(covering, other):
    assert (chosen(NO_PROXY=covering), chosen(NO_PROXY=other)) == (None, "proxy.test:3128")


def test_each_kind_of_traffic_has_its_variable():
    assert chosen(https_proxy="HTTP://lower.test:1/") == "lower.test:1"
    assert chosen(traffic="http") is None
    assert chosen(traffic="http", HTTP_PROXY="http://plain.test") == "plain.test:80"


def test_loopback_and_a_private_database_are_not_sent_to_another_machine():
    assert chosen("localhost:80", "127.0.0.1") is None
    assert chosen("db.test:5432", "10.0.0.5", "tcp") is None
    assert chosen("db.test:5432", PUBLIC, "tcp") == chosen("wiki.test:443", "10.0.0.5") is not None


def test_an_unusable_variable_stops_only_tools_that_would_connect(proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"socks5://{LOGIN}@{proxy.host}")
    policy_for()
    with pytest.raises(SetupError, match="HTTPS_PROXY must be") as raised:
        policy_for(hosts=["api.test:443"])
    assert "word@" not in str(raised.value).replace("password@", "")


@pytest.mark.parametrize("login", [LOGIN, f"ana:{PASSWORD}"])
def test_the_password_is_masked_in_the_log(proxy, monkeypatch, login):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{login}@{proxy.host}")
    monkeypatch.delenv("HTTP_PROXY")
    masked = Egress(EgressConfig()).mask(f"{PASSWORD} {TOKEN} {login}@host".encode())
    assert masked == b"[secret] [secret] [secret]host"


@given(st.text(), st.text())
def test_any_variable_gives_a_proxy_or_a_problem(url, exceptions):
    settings = ProxySettings({"HTTPS_PROXY": url, "NO_PROXY": exceptions}, ProxyConfig())
    proxy = settings.choose(parse_host_port("api.test:443"), None, "https")
    assert proxy or settings.problem or not url.strip() or exceptions


def test_a_sandbox_reaches_its_grants_through_the_proxy_and_nothing_holds_the_password(
    proxy, server, tmp_path
):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http_server(server_context(ca, "127.0.0.1")) as api:
        config = f"""
            upstreams.api = {{ url = "{api.url}", ca = "ca.pem" }}
            grants.run_python = {{ hosts = ["{server.host}"], upstreams = ["api"] }}
        """
        code = f"""if True:
            import json, os, urllib.request
            for url in ("{server.url}", os.environ["TOOLCELL_UPSTREAM_API"]):
                urllib.request.urlopen(url).read()
            print(json.dumps(dict(os.environ)))
        """
        with serving(tmp_path, config) as rt:
            call = rt.client().call("run_python", {"code": code})
    assert proxy.targets == [server.host, api.host], call
    assert json.loads(call.stdout)["NODE_USE_ENV_PROXY"] == "1"
    stored = b"".join(file.read_bytes() for file in rt.home.glob("toolcell.db*"))
    assert b"configuration.loaded" in stored
    for secret in (PASSWORD, LOGIN, TOKEN):
        assert secret.encode() not in call.stdout + rt.log().encode() + stored
