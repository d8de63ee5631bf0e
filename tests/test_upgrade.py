"""An upgrade from release 0.1.0, which really runs, by the steps of CHANGELOG.md and no others."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.actions import approve, refusal
from tests.harness import Site, eventually
from tests.installs import python_environment
from tests.postgres import postgres
from toolcell.v1 import conversations_pb2, conversations_pb2_grpc

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]
RELEASE = "9ce6612"
CARD = "4242-4242-4242-4242"
TURNS = [b"hello", b"\0\xff"]
PHOTO = bytes(range(256))

CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 0
roles.support.tools = ["pay", "run_shell"]
callers.helpdesk.role = "support"

[[rules]]
name = "large"
tools = ["pay"]
when = "args.amount > 100"
effect = "require_approval"

[store]
checkpoint_file = "checkpoints.jsonl"
{store}

[grants.pay]
hosts = ["localhost:{port}"]
"""
CONTRACT = """
syntax = "proto3";
package pay.v1;
import "toolcell/v1/tool.proto";
service Payments {{
  // Charges a card.
  rpc Pay(PayRequest) returns (PayResponse) {{
    option (toolcell.v1.tool) = {{ handler: "pay:run" needs: {{ hosts: ["localhost:{port}"] }} }};
  }}
}}
message PayRequest {{
  // The card's number.
  string card = 1 [(toolcell.v1.sensitive) = true];
  // In euros.
  int32 amount = 2;
}}
message PayResponse {{
  // What the bank said.
  string receipt = 1;
}}
"""
HANDLER = """
from urllib.request import urlopen
from toolcell_tool import local_port

def run(card: str, amount: int) -> dict:
    print("charging", card)
    url = f"http://127.0.0.1:{{local_port('localhost', {port})}}/{{amount}}"
    return {{"receipt": urlopen(url).read().decode()}}
"""
# Run by the release's own client. It prints the ids of its calls.
PROGRAM = f"""
import json, toolcell
from toolcell.v1 import conversations_pb2, conversations_pb2_grpc

calls = {{}}
for name in ("Maria", "bo"):
    client = toolcell.Client(end_user=name)
    paid = client.call("pay", {{"card": {CARD!r}, "amount": 7}}, request_id="once")
    copy, files = {{"command": "cp in.bin out.bin"}}, {{"in.bin": {PHOTO!r}}}
    copied = client.call("run_shell", copy, files=files, conversation_id="chat")
    assert paid.outcome == copied.outcome == "OK", (paid, copied)
    turns = conversations_pb2.AppendConversationRequest(conversation_id="chat", entries={TURNS!r})
    client.service(conversations_pb2_grpc.ConversationsStub).AppendConversation(turns)
    calls[name] = [paid.call_id, copied.call_id]
waiting = client.call("pay", {{"card": {CARD!r}, "amount": 500}}, request_id="large")
assert waiting.outcome == "PENDING_APPROVAL", waiting
print(json.dumps(calls | {{"waiting": waiting.call_id}}))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The `bin` folder of the release, installed from this repository's history."""
    folder = tmp_path_factory.mktemp("release")
    files = subprocess.check_output(["git", "archive", "--prefix=source/", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
    locked = ["--constraint", folder / "source/requirements.lock"]
    return python_environment(folder / "venv", *locked, f"{folder}/source[postgres]").parent


@pytest.fixture
def bank():
    """A server that lists the amounts that it was asked to charge."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.charged.append(int(self.path[1:]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"paid")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.charged = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, tmp_path, bank):
    with ExitStack() as stack:
        store, port = "", bank.server_port
        if request.param == "postgres":
            store = f'url = "{stack.enter_context(postgres()).url()}"\nkeys = "keys"'
        site = Site(tmp_path, None)
        shutil.rmtree(site.home)  # So that it holds only what the release puts there.
        site.configure(CONFIG.format(store=store, port=port))
        site.on_sqlite = not store
        (tool := tmp_path / "tools/pay").mkdir(parents=True)
        (tool / "pay.proto").write_text(CONTRACT.format(port=port))
        (tool / "pay.py").write_text(HANDLER.format(port=port))
        yield site
        if site.process and site.process.poll() is None:
            site.stop()


def run(site, *arguments, **options):
    done = site.cli(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def use_the_release(site, release):
    """Leaves it stopped. Returns a token and the calls' ids."""
    site.command = release / "toolcell"
    run(site, "trust", input="y\n")
    if not site.on_sqlite:
        run(site, "audit", "keygen", "keys")
    run(site, "accept", "pay", "--yes")
    site.start()
    token = run(site, "tokens", "create", "helpdesk").strip()
    env = site.env | {"TOOLCELL_TOKEN": token}
    calls = subprocess.check_output([release / "python", "-I", "-c", PROGRAM], env=env)
    run(site, "audit", "export", "--bodies", "-o", "export.jsonl")
    shutil.copy(site.folder / "checkpoints.jsonl", site.folder / "exported-checkpoints.jsonl")
    return token, json.loads(calls)


def upgrade(site):
    """The changelog's steps that apply to this site, by their numbers."""
    old, new = site.command, Path(sys.executable).with_name("toolcell")
    site.command = new
    run(site, "check")  # 1 and 2
    run(site, "build")  # 4
    site.command = old  # 5
    if site.on_sqlite:
        run(site, "audit", "backup", "backup")
    assert site.stop() == 0
    site.command = new
    site.start()
    assert "Migrating the store" in site.log()
    run(site, "status")  # 6


def listed(site, *filters):
    records = json.loads(run(site, "audit", "list", "--json", *filters))
    return {record["intent"]["call_id"] for record in records}


def usage(site):
    rows = json.loads(run(site, "usage", "--by", "end-user", "--json"))
    return {row["end_user"]: row["calls"] for row in rows}


def turns_of(client):
    request = conversations_pb2.ReadConversationRequest(conversation_id="chat")
    stub = client.service(conversations_pb2_grpc.ConversationsStub)
    return list(stub.ReadConversation(request).entries)


def pay_again(client):
    return client.call("pay", {"card": CARD, "amount": 7}, request_id="once")


def test_an_upgrade_by_the_changelog_keeps_everything(site, release, bank):
    token, calls = use_the_release(site, release)
    settings = site.config.read_text()
    upgrade(site)
    assert site.config.read_text() == settings
    maria, bo = (site.client(token=token, end_user=name) for name in ("Maria", "bo"))
    (paid, copied), waiting = calls["Maria"], calls["waiting"]
    verify = ["audit", "verify", "--checkpoints", "checkpoints.jsonl"]

    # All of it opens and verifies.
    assert "Intact" in run(site, *verify)
    older = ["--checkpoints", "exported-checkpoints.jsonl"]
    report = json.loads(run(site, "audit", "verify", "export.jsonl", *older, "--json"))
    assert report["problems"] == [] and report["signed"] == report["entries"] > 0
    if site.on_sqlite:
        assert "Intact" in run(site, "audit", "verify", "backup")
    assert maria.get_call(copied).files["out.bin"] == PHOTO
    assert refusal(lambda: bo.get_call(copied))
    assert "in.bin" in run(site, "audit", "show", copied)
    shown = run(site, "audit", "show", paid)
    assert "charging" in shown and "Maria" in shown and CARD not in shown
    assert turns_of(maria) == turns_of(bo) == TURNS

    # Nothing runs twice, and what waited runs once.
    assert pay_again(maria).call_id == paid and bank.charged == [7, 7]
    approve(site, waiting, wait=True)
    assert bo.get_call(waiting).result == {"receipt": "paid"} and bank.charged == [7, 7, 500]

    # What is new covers the old calls.
    assert listed(site, "--host", "localhost") == {paid, calls["bo"][0], waiting}
    assert listed(site, "--end-user", "maria") == {paid, copied}
    eventually(lambda: usage(site) == {"maria": 2, "bo": 3})
    charts = json.loads(run(site, "stats", "--json"))["tools"]
    assert {c["tool"]: c["period"]["calls"] for c in charts} == {"pay": "3", "run_shell": "2"}

    erased = run(site, "audit", "erase", "--end-user", "maria", "--yes")
    assert "before pseudonyms (2): their name" in erased and "still name them" in erased
    assert "Intact" in run(site, *verify)
    assert listed(site, "--end-user", "maria") == set()
    assert "charging" not in run(site, "audit", "show", paid)
    assert refusal(lambda: pay_again(maria)) == "REQUEST_ID_USED"
    assert refusal(lambda: turns_of(maria)) and turns_of(bo) == TURNS

    run(site, "audit", "archive", "--before", "0s", "-o", "archive.jsonl", "--yes")
    assert listed(site) == set()
    assert "Intact" in run(site, *verify, "--archive", "archive.jsonl")
    run(site, "audit", "show", calls["bo"][1], "--archive", "archive.jsonl", "--save", "archived")
    for file in ("sent/in.bin", "returned/out.bin"):
        assert (site.folder / "archived" / file).read_bytes() == PHOTO
    assert "charging" not in run(site, "audit", "show", paid, "--archive", "archive.jsonl")
    assert refusal(lambda: pay_again(bo)) == "REQUEST_ID_USED" and bank.charged == [7, 7, 500]
