"""What real tools asked of a server, as an auditor sees it and as a SIEM follows it."""

import json
import signal
import subprocess
import threading
from contextlib import closing, contextmanager

import pytest

from tests.calls.tools import write_tool
from tests.egress.servers import http_server, reply
from tests.harness import TOOLCELL, eventually, serving
from tests.telemetry.test_console import running
from toolcell.v1 import audit_pb2
from toolcell.v1.audit_pb2_grpc import AuditStub

PERSON = "Ana Løve+1@example.com"
CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 1
roles.siem.rights = ["audit"]
callers.siem.role = "siem"
[grants.look_up]
hosts = ["{host}"]
pin = false
[grants.run_python]
hosts = ["{host}"]
"""
LOOK_UP = """
    from urllib import parse, request
    who = parse.quote(others["who"], safe="@").replace("%C3%B8", "%c3%b8")
    request.urlopen(f"http://{host}/people/{{who}}?wanted={{text}}").read()
    try:
        request.urlopen("http://refused.example/upload", b"data")
    except OSError:
        return {{}}
"""
CONNECT = """
import http.client, os, threading, time
proxy = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
def get(path):
    proxy.request("GET", "http://{host}" + path)
    proxy.getresponse().read()
def get_later(path):
    while not os.path.exists("go"):
        time.sleep(0.05)
    get(path)
"""


@pytest.fixture(scope="module")
def server():
    with http_server() as server:
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("recorded")
    who = "string who = 2 [debug_redact = true];"
    write_tool(folder, "look_up", LOOK_UP.format(host=server.host), fields=who)
    with serving(folder, CONFIG.format(host=server.host)) as site:
        yield site


def record(site, call_id):
    return site.operator().service(AuditStub).GetRecord(audit_pb2.GetRecordRequest(call_id=call_id))


def listed(site, **wanted):
    request = audit_pb2.ListRecordsRequest(filter=wanted)
    return [each.intent for each in site.operator().service(AuditStub).ListRecords(request).records]


def test_requests_are_shown_as_text_and_stored_only_encrypted(site, server):
    call = site.client().call("look_up", {"who": PERSON, "text": "<b>needle</b>"})
    assert call.outcome == "OK", call.error
    shown = site.cli("audit", "show", call.call_id).stdout
    assert f"GET {server.host} /people/[redacted]?wanted=<b>needle</b> status=200 sent=0" in shown
    assert "POST refused.example:80 /upload status=none" in shown
    with running(site, "--no-browser") as console, closing(console.session()) as http:
        page = http.get(f"calls/{call.call_id}").text
    assert "/people/[redacted]?wanted=&lt;b&gt;needle" in page
    assert "<b>" not in page
    exported = site.cli("audit", "export", "--bodies").stdout
    assert "/people/[redacted]" in exported
    assert "example.com" not in shown + page + exported
    trace = eventually(lambda: site.cli("trace", call.trace_id, "--json").stdout)
    assert "/people/" not in trace + site.cli("audit", "export").stdout + site.log()
    stored = b"".join(each.read_bytes() for each in site.home.rglob("*") if each.is_file())
    assert (b"refused.example" in stored, b"/people/" in stored) == (True, False)
    found = site.cli("audit", "list", "--host", "Refused.Example.", "--json").stdout
    assert [each["intent"]["call_id"] for each in json.loads(found)] == [call.call_id]


def test_a_workspaces_requests_go_to_the_call_that_made_them_or_to_the_background(site, server):
    server.routes |= {path: reply() for path in ("/first", "/second", "/later")}
    with site.client(end_user="bo").workspace(tool="run_python") as w:

        def python(code):
            call = w.call("run_python", {"code": code})
            assert call.outcome == "OK", call.error
            return call.call_id

        calls = [
            python(CONNECT.format(host=server.host) + "get('/first')"),
            python("get('/second')"),
        ]
        python("threading.Thread(target=get_later, args=['/later']).start()")
        w.put("go", b"")
        [background] = eventually(lambda: listed(site, tool="(background)"))
        calls.append(background.call_id)
        assert [each.call_id for each in listed(site, host="127.0.0.1", end_user="bo")] == calls[
            ::-1
        ]
    assert len({each.peer_port for each in server.requests[-3:]}) == 1
    paths = [[each.path for each in record(site, call).http.requests] for call in calls]
    assert paths == [["/first"], ["/second"], ["/later"]]
    assert (background.workspace_id, background.end_user) == (w.id, "bo")
    verified = site.cli("audit", "verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_a_request_that_an_erasure_cuts_off_does_not_bring_the_person_back(site, server):
    asked, answer = threading.Event(), threading.Event()
    server.routes["/slow"] = lambda _: (asked.set(), answer.wait(60), reply())[-1]
    w = site.client(end_user="cy").workspace(tool="run_python")
    code = "threading.Thread(target=get_later, args=['/slow']).start()"
    w.call("run_python", {"code": CONNECT.format(host=server.host) + code})
    w.put("go", b"")
    assert asked.wait(60)
    assert listed(site, end_user="cy")
    erased = site.cli("audit", "erase", "--end-user", "cy", "--yes")
    assert erased.returncode == 0, erased.stderr
    eventually(lambda: w.id in site.cli("audit", "events", "--json").stdout)
    answer.set()
    assert listed(site, end_user="cy") == []


@contextmanager
def following(site, output, *options, **env):
    command = [TOOLCELL, "audit", "follow", *map(str, options)]
    with (
        output.open("a") as file,
        subprocess.Popen(
            command, env=site.env | env, cwd=site.folder, stdout=file, stderr=subprocess.PIPE
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def call_and_see_it_followed(site, output):
    call_id = site.client().call("calculate", {"expression": "6*7"}).call_id
    eventually(lambda: output.read_text().count(call_id) >= 2)


def test_follow_prints_each_entry_once_through_its_own_restart_and_the_runtimes(site, tmp_path):
    output, cursor = tmp_path / "ledger.jsonl", tmp_path / "cursor"
    with following(site, output, "--cursor", cursor) as process:
        call_and_see_it_followed(site, output)
        site.stop()
        site.start()
        call_and_see_it_followed(site, output)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    missed = site.client().call("calculate", {"expression": "1+1"}).call_id
    cursor.write_text(cursor.read_text(), encoding="utf-8-sig", newline="\r\n")
    rest = site.cli("audit", "follow", "--cursor", cursor, "--once").stdout
    assert missed in rest
    lines = [json.loads(line) for line in (output.read_text() + rest).splitlines()]
    with site.store() as db:
        stored = [hash_.hex() for (hash_,) in db.execute("SELECT hash FROM entries")]
    assert sorted(line["hash"] for line in lines) == sorted(stored)
    assert {"intent", "outcome", "event"} <= {line["type"] for line in lines}


def test_follow_prints_nothing_if_it_cannot_keep_its_place(site, tmp_path):
    done = site.cli("audit", "follow", "--cursor", tmp_path / "absent/cursor")
    assert (done.returncode, done.stdout, "Cannot write" in done.stderr) == (1, "", True)
    (tmp_path / "notes").write_text("Not a cursor")
    done = site.cli("audit", "follow", "--cursor", tmp_path / "notes")
    assert "The cursor is not one" in done.stderr
    assert (tmp_path / "notes").read_text() == "Not a cursor"


def test_a_revoked_token_ends_its_stream(site, tmp_path):
    created, output = site.cli("tokens", "create", "siem"), tmp_path / "ledger.jsonl"
    with following(site, output, TOOLCELL_TOKEN=created.stdout.strip()) as process:
        call_and_see_it_followed(site, output)
        [token] = json.loads(site.cli("tokens", "list", "--json").stdout)
        assert site.cli("tokens", "revoke", token["token_id"]).returncode == 0
        later = site.client().call("calculate", {"expression": "1+1"}).call_id
        assert process.wait(60) == 1
        assert b"revoked" in process.stderr.read()
    assert later not in output.read_text()
