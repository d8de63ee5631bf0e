"""A setting that would be ignored, or would grant more than it says, is refused."""

from ipaddress import ip_address, ip_network

import pytest
from pydantic import ValidationError

from tests.egress.tunnels import parse, policy_for, request, talk
from toolcell_runtime.catalog.config import Grant
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import EgressConfig, EgressGrant
from toolcell_runtime.egress.addresses import Allowlist

LOGIN = {"user": "ana", "password": "{key}"}


def upstream(**settings):
    return EgressConfig.model_validate(
        {"upstreams": {"api": {"url": "https://api.test"} | settings}}
    )


@pytest.mark.parametrize(
    ("key", "wrong", "right", "cause"),
    [
        ("url", "https://api.test/users/*", "https://api.test/users", "patterns in paths"),
        ("url", "https://192.168.1/v1", "https://192.168.1.1/v1", "read as 192.168.0.1"),
        ("paths", ["/orders/{id}"], ["/orders/*"], "any one segment"),
        ("paths", ["/orders/:id"], ["/orders:search"], "any one segment"),
        ("headers", {"X-A": "1", "x-a": "2"}, {"X-A": "1", "X-B": "2"}, "twice"),
        ("headers", {"Content-Length": "0"}, {"Content-Type": "a/b"}, "for the broker"),
        ("headers", {"X-Id": "{{key}}"}, {"X-Id": '{"a": {"b": "{key}"}}'}, "stray braces"),
        ("headers", {"X-Id": "{secrets.key}"}, {"X-Id": "{key}"}, "stray braces"),
        ("headers", {"X-Id": "Id {key"}, {"X-Id": "Id {key}"}, "stray braces"),
        ("query", {"id": "{ key }"}, {"id": "{}"}, "stray braces"),
        ("query", {"access_key": "pasted"}, {"sort_key": "name"}, "secrets"),
        ("basic_auth", LOGIN | {"user": "ana:x"}, LOGIN, "cannot hold"),
    ],
)
def test_a_mistyped_upstream_is_refused(key, wrong, right, cause):
    upstream(**{key: right})
    with pytest.raises(ValidationError, match=cause):
        upstream(**{key: wrong})


def test_basic_auth_does_not_quietly_replace_a_header():
    upstream(basic_auth=LOGIN, headers={"X-Token": "{key}"})
    with pytest.raises(ValidationError, match="would replace"):
        upstream(basic_auth=LOGIN, headers={"authorization": "Bearer {key}"})


@pytest.mark.parametrize("host", ["10.1.5:5432", "010.0.0.1:5432", "5432:5432"])
def test_a_mistyped_address_does_not_grant_another(host):
    assert EgressGrant(hosts=["10.1.0.5:5432", "[0::1]:1"]).hosts == ("10.1.0.5:5432", "[::1]:1")
    with pytest.raises(ValidationError, match="four plain numbers"):
        EgressGrant(hosts=[host])


def test_networks_without_hosts_are_refused():
    policy_for(hosts=["db.test:1"], networks=["10.0.0.0/8"])
    with pytest.raises(SetupError, match="no hosts"):
        policy_for(networks=["10.0.0.0/8"])


@pytest.mark.parametrize(
    ("address", "wide", "exact"),
    [
        ("127.0.0.1", "0.0.0.0/0", "127.0.0.0/8"),
        ("169.254.1.1", "128.0.0.0/1", "169.254.1.0/24"),
        ("::1", "::/0", "::1/128"),
    ],
)
def test_a_wide_range_does_not_grant_the_runtimes_own_machine(address, wide, exact):
    assert not Allowlist((), (ip_network(wide),)).allows_address(ip_address(address), 80)
    assert Allowlist((), (ip_network(exact),)).allows_address(ip_address(address), 80)


def test_a_secret_is_known_under_another_name(monkeypatch):
    monkeypatch.setenv("ONE", "first-secret")
    monkeypatch.setenv("TWO", "other-secret")
    config = {
        "secrets": {"key": {"env": "ONE"}, "copy": {"env": "ONE"}}
        | {name: {"env": "TWO"} for name in ("a-b", "a_b")},
        "upstreams": {"api": {"url": "https://api.test", "basic_auth": LOGIN}},
    }
    policy_for(config, upstreams=["api"], secrets=["a-b"])
    with pytest.raises(SetupError, match="hands it to the tool"):
        policy_for(config, upstreams=["api"], secrets=["copy"])
    with pytest.raises(SetupError, match="both be TOOLCELL_SECRET_A_B"):
        policy_for(config, secrets=["a-b", "a_b"])


def test_a_secret_file_saved_by_powershell_is_read(tmp_path):
    (tmp_path / "key").write_text("file-secret\r\n", encoding="utf-16")
    policy = policy_for({"secrets": {"key": {"file": tmp_path / "key"}}}, secrets=["key"])
    assert policy.open().secrets == {"key": "file-secret"}


async def test_a_fixed_parameter_or_header_holds_in_any_spelling(server):
    api = {"url": server.url, "query": {"shop_id": "7"}, "headers": {"host": "shop.test"}}
    policy = policy_for({"upstreams": {"api": api}}, upstreams=["api"])
    for query, status in (("shop.id=8", 403), (".method=PUT", 403), ("shop.name=a", 200)):
        assert (
            parse(await talk(policy.open(), policy.ports[1], request(f"/?{query}"))).status
            == status
        )
    assert [seen.headers.get_all("Host") for seen in server.requests] == [["shop.test"]]


@pytest.mark.parametrize("url", ["pg://ana:pasted@db.test/a", "pg://db.test/a?password=pasted"])
def test_a_password_in_a_setting_is_refused_before_it_is_recorded(url):
    Grant(environment={"DATABASE_URL": "pg://ana@db.test:5432/a"})
    with pytest.raises(ValidationError, match="holds a password") as raised:
        Grant(environment={"DATABASE_URL": url})
    assert "pasted" not in str(raised.value)
