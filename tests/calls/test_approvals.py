import base64
import json
import pty
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actions import admin, new_token, refusal, token_for
from tests.harness import eventually, serving
from tests.policy.shop import receiver, write_shop
from toolcell.v1 import admin_pb2
from toolcell.v1 import approvals_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub

CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 2
approvals.webhook_env = "HOOK"
approvals.expire_seconds = 3600
upstreams.bank = {{ url = "{bank}", methods = ["POST"] }}

[roles]
agent.tools = ["refund", "wire"]
any.rights = ["approve"]
admins.rights = ["approve", "operate"]
refunds = {{ rights = ["approve"], tools = ["refund"] }}

[callers]
helpdesk.role = "agent"
maria.role = "any"
omar.role = "refunds"
sam.role = "admins"

[grants.wire]
upstreams = ["bank"]
environment.BANK = "TOOLCELL_UPSTREAM_BANK"
pin = false

[[rules]]
name = "review"
tools = ["refund"]
when = "args.amount > 50"
effect = "require_approval"

[[rules]]
name = "the-rest"
effect = "allow"
"""
CARD = "4111-1111-1111-1111"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("approvals")
    write_shop(folder)
    with receiver() as bank, receiver() as hook:
        text = CONFIG.format(bank=bank.url)
        with serving(folder, text, env={"HOOK": f"{hook.url}/s3cret-path"}) as rt:
            rt.text, rt.bank, rt.hook = text, bank, hook
            rt.tokens = {name: token_for(rt, name) for name in ("helpdesk", "maria", "omar", "sam")}
            yield rt


@pytest.fixture
def agent(rt):
    """With a new token, since a test that removes the caller revokes the last."""
    rt.tokens["helpdesk"] = token_for(rt, "helpdesk")
    return rt.client(token=rt.tokens["helpdesk"])


def approver(rt, name="maria"):
    return rt.client(token=rt.tokens[name]).service(ApprovalsStub)


def pending(client, tool="wire", files=None, **arguments):
    call = client.call(tool, arguments, files=files)
    assert (call.outcome, call.sandbox_id) == ("PENDING_APPROVAL", "")
    return call.call_id


def approve(stub, call_id):
    return stub.ApproveCall(api.ApproveCallRequest(call_id=call_id))


def waiting(stub):
    return [call.call_id for call in stub.ListApprovals(api.ListApprovalsRequest()).calls]


def runs(rt, amount):
    return rt.bank.posts.count({"amount": amount})


@pytest.fixture
def reconfigure(rt):
    """Edit toolcell.toml for one test. A caller that comes and goes shows when it is in force."""

    def in_force():
        request = admin_pb2.ExplainCallRequest(tool="calculate", caller="marker")
        return refusal(lambda: admin(rt).ExplainCall(request)) is None

    def edit(old, new):
        assert old in rt.text
        rt.configure(rt.text.replace(old, new) + '[callers.marker]\nrole = "agent"')
        eventually(in_force)

    yield edit
    rt.configure(rt.text)
    eventually(lambda: not in_force())


def test_an_approver_sees_the_exact_arguments_and_files_and_the_call_runs_with_them(rt, agent):
    arguments = {"amount": 70.5, "note": "fine\x1b[2K\nreally", "card": CARD}
    call_id = pending(agent, "refund", {"memo.txt": b"see\rattached"}, **arguments)
    shown = json.loads(rt.cli("approvals", "show", call_id, "--json").stdout)
    assert (shown["arguments"], shown["rule"]) == (arguments, "review")
    assert base64.b64decode(shown["files"][0]["base64"]) == b"see\rattached"
    assert "  | fine<U+001B>[2K\n  | really\n" in rt.cli("approvals", "list").stdout

    as_maria = {"TOOLCELL_TOKEN": rt.tokens["maria"]}
    done = rt.cli("approvals", "approve", call_id, "--comment", "checked", env=as_maria, input="")
    assert done.returncode == 0, done.stderr
    assert agent.wait_call(call_id).result == {"text": "paid 70.5 see\nattached"}
    record = rt.cli("audit", "show", call_id, "--json").stdout
    assert "maria" in record and "checked" in record
    kept = b"".join(path.read_bytes() for path in rt.folder.rglob("*") if path.is_file())
    assert CARD.encode() not in kept + record.encode()


def test_a_call_that_no_rule_holds_runs_but_an_allow_rule_waives_no_approval(agent, reconfigure):
    assert agent.call("refund", {"amount": 50}).outcome == "OK"
    pending(agent, "wire", amount=1)
    reconfigure("pin = false", "pin = false\nrequires_approval = false")
    assert agent.call("wire", {"amount": 1}).outcome == "OK"


def test_racing_approvals_on_two_replicas_run_the_call_once(rt, agent, tmp_path):
    other = rt.text.replace('"shop"', f'"{rt.folder}/shop"')
    other += f'[store]\nurl = "sqlite:///{rt.home}/toolcell.db"'
    with serving(tmp_path, other, env={"HOOK": rt.hook.url}) as replica:
        stubs = [
            site.client(token=rt.tokens["maria"]).service(ApprovalsStub)
            for site in (rt, rt, replica, replica)
        ]
        for amount in (101, 102, 103):
            call_id, start = pending(agent, amount=amount), threading.Barrier(len(stubs))

            def race(stub, call_id=call_id, start=start):
                start.wait()
                return refusal(lambda: approve(stub, call_id))

            with ThreadPoolExecutor(len(stubs)) as threads:
                answers = list(threads.map(race, stubs))
            assert answers.count(None) == 1 and answers.count("NOT_PENDING") == 3
            assert agent.wait_call(call_id).outcome == "OK"

        newcomer = rt.client(token=token_for(rt, "helpdesk"))
        call_id = pending(newcomer, amount=104)
        approve(stubs[-1], call_id)
        assert agent.wait_call(call_id).outcome == "OK"

        admin(rt).Disable(admin_pb2.DisableRequest(subject={"caller": "omar"}))
        far = replica.client(token=rt.tokens["omar"]).service(ApprovalsStub)
        assert eventually(lambda: refusal(lambda: waiting(far))) == "CALLER_DISABLED"
        admin(rt).Enable(admin_pb2.EnableRequest(subject={"caller": "omar"}))
    assert [runs(rt, amount) for amount in (101, 102, 103)] == [1, 1, 1]


def test_a_denied_call_tells_the_model_why_and_can_never_run(rt, agent):
    call_id = pending(agent, amount=201)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(agent.wait_call, call_id)
        assert rt.cli("approvals", "deny", call_id, "--comment", "Wrong bank.").returncode == 0
        assert waiter.result().outcome == "DENIED" and "Wrong bank." in waiter.result().error
    assert refusal(lambda: approve(approver(rt), call_id)) == "NOT_PENDING"
    assert runs(rt, 201) == 0


@pytest.mark.parametrize(("answer", "outcome"), [("n", "PENDING_APPROVAL"), ("y", "OK")])
def test_on_a_terminal_approve_shows_the_call_and_asks(rt, agent, answer, outcome):
    call_id = pending(agent, files={"memo.txt": b"read me"}, amount=251)
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as keys, open(terminal) as stdin:
        print(answer, file=keys, flush=True)
        shown = rt.cli("approvals", "approve", call_id, stdin=stdin).stdout
    assert "  | 251" in shown and "  | read me" in shown
    assert agent.get_call(call_id).outcome == outcome


def test_no_agent_approves_and_nobody_approves_their_own_call(rt):
    call_id = pending(rt.client(token=rt.tokens["helpdesk"], end_user="Maria"), amount=301)
    for token in (None, rt.tokens["helpdesk"]):
        stub = rt.client(token=token).service(ApprovalsStub)
        assert refusal(lambda stub=stub: approve(stub, call_id)) == "MISSING_RIGHT"
    assert refusal(lambda: approve(approver(rt), call_id)) == "OWN_CALL"
    assert not approve(rt.operator().service(ApprovalsStub), call_id).error
    eventually(lambda: runs(rt, 301))


def test_whoever_created_a_calls_token_cannot_approve_it(rt, agent):
    request = admin_pb2.CreateTokenRequest(caller="helpdesk")
    made = rt.client(token=rt.tokens["sam"]).service(AdminStub).CreateToken(request)
    own, other = pending(rt.client(token=made.secret), amount=311), pending(agent, amount=312)
    assert refusal(lambda: approve(approver(rt, "sam"), own)) == "OWN_CALL"
    assert not approve(approver(rt, "sam"), other).error
    assert not approve(approver(rt), own).error


def test_an_approver_has_only_the_calls_of_the_roles_tools(rt, agent):
    wire, refund = pending(agent, amount=401), pending(agent, "refund", amount=402)
    omar = approver(rt, "omar")
    assert {wire, refund} & set(waiting(omar)) == {refund}
    assert refusal(lambda: approve(omar, wire)) == "CALL_NOT_FOUND"
    assert not approve(omar, refund).error


def test_waiting_calls_come_in_pages_that_large_arguments_shorten(rt, agent):
    made = [pending(agent, amount=1, note="x" * 1_500_000) for _ in range(3)]
    request, pages = api.ListApprovalsRequest(), []
    while not pages or request.page_token:
        pages.append(approver(rt).ListApprovals(request))
        request.page_token = pages[-1].next_page_token
    assert [call.call_id for page in pages for call in page.calls][-3:] == made
    assert len(pages) == 2
    assert {agent.cancel_call(call_id).outcome for call_id in made} == {"CANCELLED"}
    assert not set(made) & set(waiting(approver(rt)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('agent.tools = ["refund", "wire"]', 'agent.tools = ["refund"]'),
        ('effect = "allow"', 'effect = "deny"'),
        ("pin = false", "pin = false\nenvironment.MODE = 'live'"),
    ],
    ids=["role", "rule", "grant"],
)
def test_approving_denies_a_call_that_can_no_longer_run(rt, agent, reconfigure, old, new):
    call_id = pending(agent, amount=501)
    reconfigure(old, new)
    assert call_id in waiting(approver(rt))
    approve(approver(rt), call_id)
    eventually(lambda: call_id not in waiting(approver(rt)))
    assert "DENIED" in rt.cli("audit", "show", call_id).stdout
    assert runs(rt, 501) == 0


def test_a_revoked_tokens_waiting_call_never_runs(rt, agent):
    secret, _, revoke = new_token(rt, "helpdesk")
    theirs, ours = pending(rt.client(token=secret), amount=502), pending(agent, amount=503)
    revoke()
    ended = agent.wait_call(theirs, timeout=20)
    assert ended.outcome == "DENIED" and "revoked" in ended.error
    assert refusal(lambda: approve(approver(rt), theirs)) == "NOT_PENDING"
    approve(approver(rt), ours)
    assert agent.wait_call(ours).outcome == "OK"
    assert (runs(rt, 502), runs(rt, 503)) == (0, 1)


def test_a_call_that_nobody_decides_expires(rt, agent, reconfigure):
    patient = pending(agent, amount=601)
    reconfigure("expire_seconds = 3600", "expire_seconds = 0.2")
    call_id = agent.call("wire", {"amount": 602}).call_id
    call = agent.wait_call(call_id, timeout=20)
    assert call.outcome == "DENIED" and "expired" in call.error
    assert refusal(lambda: approve(approver(rt), call_id)) == "NOT_PENDING"
    assert patient in waiting(approver(rt))


def test_the_webhook_holds_no_argument_and_no_call_waits_for_it(rt, agent):
    def announced(call_id):
        return [post for post in rt.hook.posts if post["call_id"] == call_id]

    earlier = pending(agent, amount=700)
    eventually(lambda: announced(earlier))
    rt.hook.answering.clear()
    first = pending(agent, amount=701, note="private note", card=CARD)
    eventually(lambda: announced(first))
    second = pending(agent, amount=702)
    rt.hook.statuses.append(503)
    rt.hook.answering.set()
    eventually(lambda: announced(second))
    assert len(announced(first)) >= 2
    assert (announced(first)[0]["tool"], announced(first)[0]["caller"]) == ("wire", "helpdesk")
    assert not any(text in json.dumps(rt.hook.posts) for text in (CARD, "private note"))
    assert "s3cret-path" not in rt.log()


def test_a_waiting_call_survives_a_crash_and_is_approved_with_no_runtime_serving(rt, agent):
    call_id = pending(agent, files={"memo.txt": b"kept"}, amount=801)
    rt.stop(signal.SIGKILL)
    assert "outcome is OK" in rt.cli("approvals", "approve", call_id, input="").stdout
    rt.start()
    call = rt.client(token=rt.tokens["helpdesk"]).wait_call(call_id)
    assert call.result == {"text": "paid 801 kept"} and runs(rt, 801) == 1
