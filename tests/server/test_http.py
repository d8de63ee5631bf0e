"""The HTTP API, on a real runtime."""

import base64
import hashlib
import random
import time

import jsonschema
import pytest

from tests.actions import approve, new_token, token_for
from tests.harness import eventually
from tests.orchestrator.servers.operator_actions import spans
from tests.server.http_site import (
    CONFIG,
    EVENTS,
    events,
    http_client,
    problem,
    send_raw,
    serving_http,
)

MORE = """
roles.slow = { tools = ["calculate"], calls_per_second = 0.01, burst = 1 }
callers.slow.role = "slow"
roles.held.tools = ["calculate"]
callers.held.role = "held"

[[rules]]
name = "held"
tools = ["calculate"]
when = 'caller.name == "held"'
effect = "require_approval"
"""
CALCULATE, SHELL = "/v1/tools/calculate", "/v1/tools/run_shell"
SUM = {"expression": "6*7"}
AS_JSON = {"Content-Type": "application/json"}
MALFORMED = 400, "MALFORMED_REQUEST"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving_http(tmp_path_factory.mktemp("http"), CONFIG + MORE) as rt:
        yield rt
        assert "Traceback" not in rt.log()
        assert rt.token not in rt.log()


@pytest.fixture
def http(rt):
    with http_client(rt.url, rt.token) as client:
        yield client


def test_a_call_is_the_same_one_that_grpc_sees(rt, http):
    trace = "ab" * 16
    headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01", "Toolcell-End-User": "Jos%C3%A9"}
    response = http.post(CALCULATE, json=SUM, headers=headers)
    call = response.json()
    assert (response.status_code, call["outcome"], call["trace_id"]) == (200, "OK", trace)
    same = rt.client(token=rt.token, end_user="José").get_call(call["call_id"])
    assert same.result == call["result"]
    assert "42" in same.result_json
    assert http.get(f"/v1/calls/{call['call_id']}", headers=headers).json() == call
    recorded = eventually(lambda: spans(rt.operator(), trace))
    assert "http" in {span.attributes.get("rpc.system.name") for span in recorded}
    someone_else = {"Toolcell-End-User": "Ana"}
    hidden = http.get(f"/v1/calls/{call['call_id']}", headers=someone_else)
    assert problem(hidden) == (404, "CALL_NOT_FOUND")


@pytest.mark.parametrize(
    ("path", "body", "outcome"),
    [
        (CALCULATE, b'\xef\xbb\xbf{\r\n"expression": "1"}\r\n', "OK"),
        (CALCULATE, b'{"expression": "1", "extra": 1}', "INVALID_ARGUMENTS"),
        (CALCULATE, b'{"expression', "INVALID_ARGUMENTS"),
        (CALCULATE, b"", "INVALID_ARGUMENTS"),
        ("/v1/tools/nothing", b"{}", "UNKNOWN_TOOL"),
        (SHELL, b'{"command": "exit 3"}', "TOOL_ERROR"),
        (f"{SHELL}?timeout_seconds=0.2", b'{"command": "sleep 60"}', "TIMEOUT"),
    ],
)
def test_a_recorded_call_answers_200_with_its_outcome(http, path, body, outcome):
    response = http.post(path, content=body, headers=AS_JSON)
    assert (response.status_code, response.json()["outcome"]) == (200, outcome)
    assert http.get(f"/v1/calls/{response.json()['call_id']}").json()["outcome"] == outcome


def test_output_is_text_and_loses_no_byte(http):
    call = http.post(SHELL, json={"command": r"echo é; printf 'a\377' >&2"}).json()
    assert (call["stdout"], call["stderr"]) == ("é\n", "a\ufffd")
    assert "stdout_base64" not in call
    assert base64.b64decode(call["stderr_base64"]) == b"a\xff"


@pytest.mark.parametrize(
    ("verb", "path", "options", "expected"),
    [
        ("GET", "/v1/nothing", {}, (404, "PATH_NOT_FOUND")),
        ("GET", CALCULATE, {}, (405, "METHOD_NOT_ALLOWED")),
        ("GET", "/v1/tools?pagesize=1", {}, MALFORMED),
        ("GET", "/v1/calls/%ff", {}, MALFORMED),
        ("GET", "/v1/calls/x/wait?timeout_seconds=nan", {}, MALFORMED),
        ("GET", "/v1/tools", {"headers": {"Toolcell-End-User": "é".encode()}}, MALFORMED),
        ("GET", "/v1/tools", {"headers": [("Toolcell-End-User", u) for u in "ab"]}, MALFORMED),
        ("POST", "/v1/calls", {"json": {"tool": "calculate", "argument": SUM}}, MALFORMED),
        ("POST", "/v1/calls/x/cancel", {"json": {"force": True}}, MALFORMED),
        ("POST", "/v1/calls/x/cancel", {"json": {}}, (404, "CALL_NOT_FOUND")),
        ("POST", CALCULATE, {"content": b'"\xff"', "headers": AS_JSON}, MALFORMED),
        ("POST", CALCULATE, {"json": SUM, "headers": {"Idempotency-Key": ""}}, MALFORMED),
        ("POST", CALCULATE, {"data": SUM}, (415, "UNSUPPORTED_MEDIA_TYPE")),
        ("POST", CALCULATE, {"files": {"upload": ("a", b"")}}, MALFORMED),
        ("POST", CALCULATE, {"files": [("file", ("a", b"1"))] * 2}, MALFORMED),
        ("POST", CALCULATE, {"files": {"file": ("../a", b"1")}, "headers": EVENTS}, MALFORMED),
    ],
)
def test_other_errors_are_problem_details(http, verb, path, options, expected):
    assert problem(http.request(verb, path, **options)) == expected


def test_loopback_needs_a_token_that_is_not_the_operators(rt):
    token, _, revoke = new_token(rt, "other")
    for given, reason in [(None, "NO_CREDENTIAL"), (rt.operator_token, "BAD_CREDENTIAL")]:
        with http_client(rt.url, given) as stranger:
            for path in ("/v1/tools", "/v1/openapi.json"):
                assert problem(response := stranger.get(path)) == (401, reason)
            assert response.headers["WWW-Authenticate"] == "Bearer"
            assert stranger.get("/healthz").status_code == 200
    assert "NO_CREDENTIAL" in rt.log()
    with http_client(rt.url, token) as other:
        [tool] = other.get("/v1/tools?dialect=openai-strict").json()["tools"]
        assert "expression" in tool["input_schema"]["properties"]
        assert other.post(SHELL, json={"command": "true"}).json()["outcome"] == "UNKNOWN_TOOL"
        revoke()
        assert problem(other.get("/v1/tools")) == (401, "BAD_CREDENTIAL")


def test_web_pages_from_other_origins_are_refused(rt, http):
    for headers, reason in [
        ({"Origin": "https://example.org"}, "FOREIGN_ORIGIN"),
        ({"Origin": "http://127.0.0.1:1"}, "FOREIGN_ORIGIN"),
        ({"Origin": "null"}, "FOREIGN_ORIGIN"),
        ({"Sec-Fetch-Site": "cross-site"}, "FOREIGN_ORIGIN"),
        ({"Host": "example.org", "Origin": "http://example.org"}, "FOREIGN_HOST"),
    ]:
        assert problem(http.get("/v1/tools", headers=headers)) == (403, reason)
    for headers in ({"Origin": rt.url}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]"}):
        assert http.get("/v1/tools", headers=headers).status_code == 200


def test_an_idempotency_key_runs_a_call_once(rt, http):
    first = http.post(CALCULATE, json=SUM, headers={"Idempotency-Key": "once"}).json()
    assert http.post(CALCULATE, json=SUM, headers={"Idempotency-Key": '"once"'}).json() == first
    over_grpc = rt.client(token=rt.token).call("calculate", SUM, request_id="once")
    assert over_grpc.call_id == first["call_id"]
    changed = http.post(CALCULATE, json={"expression": "1"}, headers={"Idempotency-Key": "once"})
    assert problem(changed)[0] == 409


def test_a_rate_limit_says_when_to_retry(rt):
    with http_client(rt.url, token_for(rt, "slow")) as slow:
        assert slow.post(CALCULATE, json=SUM).json()["outcome"] == "OK"
        assert problem(response := slow.post(CALCULATE, json=SUM))[0] == 429
        assert int(response.headers["Retry-After"]) > 0
        *_, (name, data) = events(slow.post(CALCULATE, json=SUM, headers=EVENTS))
        assert (name, data["status"]) == ("error", 429)


def test_a_call_is_followed_through_its_approval(rt):
    with http_client(rt.url, token_for(rt, "held")) as held:
        assert held.post(f"{CALCULATE}/needs-approval", json=SUM).json()["needs_approval"]
        call = held.post(CALCULATE, json=SUM).json()
        wait = f"/v1/calls/{call['call_id']}/wait"
        assert held.get(f"{wait}?timeout_seconds=0").json()["outcome"] == "PENDING_APPROVAL"
        approve(rt, call["call_id"])
        assert held.get(wait).json()["outcome"] == "OK"
        held.post(CALCULATE, json=SUM, headers={"Idempotency-Key": "a/b"})
        assert held.post("/v1/requests/a%2Fb/cancel").json()["outcome"] == "CANCELLED"


def test_output_streams_while_the_call_runs_and_cancel_ends_it(http):
    with http.stream("POST", SHELL, json={"command": "echo a; sleep 60"}, headers=EVENTS) as sent:
        stream = events(sent)
        call_id = next(stream)[1]["call_id"]
        assert next(stream) == ("stdout", {"stdout": "a\n"})
        assert http.get(f"/v1/calls/{call_id}").json()["outcome"] == "RUNNING"
        assert http.post(f"/v1/calls/{call_id}/cancel").json()["outcome"] == "CANCELLED"
        [(name, call)] = stream
        assert (name, call["outcome"]) == ("call", "CANCELLED")


@pytest.mark.parametrize(("key", "outcome"), [({}, "CANCELLED"), ({"Idempotency-Key": "k"}, "OK")])
def test_hanging_up_ends_a_call_unless_it_has_a_key(http, key, outcome):
    command = {"command": f"echo a; sleep {1 if key else 60}"}
    with http.stream("POST", SHELL, json=command, headers=EVENTS | key) as sent:
        stream = events(sent)
        call_id = next(stream)[1]["call_id"]
        next(stream)
    assert http.get(f"/v1/calls/{call_id}/wait").json()["outcome"] == outcome


def test_files_go_in_and_come_out(http):
    small, copy = b"\x00\xff\r\n--", '{"command": "cat in/é.bin empty > out"}'
    files = [("file", ("in/é.bin", small)), ("file", ("empty", b""))]
    form = http.post(SHELL, data={"arguments": copy}, files=files).json()
    encoded = base64.b64encode(small).decode()
    inline = {"path": "a", "content": encoded}
    whole = {"tool": "run_shell", "arguments": {"command": "cp a out"}, "files": [inline]}
    for call in (form, http.post("/v1/calls", json=whole).json()):
        assert [(file["path"], file["content"]) for file in call["files"]] == [("out", encoded)]


def test_arguments_may_follow_the_files_unless_the_form_is_streamed(http):
    parts = [("file", ("a", b"text")), ("arguments", (None, '{"command": "cat a"}'))]
    assert http.post(SHELL, files=parts).json()["stdout"] == "text"
    assert problem(http.post(SHELL, files=parts, headers=EVENTS)) == MALFORMED


def test_files_too_large_for_one_message_stream_both_ways(http):
    large = random.Random(1).randbytes(33 * 2**20)
    form = {"data": {"arguments": '{"command": "cp a b"}'}, "files": {"file": ("a", large)}}
    assert problem(http.post(SHELL, **form)) == (413, "BODY_TOO_LARGE")
    *before, (_, call) = events(http.post(SHELL, **form, headers=EVENTS))
    copied = b"".join(base64.b64decode(data["data"]) for name, data in before if name == "file")
    assert hashlib.sha256(copied).hexdigest() == call["files"][0]["sha256"]
    assert copied == large


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
def test_a_form_that_is_cut_short_runs_nothing(http, accept):
    part = '--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf'
    headers = {"Content-Type": "multipart/form-data; boundary=b", "Accept": accept}
    for cut in (part, f"{part}\r\n--b", f"{part}\r\n--b\r\n"):
        assert problem(http.post(SHELL, content=cut, headers=headers)) == MALFORMED
    assert http.post(SHELL, content=f"{part}\r\n--b--", headers=headers).status_code == 200


def test_a_workspace_keeps_state_between_calls(http):
    workspace = http.post("/v1/workspaces", json={"tool": "run_python"}).json()["workspace_id"]
    run = f"/v1/tools/run_python?workspace_id={workspace}"
    http.post(run, json={"code": "x = 41"})
    assert http.post(run, json={"code": "print(x + 1)"}).json()["stdout"] == "42\n"
    assert workspace in http.get("/v1/workspaces").text
    assert http.delete(f"/v1/workspaces/{workspace}").status_code == 200
    assert http.post(run, json={"code": "1"}).json()["workspace_ended"]


def test_a_body_is_refused_before_it_is_sent_or_once_it_is_too_large(rt, http):
    head = [f"POST {CALCULATE} HTTP/1.1", "Content-Type: application/json", "Expect: 100-continue"]
    for length, status in [(2**40, b"413"), (2, b"100")]:
        with send_raw(rt, [*head, f"Content-Length: {length}"]) as connection:
            assert connection.recv(12).split()[1] == status
    unannounced = (b" " * 2**20 for _ in range(33))
    assert problem(http.post(CALCULATE, content=unannounced, headers=AS_JSON))[0] == 413


def test_a_token_that_is_revoked_during_a_slow_body_runs_nothing(rt):
    token, _, revoke = new_token(rt, "other")

    def slowly():
        yield b'{"expression":'
        time.sleep(0.2)
        revoke()
        yield b'"1"}'

    with http_client(rt.url, token) as other:
        assert problem(other.post(CALCULATE, content=slowly(), headers=AS_JSON))[0] == 401


def test_what_is_not_http_gets_a_problem_that_echoes_nothing(rt):
    with send_raw(rt, ["GET /v1/tools HTTP/1.1", f"Bad header {rt.token}"]) as connection:
        answer = connection.makefile("rb").read()
    assert b"MALFORMED_REQUEST" in answer
    assert rt.token.encode() not in answer


def test_the_openapi_document_describes_the_callers_own_tools(rt, http):
    with http_client(rt.url, token_for(rt, "other")) as other:
        assert SHELL not in other.get("/v1/openapi.json").json()["paths"]
    document = http.get("/v1/openapi.json").json()
    assert "paths" in document["components"]["schemas"]["workspace_get.Arguments"]["required"]
    operation = document["paths"][SHELL]["post"]

    def is_valid(part, value):
        schema = part["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(document | schema).is_valid(value)

    arguments = {"command": "echo hi > a"}
    assert is_valid(operation["requestBody"], arguments)
    assert not is_valid(operation["requestBody"], SUM)
    call = http.post(SHELL, json=arguments).json()
    assert is_valid(operation["responses"]["200"], call)
    assert not is_valid(operation["responses"]["200"], call | {"result": 1})


def test_stopping_lets_a_stream_finish_and_refuses_new_calls(tmp_path):
    (tmp_path / "gate").mkdir()
    config = CONFIG + 'grants.run_shell.folders.gate = "gate"\n'
    with serving_http(tmp_path, config) as rt, http_client(rt.url, rt.token) as http:
        command = {"command": "echo a; until [ -e /data/gate/open ]; do sleep .05; done; echo b"}
        with http.stream("POST", SHELL, json=command, headers=EVENTS) as sent:
            stream = events(sent)
            next(stream), next(stream)
            rt.process.terminate()
            eventually(lambda: http.get("/healthz").status_code == 503)
            assert problem(response := http.post(CALCULATE, json=SUM))[0] == 503
            assert response.headers["Connection"] == "close"
            (tmp_path / "gate/open").touch()
            assert [data.get("outcome") for _, data in stream] == [None, "OK"]
        assert rt.process.wait(60) == 0
