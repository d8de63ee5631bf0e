import base64
import json

import pytest

from tests.egress.servers import reply
from tests.harness import eventually


def test_a_request_arrives_under_the_base_url_with_its_key(toolkit):
    arguments = {"path": "/a b", "method": "POST", "query": {"q": "x&y"}, "body": '{"é": 1}'}
    call = toolkit.call("call_api", arguments)
    seen = toolkit.api.requests[-1]
    assert (seen.method, seen.target) == ("POST", "/v1/a%20b?q=x%26y")
    assert (seen.headers["X-Api-Key"], seen.body) == ("shop-api-key", '{"é": 1}'.encode())
    assert json.loads(call.result["body"])["headers"]["X-Api-Key"] == "[secret]"


@pytest.mark.parametrize(
    ("method", "status", "attempts"),
    [("GET", 429, 2), ("PUT", 503, 2), ("DELETE", 500, 2), ("POST", 503, 1), ("GET", 404, 1)],
)
def test_only_a_safe_request_is_repeated(toolkit, method, status, attempts):
    answers = [reply(b"done"), reply(b"not now", status)]
    toolkit.api.routes["/v1/flaky"] = lambda request: answers.pop()
    call = toolkit.call("call_api", {"path": "flaky", "method": method})
    assert 2 - len(answers) == attempts
    assert call.result["body"] == "done" if attempts == 2 else "not now" in call.error


def test_a_wait_longer_than_the_call_is_not_begun(toolkit):
    toolkit.api.routes["/v1/busy"] = reply(b"", 429, Retry_After=3600)
    assert "429 after 1 attempt" in toolkit.call("call_api", {"path": "/busy"}).error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "/../admin"}, "dot segment"),
        ({"path": "/a", "method": "PATCH"}, "allows only"),
        ({"path": "https://other.test/"}, "not a URL"),
        ({"path": "/a", "api": "other"}, "not granted"),
    ],
)
def test_nothing_outside_the_grant_is_requested(toolkit, arguments, cause):
    before = len(toolkit.api.requests)
    assert cause in toolkit.call("call_api", arguments).error
    assert len(toolkit.api.requests) == before


def test_a_rotated_key_is_used_without_a_restart(toolkit):
    def key_in_use():
        toolkit.call("call_api", {"path": "/a"})
        return toolkit.api.requests[-1].headers["X-Api-Key"]

    for key in ("rotated-api-key", "shop-api-key"):
        (toolkit.rt.folder / "api.key").write_text(key)
        eventually(lambda key=key: key_in_use() == key, interval=0.3)


def test_a_long_body_is_cut_and_says_so(toolkit):
    toolkit.api.routes["/v1/long"] = reply(b"x" * (3 << 20))
    result = toolkit.call("call_api", {"path": "/long"}).result
    assert (len(result["body"]), result["truncated"]) == (1 << 20, True)


@pytest.mark.parametrize(
    ("media_type", "body", "text"),
    [
        ("image/png", b"\x89PNG\r\n\x1a\n\xff\xfe", None),
        ("application/pdf", b"%PDF-1.7", None),
        ("application/octet-stream", b"\x08\x01", None),
        ("text/csv", "café".encode("cp1252"), None),
        ("text/csv; charset=windows-1252", "café €".encode("cp1252"), "café €"),
        ("text/csv", "café".encode("utf-16"), "café"),
        ("application/json; charset=utf-8", '"é"'.encode("utf-8-sig"), '"é"'),
        ("text/plain; charset=utf8mb4", "é".encode(), "é"),
        ("image/svg+xml", b"<svg/>", "<svg/>"),
        ("application/octet-stream", b"plain\r\n", "plain\r\n"),
    ],
)
def test_a_body_is_exact_text_or_exact_bytes(toolkit, media_type, body, text):
    toolkit.api.routes["/v1/body"] = reply(body, Content_Type=media_type)
    result = toolkit.call("call_api", {"path": "/body"}).result
    data = base64.b64encode(body).decode() if text is None else None
    assert (result["body"], result.get("data")) == (text or "", data)


def test_a_long_text_is_cut_between_characters(toolkit):
    toolkit.api.routes["/v1/long"] = reply("€".encode() * (1 << 19))
    result = toolkit.call("call_api", {"path": "/long"}).result
    assert result["truncated"] and result["body"] == "€" * ((1 << 20) // 3)


def test_a_request_is_sent_as_it_is_described(toolkit):
    arguments = {"path": "/50%/a%20b", "method": "PUT", "content_type": "text/csv; charset=latin-1"}
    toolkit.call("call_api", arguments | {"body": "é"})
    seen = toolkit.api.requests[-1]
    assert (seen.target, seen.body) == ("/v1/50%25/a%20b", b"\xe9")
    assert "cannot be written" in toolkit.call("call_api", arguments | {"body": "я"}).error
