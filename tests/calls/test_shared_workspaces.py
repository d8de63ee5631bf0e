"""Several tools in one workspace, its files, its connections, and finding it again."""

import asyncio
import errno
import http.server
import json
import os
import random
import threading

import pytest

import toolcell
from tests.calls.tools import write_tool
from tests.harness import eventually, serving
from toolcell.v1 import audit_pb2, audit_pb2_grpc

SECRET = "correct-horse-battery-staple"
CONFIG = """
tool_folders = ["tools"]
[sandbox]
warm = 2
[secrets.key]
file = "key"
[grants.holder]
pin = false
secrets = ["key"]
[grants.run_python]
hosts = ["127.0.0.1:{port}"]
networks = ["127.0.0.1/32"]
[grants.run_shell]
{shell}
[[rules]]
name = "no-rm"
tools = ["run_shell"]
when = "args.command.startsWith('rm ')"
effect = "deny"
[[rules]]
name = "keep-notes"
tools = ["workspace_remove"]
when = "'notes' in args.paths"
effect = "deny"
"""
SAME_GRANT = 'hosts = ["127.0.0.1:{port}"]\nnetworks = ["127.0.0.1/32"]'
HOLDER = """
    key = current_call().secrets["key"]
    open("leak", "w").write(key)
    __import__("os").symlink("/etc", "out")
    print(key * int(text))
    return {}
"""


@pytest.fixture(scope="module")
def port():
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def config(port, shell=SAME_GRANT, more=""):
    return CONFIG.format(port=port, shell=shell.format(port=port)) + more


@pytest.fixture(scope="module")
def site(tmp_path_factory, port):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "key").write_text(SECRET)
    write_tool(folder, "holder", HOLDER)
    with serving(folder, config(port)) as runtime:
        yield runtime


@pytest.fixture
def w(site):
    with site.client().workspace() as opened:
        yield opened


def python(w, code, **options):
    return w.call("run_python", {"code": code}, **options)


def shell(w, command, **options):
    return w.call("run_shell", {"command": command}, **options)


def test_python_and_the_shell_share_files_each_under_its_own_rules(w):
    python(w, "open('notes', 'w').write('hi')")
    assert shell(w, "cat notes").stdout == b"hi"
    assert shell(w, "rm notes").outcome == "DENIED"
    with pytest.raises(toolcell.WorkspaceError, match="DENIED"):
        w.remove("notes")
    assert python(w, "import os; os.remove('notes')").removed_paths == ["notes"]


def test_files_are_put_got_listed_and_removed_as_recorded_calls(site, w):
    files = {f"src/{n % 7}/{n}.txt": b"%d" % n for n in range(1500)} | {"é empty": b""}
    w.put_many(files, links={"latest": "src/0/0.txt"})
    w.put("run.sh", b"#!/bin/sh\ncat latest", executable=True)
    ran = shell(w, "./run.sh")
    assert (ran.stdout, ran.files, ran.links) == (b"0", {}, {})
    assert w.get_many(files) == files
    entries = {each.path: each for each in w.list()}
    assert (entries["run.sh"].mode, entries["latest"].target) == (0o755, "src/0/0.txt")
    assert entries["src/1/1499.txt"].size == 4
    w.remove("src", recursive=True)
    assert [each.path for each in w.list()] == ["latest", "run.sh", "é empty"]
    assert shell(w, "true").removed_paths == []
    with site.store() as store:
        tools = {tool for (tool,) in store.execute("SELECT tool FROM calls")}
    assert {"workspace_put", "workspace_get", "workspace_list", "workspace_remove"} <= tools
    assert not [tool for tool in site.client().list_tools() if "workspace" in tool.name]


def test_local_files_go_into_new_and_old_folders_and_nothing_is_left_waiting(w, tmp_path):
    script, large = tmp_path / "script", tmp_path / "large"
    script.write_bytes(b"#!/bin/sh\necho hi")
    script.chmod(0o700)
    large.write_bytes(b"x" * 100_000)
    shell(w, "mkdir old; echo kept > old/kept; ln -s later/on ahead; ln -s far/away old/link")
    names = ["new/deep/er/a", "new/b", "old/c", "ahead/d", "old/link"]
    w.put_many(dict.fromkeys(names, script) | {"new/large": large})
    with pytest.raises(PermissionError):
        w.put("/tmp/.toolcell/new/a", b"")
    ran = shell(w, "ls -A /tmp/.toolcell/incoming")
    assert (ran.exit_code, ran.stdout, ran.files) == (0, b"", {})
    found = {each.path: (each.mode, each.size) for each in w.list() if each.kind == "file"}
    scripts = ["new/deep/er/a", "new/b", "old/c", "later/on/d", "old/far/away"]
    plain = {"new/large": (0o644, 100_000), "old/kept": (0o644, 5)}
    assert found == dict.fromkeys(scripts, (0o755, 17)) | plain


async def test_a_large_file_moves_while_a_command_runs(site):
    data = random.Random(0).randbytes(20 * 2**20)
    async with site.async_client() as client, client.workspace("run_shell") as w:
        command = "until [ -e /tmp/in ]; do sleep .05; done; wc -c < /tmp/in"
        waiting = asyncio.create_task(shell(w, command))
        await w.put("/tmp/in", data)
        assert await w.get("../in") == data
        assert (await waiting).stdout == b"20971520\n"


def test_a_failed_file_operation_raises_what_the_system_would(site, w):
    shell(w, "mkdir d; touch d/f locked; chmod 0 locked; mkfifo pipe")
    for action, number in [
        (lambda: w.get("missing"), errno.ENOENT),
        (lambda: w.get("d"), errno.EISDIR),
        (lambda: w.get("locked"), errno.EACCES),
        (lambda: w.get("pipe"), errno.EINVAL),
        (lambda: w.get("/proc/self/environ"), errno.EACCES),
        (lambda: w.put("d", b""), errno.EISDIR),
        (lambda: w.put("d/f/g", b""), errno.ENOTDIR),
        (lambda: w.put("locked", b""), errno.EACCES),
        (lambda: w.put("/tmp/.toolcell/tool/run_python.py", b""), errno.EACCES),
        (lambda: w.list("d/f"), errno.ENOTDIR),
        (lambda: w.remove("d"), errno.ENOTEMPTY),
        (lambda: w.remove("..", recursive=True), errno.EINVAL),
    ]:
        with pytest.raises(OSError, match="'/") as raised:
            action()
        assert raised.value.errno == number
    assert w.get("d/f") == b""
    assert "only in a workspace" in site.client().call("workspace_list").error


def test_another_tools_workspace_shows_only_its_work_folder_and_no_secret(site):
    with site.client().workspace("holder") as w:
        call = w.call("holder", {"text": "1000"}, output_bytes=2001)
        assert call.notes
        assert not any(SECRET[n : n + 5].encode() in call.stdout for n in range(len(SECRET) - 4))
        assert SECRET.encode() not in w.get("leak")
        for path in ("/etc/passwd", "out/passwd"):
            with pytest.raises(PermissionError, match="outside the work folder"):
                w.get(path)
        assert "cannot run in it" in shell(w, "true").error


def test_a_connection_outside_any_call_is_recorded_against_the_workspace(site, w, port):
    fetch = f"import urllib.request as u; print(u.urlopen('http://127.0.0.1:{port}').status)"
    [during] = python(w, fetch).connections
    assert (during.allowed, during.end_unix_nano > 0) == (True, True)
    wait = "until [ -e go ]; do sleep .05; done"
    assert not shell(w, f'({wait}; python3 -c "{fetch}" > got) &').connections
    w.put("go", b"")
    audit = site.operator().service(audit_pb2_grpc.AuditStub)

    def recorded():
        entries = audit.ListEvents(audit_pb2.ListEventsRequest()).entries
        return [e.event for e in entries if e.event.kind == "workspace.connections"]

    [event] = eventually(recorded)
    details = json.loads(event.details_json)
    assert (details["workspace_id"], details["connections"][0]["port"]) == (w.id, port)
    eventually(lambda: w.get("got") == b"204\n")


def test_a_caller_lists_and_closes_its_own_and_an_operator_anyones(site):
    ana, bo = site.client(end_user="ana"), site.client(end_user="bo")
    theirs = ana.workspace()
    assert [each.workspace_id for each in ana.list_workspaces()] == [theirs.id]
    assert bo.list_workspaces() == []
    with pytest.raises(toolcell.WorkspaceError):
        bo.workspace(id=theirs.id).list()
    with pytest.raises(toolcell.RpcError, match="right to operate"):
        bo.list_workspaces(all=True)
    assert theirs.id in site.cli("workspace", "list", "--all").stdout
    assert site.cli("workspace", "close", "--operator", theirs.id).returncode == 0
    assert "an operator closed it" in python(theirs, "1").error


def test_the_command_line_carries_folders_modes_and_links(site, w):
    project = site.folder / "project"
    project.mkdir()
    (project / "run.sh").write_text("#!/bin/sh\necho true > b.sh; chmod +x b.sh; ln -s b.sh new")
    (project / "run.sh").chmod(0o755)
    (project / "start").symlink_to("run.sh")
    assert site.cli("workspace", "put", w.id, "project").returncode == 0
    assert shell(w, "cd project; ./start").executable == {"project/b.sh"}
    got = site.cli("workspace", "get", w.id, "project", "project/b.sh", "--save", "out")
    assert "Link project/new -> b.sh" in got.stderr
    assert sorted(os.listdir(site.folder / "out/project")) == ["b.sh", "run.sh"]
    assert os.access(site.folder / "out/b.sh", os.X_OK)
    arguments = '{"command": "./run.sh"}', "--file", "project/run.sh", "--save", "fresh"
    assert "Link new -> b.sh" in site.cli("call", "run_shell", *arguments).stderr
    assert os.access(site.folder / "fresh/b.sh", os.X_OK)


def test_disabling_a_tool_stops_its_processes_and_keeps_the_files(site, w):
    shell(w, "sleep 60 & echo $! > pid")
    assert site.cli("disable", "tool", "run_shell").returncode == 0
    try:
        call = python(w, "import os; print(os.path.exists('/proc/' + open('pid').read().strip()))")
        assert (call.stdout, "operator" in call.notes[0]) == (b"False\n", True)
    finally:
        site.cli("enable", "tool", "run_shell")


def test_another_grant_is_refused_and_used_up_cpu_time_leaves_the_files(site, port):
    site.configure(config(port, shell="", more="[workspaces]\ncpu_seconds = 0.5\n"))
    client = site.client()
    eventually(lambda: not next(t for t in client.list_tools() if t.name == "run_shell").open_world)
    with client.workspace() as w:
        assert "granted other hosts" in shell(w, "true").error
        w.put("kept", b"1")
        assert python(w, "while True: pass").limit == "workspaces.cpu_seconds"
        assert python(w, "1").limit == "workspaces.cpu_seconds"
        assert w.get("kept") == b"1"


def test_its_files_take_the_right_to_call_the_tool_that_it_was_opened_for(site, port):
    role = '[callers.local]\nrole = "one"\n[roles.one]\nrights = ["call"]\ntools = ["{}"]\n'
    client = site.client()

    def allow_only(tool):
        site.configure(config(port, more=role.format(tool)))
        eventually(lambda: [each.name for each in client.list_tools()] == [tool])

    allow_only("run_python")
    with client.workspace() as w:
        w.put("f", b"1")
        allow_only("calculate")
        with pytest.raises(toolcell.WorkspaceError, match="take the right to call"):
            w.put("f", b"2")
        allow_only("run_python")
        assert w.get("f") == b"1"
