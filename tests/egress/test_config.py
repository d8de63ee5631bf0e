import pytest
from pydantic import ValidationError

from tests.egress.tunnels import policy_for
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import Egress, EgressConfig, EgressGrant

SECRETS = {"key": {"env": "TEST_KEY"}, "other": {"env": "TEST_OTHER"}}
API = {"url": "https://api.test/v1", "headers": {"Authorization": "Bearer {key}"}}
CONFIG = {"secrets": SECRETS, "upstreams": {"my-api": API}}


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "first-secret")
    monkeypatch.setenv("TEST_OTHER", "other-secret")


def test_a_plan_tells_the_tool_its_ports_and_no_secret():
    policy = policy_for(CONFIG, upstreams=["my-api"], hosts=["DB.test:5432"], secrets=["other"])
    environment = dict(policy.environment)
    assert environment["https_proxy"] == f"http://127.0.0.1:{policy.ports[0]}"
    assert environment["TOOLCELL_UPSTREAM_MY_API"] == f"http://127.0.0.1:{policy.ports[1]}/v1"
    assert environment["TOOLCELL_PORT_DB_TEST_5432"] == str(policy.ports[2])
    assert policy.description["upstreams"]["my-api"]["secrets"] == ["key"]
    assert "-secret" not in repr((environment, policy.description))
    assert policy.open().secrets == {"other": "other-secret"}


def test_a_tool_cannot_test_guesses_of_secrets_that_it_does_not_hold():
    egress, text = Egress(EgressConfig.model_validate(CONFIG)), b"first-secret other-secret"
    assert egress.policy_for(EgressGrant(secrets=["other"])).mask(text) == b"first-secret [secret]"
    assert egress.mask(text) == b"[secret] [secret]"


@pytest.mark.parametrize("saved", [b"%s", b"%s\n", b"\xef\xbb\xbf%s\r\n", b"\n %s \n\n"])
def test_a_secret_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved % b"file-secret")
    policy = policy_for({"secrets": {"key": {"file": tmp_path / "key"}}}, secrets=["key"])
    assert policy.open().secrets == {"key": "file-secret"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "shorter"),
        ("file-secrét".encode("cp1252"), "UTF-8"),
        (b"x" * 20_000, "longer"),
        (b"file-secret\r\nX-Injected: 1", "line break"),
    ],
    ids=["empty", "cp1252", "long", "two lines"],
)
def test_an_unusable_secret_is_explained_without_its_value(tmp_path, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(SetupError, match=cause) as raised:
        policy_for(CONFIG | {"secrets": {"key": {"file": tmp_path / "key"}}})
    assert "file-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"url": "http://api.test"}, "in the clear"),
        ({"url": "api.test"}, "https://"),
        ({"url": "https://user:pasted-value@api.test"}, "basic_auth"),
        ({"url": "https://{key}.api.test/"}, "a secret goes in"),
        ({"url": "https://api.test/{{key}}/v1"}, "stray braces"),
        ({"url": "http://api.test/bot{key}", "headers": {}}, "in the clear"),
        ({"headers": {"Authorization": "Bearer pasted-value"}}, "secrets"),
        ({"headers": {"X-Other": "${key}"}}, "secrets"),
        ({"query": {"apikey": "pasted-value"}}, "secrets"),
        ({"basic_auth": {"user": "ana", "password": "short"}}, "secrets"),
        ({"basic_auth": {"user": "{key}", "password": "pasted-value"}}, "secrets"),
        ({"methods": ["TRACE"]}, "GET"),
        ({"paths": ["orders"]}, "starts with"),
        ({"paths": ["/orders*"]}, "whole segment"),
    ],
)
def test_an_unsafe_upstream_is_refused(change, cause):
    with pytest.raises(ValidationError, match=cause) as raised:
        EgressConfig.model_validate({"upstreams": {"api": API | change}})
    assert "pasted-value" not in str(raised.value)


@pytest.mark.parametrize(
    ("grant", "cause"),
    [
        ({"secrets": ["missing"]}, "secrets.missing"),
        ({"upstreams": ["missing"]}, "upstreams.missing"),
        ({"upstreams": ["my-api"], "secrets": ["key"]}, "hands it to the tool"),
        ({"upstreams": ["my-api"], "hosts": ["API.test:443"]}, "tunnel"),
        ({"hosts": ["a-b.test:1", "a.b.test:1"]}, "TOOLCELL_PORT_A_B_TEST_1"),
    ],
)
def test_a_grant_that_cannot_work_is_explained(grant, cause):
    with pytest.raises(SetupError, match=cause):
        policy_for(CONFIG, **grant)
