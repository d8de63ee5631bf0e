"""Calls and approvals by callers with OIDC tokens, on a real runtime."""

import re
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from tests.actions import admin, approve, refusal, token_for, tool_names
from tests.harness import eventually
from tests.identity.company import approve_as, pod_token, record, waiting, who
from tests.identity.issuer import Key
from tests.server.http_site import http_client, problem
from toolcell import Client, RpcError
from toolcell.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    call_pb2,
    conversations_pb2,
    conversations_pb2_grpc,
    quotas_pb2,
    quotas_pb2_grpc,
)

SUM = {"expression": "6 * 7"}


@pytest.fixture
def person(rt, issuer):
    return lambda *args, **claims: rt.client(token=issuer.token(*args, **claims))


@contextmanager
def reconfigured(rt, old, new):
    def load(text):
        rt.configure(text)
        rt.status()  # This may join a look at the files that began before the change.
        assert not rt.status().config_problem

    before = rt.config.read_text()
    try:
        load(before.replace(old, new))
        yield
    finally:
        load(before)


def test_a_token_calls_over_grpc_and_http_as_one_caller(rt, issuer):
    many = [f"group-{number:030}" for number in range(280)]
    token = issuer.token("ben", *many, "staff")
    with Client(rt.tcp, token=token) as client, http_client(rt.url, token) as http:
        ids = [client.call("calculate", SUM).call_id]
        ids.append(http.post("/v1/tools/calculate", json=SUM).json()["call_id"])
    first, second = (record(rt, call_id) for call_id in ids)
    assert first.outcome.outcome == second.outcome.outcome == call_pb2.OUTCOME_OK
    assert re.fullmatch("oidc:[0-9a-f]{32}", first.intent.caller)
    assert (second.intent.caller, second.intent.end_user) == (
        first.intent.caller,
        "ben@example.com",
    )
    assert (first.intent.identity.issuer, first.intent.identity.groups) == (issuer.url, ["staff"])


def test_a_bad_token_is_refused_on_every_transport_and_never_becomes_local(rt, issuer):
    for token, status, reason in [
        (issuer.token("ben", "staff", iss="https://other.example.com"), 401, "WRONG_ISSUER"),
        (issuer.token("ben", "staff", aud="wiki"), 401, "WRONG_AUDIENCE"),
        (issuer.token("ben", "staff", exp=1), 401, "EXPIRED_CREDENTIAL"),
        (issuer.token("ben", "sales"), 403, "NO_ROLE"),
        ("a.b.c", 401, "BAD_CREDENTIAL"),
    ]:
        with Client(rt.tcp, token=token) as client, http_client(rt.url, token) as http:
            assert (
                refusal(client.list_tools) == refusal(rt.client(token=token).list_tools) == reason
            )
            assert problem(http.get("/v1/tools")) == (status, reason)
        assert token not in rt.log()
    assert refusal(rt.client(token=lambda: "").list_tools) == "BAD_CREDENTIAL"
    with pytest.raises(RpcError, match="send the ID token"):
        rt.client(token="opaque").list_tools()


def test_no_header_overrides_the_tokens_end_user(rt, issuer):
    token, service = issuer.token("ben", "staff"), token_for(rt, "helpdesk")
    for credentials in ({"token": token}, {"token": service, "acting_for": token}):
        client = rt.client(**credentials)
        assert refusal(client.for_end_user("cy@example.com").list_tools) == "END_USER_MISMATCH"
        assert who(client.for_end_user("BEN@example.com")).end_user == "ben@example.com"


@pytest.mark.parametrize("name", ["helpdesk", "operator", "local"])
def test_a_token_never_passes_for_a_configured_caller(rt, person, name):
    theirs = rt.client(token=token_for(rt, "helpdesk")).for_end_user(name).call("calculate", SUM)
    client = person(name, "interns", sub=name, email=name)
    assert who(client).caller.startswith("oidc:")
    assert tool_names(client) == {"calculate"}
    assert refusal(lambda: client.get_call(theirs.call_id)) == "CALL_NOT_FOUND"


def test_subjects_with_one_name_share_nothing_and_a_new_token_finds_its_own(person):
    first, again, other = (person("sam", "staff", sub=sub) for sub in ("Sam", "Sam", "sam"))
    call = first.call("calculate", SUM, request_id="one")
    assert again.call("calculate", SUM, request_id="one").call_id == call.call_id
    assert other.call("calculate", SUM, request_id="one").call_id != call.call_id
    assert refusal(lambda: other.get_call(call.call_id)) == "CALL_NOT_FOUND"

    with first.workspace() as workspace:
        workspace.put("note", b"mine")
        assert again.workspace(id=workspace.id).get("note") == b"mine"
        assert other.workspace(id=workspace.id).call("run_python", {"code": "1"}).workspace_ended

    stubs = [c.service(conversations_pb2_grpc.ConversationsStub) for c in (first, again, other)]
    turn = conversations_pb2.AppendConversationRequest(conversation_id="c", entries=[b"hi"])
    stubs[0].AppendConversation(turn)
    listing = conversations_pb2.ListConversationsRequest()
    assert [len(stub.ListConversations(listing).conversations) for stub in stubs] == [1, 1, 0]


def test_a_workload_acts_for_people_and_picks_up_its_renewed_token(
    rt, issuer, tmp_path, monkeypatch
):
    (file := tmp_path / "token").write_text(pod_token(issuer) + "\r\n", "utf-8-sig")
    monkeypatch.delenv("TOOLCELL_TOKEN", raising=False)
    monkeypatch.setenv("TOOLCELL_TOKEN_FILE", str(file))
    client = rt.client()
    intent = record(rt, client.for_end_user("cy").call("calculate", SUM).call_id).intent
    assert (intent.end_user, intent.identity.workload) == ("cy", "system:serviceaccount:shop:bot")
    assert client.call("calculate", {"expression": "13"}).outcome == "DENIED"
    shown = rt.cli("approvals", "show", waiting(client)).stdout
    assert "the workload system:serviceaccount:shop:bot," in shown
    file.write_text(pod_token(issuer, "other"))
    assert client.call("calculate", {"expression": "13"}).outcome == "OK"


def test_rules_and_rates_apply_to_each_person(person):
    unlucky = {"expression": "13"}
    assert person("wen", "staff").call("calculate", unlucky).outcome == "DENIED"
    assert person("wen", "interns").call("calculate", unlucky).outcome == "OK"
    assert person("cy", "trial").call("calculate", SUM).outcome == "OK"
    assert refusal(lambda: person("cy", "trial").call("calculate", SUM)) == "RATE_LIMITED"
    assert person("di", "trial").call("calculate", SUM).outcome == "OK"


def test_nobody_approves_a_call_made_by_or_for_them(rt, issuer, person):
    service = rt.client(token=token_for(rt, "helpdesk"))
    calls = [
        waiting(person("ana", "staff")),
        waiting(person("ana", "staff", email="before-renaming@example.com")),
        waiting(person("ana", "staff", sub="her-other-account")),
        waiting(rt.client(token=pod_token(issuer), acting_for=issuer.token("ana", "staff"))),
        waiting(rt.client(token=issuer.token("ana", "staff"), acting_for=pod_token(issuer))),
        *(waiting(service.for_end_user(name)) for name in ("Ana@Example.com", "ana", "id-of-ana")),
    ]
    for call_id in calls:
        for second_token in (person("ana", "security"), person("ana", "staff", aud="console")):
            assert refusal(lambda: approve_as(second_token, call_id)) == "OWN_CALL"  # noqa: B023
        assert refusal(lambda: approve_as(person("bo", "staff"), call_id)) == "MISSING_RIGHT"  # noqa: B023
        assert (
            approve_as(omar := person("omar", "security"), call_id).outcome == call_pb2.OUTCOME_OK
        )
        assert record(rt, call_id).approval.approver == f"omar@example.com ({who(omar).caller})"


def test_a_configured_approver_does_not_approve_what_they_asked_for_when_signed_in(rt, person):
    ana = rt.client(token=token_for(rt, "ana"))
    own, others = waiting(person("ana", "staff", email="Ana")), waiting(person("bo", "staff"))
    assert refusal(lambda: approve_as(ana, own)) == "OWN_CALL"
    assert approve_as(ana, others).outcome == call_pb2.OUTCOME_OK


def test_someone_who_signs_in_gets_no_token_with_which_to_approve_their_own_call(rt, person):
    sre = person("ben", "sre", aud="console").service(admin_pb2_grpc.AdminStub)
    for name in ("ana", "deploy"):
        create = admin_pb2.CreateTokenRequest(caller=name)
        rotate = admin_pb2.RotateTokenRequest(token_id=admin(rt).CreateToken(create).token.token_id)
        assert refusal(partial(sre.CreateToken, create)) == "SIGNED_IN_OPERATOR"
        assert refusal(partial(sre.RotateToken, rotate)) == "SIGNED_IN_OPERATOR"
    assert sre.CreateToken(admin_pb2.CreateTokenRequest(caller="helpdesk")).secret


def test_the_local_operator_cannot_act_in_the_name_of_someone_who_signs_in(rt, person, monkeypatch):
    call_id, omar = waiting(person("bo", "staff")), who(person("omar", "security")).caller
    for name in (omar, f"x) ({omar}"):
        monkeypatch.setattr("toolcell.endpoint.host_user", partial(str, name))
        assert refusal(lambda: approve_as(rt.operator(), call_id)) == "MALFORMED_REQUEST"
    monkeypatch.setattr("toolcell.endpoint.host_user", lambda: "omar")
    approve_as(rt.operator(), call_id)
    assert record(rt, call_id).approval.approver == "operator (omar)"


def test_a_workload_cannot_see_someones_quotas_by_naming_them(rt, issuer, person):
    def scopes(client):
        reply = client.service(quotas_pb2_grpc.QuotasStub).GetQuotas(quotas_pb2.GetQuotasRequest())
        return {row.scope for row in reply.rows}

    assert "end_user" in scopes(person("ben", "staff"))
    assert "end_user" not in scopes(rt.client(token=pod_token(issuer), end_user="ben@example.com"))


def test_a_workload_cannot_approve_in_a_persons_name(rt, issuer, person):
    call_id, token = waiting(person("bo", "staff")), issuer.token("bot", "robots", aud="pods")
    robot = rt.client(token=token).for_end_user("omar@example.com")
    assert approve_as(robot, call_id).outcome == call_pb2.OUTCOME_OK
    assert record(rt, call_id).approval.approver == who(robot).caller


def test_commands_show_what_a_token_or_a_group_gives(rt, issuer):
    shown = rt.cli("whoami", env={"TOOLCELL_TOKEN": issuer.token("wen", "staff")}).stdout
    assert shown.endswith("end user  wen@example.com\nrole      agent\nrights    call\n")
    asked = {"tool": "calculate", "arguments_json": '{"expression": "13"}'}

    def rule_for(group):
        request = admin_pb2.ExplainCallRequest(group=group, end_user="wen@example.com", **asked)
        return admin(rt).ExplainCall(request).decision.rule

    assert (rule_for("staff"), rule_for("interns")) == ("unlucky", "(role)")
    assert refusal(lambda: rule_for("security")) == "GROUP_NOT_FOUND"


def test_traces_name_the_person_and_are_found_by_a_calls_id(rt, person):
    call = (client := person("ivy", "staff")).call("calculate", SUM)
    assert f"ivy@example.com ({who(client).caller})" in rt.cli("trace", "--list").stdout
    for each in (call.call_id, call.trace_id):
        assert rt.cli("trace", each).stdout.startswith(f"Trace {call.trace_id}")


def test_a_paused_script_goes_on_after_a_restart_and_after_its_token_has_expired(
    rt, issuer, person
):
    code = """
import tools
tools.calculate(expression="1000")
try: tools.calculate(expression="13")
except tools.CallError as error: print(error.outcome)
"""
    for seconds in (2, 10, 60):  # On a busy machine, a brief token can expire before it is used.
        brief = issuer.token("wen", "staff", exp=int(time.time()) + seconds)
        client = rt.client(token=pod_token(issuer), acting_for=brief)
        with suppress(RpcError):
            script = client.call("run_script", {"code": code})
            break
    [inner] = script.waiting_for
    rt.stop()
    rt.start()
    eventually(lambda: refusal(rt.client(token=brief).list_tools) == "EXPIRED_CREDENTIAL")
    approve_as(person("omar", "security"), inner)
    assert person("wen", "staff").wait_call(script.call_id).stdout == b"DENIED\n"
    outer, made = record(rt, script.call_id).intent, record(rt, inner).intent
    assert (made.caller, made.identity) == (outer.caller, outer.identity)
    assert made.acting_identity.workload == "system:serviceaccount:shop:bot"


def test_removing_a_group_ends_its_running_calls_and_denies_its_waiting_ones(rt, person):
    staff, also_intern = person("ben", "staff"), person("cy", "staff", "interns")
    lost, kept = waiting(staff), waiting(also_intern)
    with also_intern.workspace() as workspace:
        events = staff.stream(
            "run_python", {"code": "import time; print(flush=True); time.sleep(99)"}
        )
        next(event for event in events if hasattr(event, "data"))
        workspace.call("run_python", {"code": "1"})
        with reconfigured(rt, 'staff = "agent", ', ""):
            *_, ended = events
            assert (ended.outcome, "no longer gives a role" in ended.error) == ("CANCELLED", True)
            assert refusal(staff.list_tools) == "NO_ROLE"
            assert approve(rt, lost, wait=True).outcome == call_pb2.OUTCOME_DENIED
            assert approve(rt, kept, wait=True).outcome == call_pb2.OUTCOME_OK
        assert "stopped the workspace" in " ".join(
            workspace.call("run_python", {"code": "1"}).notes
        )


def test_an_operator_disables_one_person(rt, person):
    client, pending = person("eve", "staff"), waiting(person("eve", "staff"))
    subject = {"caller": who(client).caller}
    for mistaken in ("eve@example.com", "oidc:" + "0" * 32):
        request = admin_pb2.DisableRequest(subject={"caller": mistaken})
        assert refusal(partial(admin(rt).Disable, request)) == "CALLER_NOT_FOUND"
    admin(rt).Disable(admin_pb2.DisableRequest(subject=subject))
    assert refusal(person("eve", "staff", email="new@example.com").list_tools) == "CALLER_DISABLED"
    assert approve(rt, pending, wait=True).outcome == call_pb2.OUTCOME_DENIED
    assert tool_names(person("ben", "staff"))
    admin(rt).Enable(admin_pb2.EnableRequest(subject=subject))
    assert tool_names(client)


def test_keys_rotate_without_a_restart_and_status_reports_an_outage(rt, issuer, person):
    issuer.keys.append(Key())
    assert tool_names(person("ben", "staff"))
    issuer.answers["/keys"] = 500, {}
    assert refusal(person("ben", "staff", key=Key()).list_tools) == "ISSUER_UNAVAILABLE"
    assert tool_names(person("ben", "staff"))
    [reported] = rt.status().issuer_problems
    assert f"{issuer.url}/keys answered 500" in reported
    issuer.answers.clear()
