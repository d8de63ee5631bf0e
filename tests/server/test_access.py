"""Who gets in, on a runtime that listens on its socket and on loopback."""

import importlib
import json
import pkgutil

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import toolcell
import toolcell.v1
from tests.actions import admin, refusal, token_for, tool_names
from tests.harness import eventually, free_port, serving
from tests.policy.shop import write_shop
from toolcell.v1 import (
    access_pb2,
    admin_pb2,
    restores_pb2,
    restores_pb2_grpc,
    traces_pb2,
    traces_pb2_grpc,
)

CONFIG = """
tool_folders = ["shop"]
sandbox.warm = 2
grants.refund.pin = false
grants.wire.pin = false
server.listen = "127.0.0.1:{port}"

[roles]
call = {{ tools = ["*"], end_user_required = false }}
approve = {{ rights = ["approve"] }}
audit = {{ rights = ["audit"] }}
operate = {{ rights = ["operate"] }}
nothing = {{ rights = [] }}
narrow = {{ tools = ["calculate", "run_python"], end_user_required = false }}
slow = {{ tools = ["calculate"], calls_per_second = 0.001, burst = 1 }}
local = {{ tools = ["*", "run_python", "run_shell"], end_user_required = false }}

[callers]
call.role = "call"
approve.role = "approve"
audit.role = "audit"
operate.role = "operate"
nothing.role = "nothing"
narrow.role = "narrow"
slow.role = "slow"
slow2.role = "slow"
local.role = "local"

[end_users]
ana = "narrow"
"*" = "call"
"""
RIGHTS = {
    access_pb2.Right.Name(right).removeprefix("RIGHT_").lower(): right
    for right in access_pb2.Right.values()
    if right
}
METHODS = [
    method
    for module in pkgutil.iter_modules(toolcell.v1.__path__)
    if module.name.endswith("_pb2")
    for service in importlib.import_module(
        f"toolcell.v1.{module.name}"
    ).DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
# Neither is on the runtime's port: one is the orchestrator's, the other is between replicas.
ELSEWHERE = {"toolcell.v1.Agent", "toolcell.v1.Peer"}
SUM = {"expression": "1 + 1"}


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("access"), free_port()
    write_shop(folder)
    with serving(folder, CONFIG.format(port=port)) as rt:
        rt.tcp = f"127.0.0.1:{port}"
        rt.tokens = {name: token_for(rt, name) for name in (*RIGHTS, "nothing", "narrow")}
        yield rt


@pytest.fixture(scope="module")
def channel(rt):
    with grpc.insecure_channel(rt.tcp) as channel:
        yield channel


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def status_of(channel, path, token, request=b""):
    """Every kind of RPC is a stream on the wire, and no bytes are a valid request."""
    call = channel.stream_stream(f"/{path}")(iter([request]), metadata=bearer(token), timeout=60)
    try:
        if path.endswith("/FollowLedger"):  # It never ends.
            next(call)
            call.cancel()
        else:
            list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def reflect(channel, token, **request):
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    requests = iter([reflection_pb2.ServerReflectionRequest(**request)])
    return next(stub.ServerReflectionInfo(requests, metadata=bearer(token)))


def services(channel, token):
    return {
        s.name for s in reflect(channel, token, list_services="").list_services_response.service
    }


@pytest.mark.parametrize(
    "method",
    [method for method in METHODS if method.containing_service.full_name not in ELSEWHERE],
    ids=lambda method: method.full_name.removeprefix("toolcell.v1."),
)
def test_every_rpc_refuses_a_caller_without_its_right_and_admits_one_with_it(rt, channel, method):
    path = f"{method.containing_service.full_name}/{method.name}"
    admitted = set(method.GetOptions().Extensions[access_pb2.rights])
    assert admitted
    assert status_of(channel, path, None) == "UNAUTHENTICATED"
    assert status_of(channel, path, rt.tokens["nothing"]) == "PERMISSION_DENIED"
    answers = {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
    if method.name in ("GetRestore", "ConfirmRestore"):
        answers = {"FAILED_PRECONDITION"}  # There is no restore to get or confirm.
    for name, right in RIGHTS.items():
        status = status_of(channel, path, rt.tokens[name])
        if (method.name, status) == ("ReportRestore", "OK"):
            # The runtime, which the other tests share, refuses every token until this is done.
            restores = rt.operator().service(restores_pb2_grpc.RestoresStub)
            restores.ConfirmRestore(restores_pb2.ConfirmRestoreRequest(keep_tokens=True))
        if right in admitted:
            assert status in answers, name
        else:
            assert status == "PERMISSION_DENIED", name


def test_the_tables_here_cover_every_service_that_is_served(rt, channel):
    ours = {method.containing_service.full_name for method in METHODS} - ELSEWHERE
    typed = {tool.method.partition("/")[0] for tool in rt.client().list_tools()}
    with grpc.insecure_channel(rt.address) as private:
        rest = services(private, None) - ours - typed
    assert {name.rpartition(".")[2] for name in rest} == {"Health", "ServerReflection"}
    for method in METHODS:
        if (service := method.containing_service.full_name) in ELSEWHERE:
            status = status_of(channel, f"{service}/{method.name}", rt.tokens["call"])
            assert status == "UNIMPLEMENTED"


def test_every_typed_method_refuses_a_caller_whose_tool_it_is_not(rt, channel):
    tools = rt.client().list_tools()
    assert {"run_shell", "refund"} <= {tool.name for tool in tools}
    with grpc.insecure_channel(rt.address) as private:
        for tool in tools:
            allowed = status_of(private, tool.method, None)
            assert allowed in ("OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
            assert status_of(channel, tool.method, None) == "UNAUTHENTICATED"
            for name in ("nothing", "approve", "audit", "operate"):
                assert status_of(channel, tool.method, rt.tokens[name]) == "PERMISSION_DENIED"
            hidden = status_of(channel, "no.Such/Method", rt.tokens["narrow"])
            expected = allowed if tool.name in ("calculate", "run_python") else hidden
            assert status_of(channel, tool.method, rt.tokens["narrow"]) == expected


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_needs_a_credential_with_a_right(rt, channel, version):
    path = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    request = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    assert status_of(channel, path, None, request) == "UNAUTHENTICATED"
    assert status_of(channel, path, rt.tokens["nothing"], request) == "PERMISSION_DENIED"
    assert status_of(channel, path, rt.tokens["call"], request) == "OK"


def test_reflection_shows_a_caller_only_its_own_tools(rt, channel):
    wide, narrow = rt.tokens["call"], rt.tokens["narrow"]
    assert "shop.v1.Shop" in services(channel, wide) - services(channel, narrow)
    found = reflect(channel, wide, file_containing_symbol="shop.v1.Shop").file_descriptor_response
    file = descriptor_pb2.FileDescriptorProto.FromString(found.file_descriptor_proto[0])
    for request in ({"file_containing_symbol": "shop.v1.Shop"}, {"file_by_filename": file.name}):
        assert reflect(channel, wide, **request).HasField("file_descriptor_response")
        assert reflect(channel, narrow, **request).HasField("error_response")


def test_overall_health_is_public_and_a_tools_health_is_for_its_callers(rt, channel):
    def status(service, caller=None):
        request = health_pb2.HealthCheckRequest(service=service).SerializeToString()
        return status_of(channel, "grpc.health.v1.Health/Check", rt.tokens.get(caller), request)

    assert status("") == status("refund", "call") == "OK"
    assert status("refund") == "UNAUTHENTICATED"
    assert status("refund", "nothing") == "PERMISSION_DENIED"
    assert status("refund", "narrow") == "NOT_FOUND"


def test_the_local_identities_exist_on_the_private_socket_alone(rt, channel):
    with grpc.insecure_channel(rt.address) as private:
        for path, token in [
            ("toolcell.v1.ToolRuntime/ListTools", None),
            ("toolcell.v1.Approvals/ListApprovals", rt.operator_token),
        ]:
            assert status_of(private, path, token) == "OK"
            assert status_of(channel, path, token) == "UNAUTHENTICATED"
        assert status_of(private, path, None) == "PERMISSION_DENIED"
    assert refusal(rt.operator().list_tools) == "MISSING_RIGHT"
    assert (rt.home / "operator.token").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["authorization", "toolcell-end-user"])
def test_metadata_that_says_who_is_asking_cannot_have_two_values(rt, channel, name):
    sent = [*bearer(rt.tokens["call"]), ("toolcell-end-user", "ana")]
    list_tools = channel.unary_unary("/toolcell.v1.ToolRuntime/ListTools")
    assert list_tools(b"", metadata=sent * 2)
    with pytest.raises(grpc.RpcError, match="given twice"):
        list_tools(b"", metadata=[(name, "another"), *sent])


def test_a_bad_token_on_the_private_socket_is_not_the_local_agent(rt):
    assert refusal(rt.client(token="toolcell_wrong").list_tools) == "BAD_CREDENTIAL"
    assert tool_names(rt.client(token=rt.tokens["narrow"])) == {"calculate", "run_python"}


def test_a_network_caller_runs_code_only_if_its_role_names_the_tool(rt):
    code = {"code": "print(6 * 7)"}
    with toolcell.Client(rt.tcp, token=rt.tokens["call"]) as wildcard:
        assert tool_names(wildcard) == {"calculate", "refund", "wire"}
        assert wildcard.call("run_python", code).outcome == "UNKNOWN_TOOL"
        assert refusal(wildcard.open_workspace) == "TOOL_NOT_FOUND"
    with toolcell.Client(rt.tcp, token=rt.tokens["narrow"]) as named:
        assert named.call("run_python", code).stdout == b"42\n"


def test_a_token_is_stored_as_a_hash_and_works_until_it_is_revoked(rt):
    token = rt.cli("tokens", "create", "call", "--days", "1").stdout.strip()
    listing = rt.cli("tokens", "list", "--json").stdout
    with toolcell.Client(rt.tcp, token=token) as client:
        assert refusal(client.list_tools) is None
        assert rt.cli("tokens", "revoke", json.loads(listing)[-1]["token_id"]).returncode == 0
        assert refusal(client.list_tools) == "BAD_CREDENTIAL"
    kept = b"".join(path.read_bytes() for path in rt.folder.rglob("*") if path.is_file())
    assert token.encode() not in kept + listing.encode()


def test_a_token_expires(rt):
    client = rt.client(token=token_for(rt, "call", lifetime_seconds=0.01))
    assert eventually(lambda: refusal(client.list_tools)) == "EXPIRED_CREDENTIAL"


def test_tokens_are_for_named_callers_and_are_listed_in_pages(rt):
    assert refusal(lambda: token_for(rt, "stranger")) == "CALLER_NOT_FOUND"
    assert refusal(lambda: token_for(rt, "operator")) == "MALFORMED_REQUEST"
    first = admin(rt).ListTokens(admin_pb2.ListTokensRequest(page_size=2))
    rest = admin(rt).ListTokens(admin_pb2.ListTokensRequest(page_token=first.next_page_token))
    whole = admin(rt).ListTokens(admin_pb2.ListTokensRequest())
    assert len(first.tokens) == 2 and [*first.tokens, *rest.tokens] == [*whole.tokens]


def test_an_end_user_narrows_the_tools(rt):
    token = rt.tokens["call"]
    ana, zoe = (rt.client(token=token, end_user=name) for name in ("ana", "zoë"))
    assert tool_names(ana) == {"calculate"}
    assert ana.call("refund", {"amount": 1}).outcome == "UNKNOWN_TOOL"
    call = zoe.call("refund", {"amount": 1})
    assert call.outcome == "OK"
    assert "zoë" in rt.cli("audit", "show", call.call_id, "--json").stdout
    for name in ("ana ", "a\nb", "a" * 257):
        assert refusal(rt.client(token=token, end_user=name).list_tools) == "MALFORMED_REQUEST"


def test_a_service_acts_for_a_caller_with_what_both_have(rt):
    service, narrow = rt.tokens["call"], rt.tokens["narrow"]
    acting = rt.client(token=service, acting_for=narrow)
    assert tool_names(acting) == {"calculate"}
    call = acting.call("calculate", SUM)
    assert rt.client(token=narrow).get_call(call.call_id).outcome == "OK"
    assert refusal(lambda: rt.client(token=service).get_call(call.call_id)) == "CALL_NOT_FOUND"


def test_a_service_gains_nothing_by_acting_for_nobody_or_for_an_approver(rt, channel):
    service = rt.tokens["call"]
    for token in (service, None):
        assert refusal(rt.client(token=token, acting_for="").list_tools) == "NO_CREDENTIAL"
        for bad in ("wrong", rt.operator_token):
            assert refusal(rt.client(token=token, acting_for=bad).list_tools) == "BAD_CREDENTIAL"
    approvals = channel.unary_unary("/toolcell.v1.Approvals/ListApprovals")
    assert approvals(b"", metadata=bearer(rt.tokens["approve"])) is not None
    with pytest.raises(grpc.RpcError) as refused:
        approvals(b"", metadata=[*bearer(service), ("toolcell-acting-for", rt.tokens["approve"])])
    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_callers_cannot_see_each_others_calls_workspaces_or_traces(rt):
    owner, other = rt.client(token=rt.tokens["narrow"]), rt.client()
    workspace = owner.open_workspace()
    call = owner.call("run_python", {"code": "secret = 7"}, workspace=workspace)
    for rpc in (other.get_call, other.wait_call, other.cancel_call):
        assert refusal(lambda rpc=rpc: rpc(call.call_id)) == "CALL_NOT_FOUND"
    peek = {"code": "print(secret)"}
    assert other.call("run_python", peek, workspace=workspace).stdout == b""
    other.close_workspace(workspace)
    assert owner.call("run_python", peek, workspace=workspace).stdout == b"7\n"
    owner.close_workspace(workspace)

    def trace(client):
        request = traces_pb2.GetTraceRequest(trace_id=call.trace_id)
        return refusal(lambda: client.service(traces_pb2_grpc.TracesStub).GetTrace(request))

    eventually(lambda: trace(owner) is None)
    assert trace(other) == "TRACE_NOT_FOUND"


def test_a_caller_past_its_rate_is_refused_and_its_neighbour_is_not(rt):
    first, second = (rt.client(token=token_for(rt, name)) for name in ("slow", "slow2"))
    assert first.call("calculate", SUM).outcome == "OK"
    with pytest.raises(toolcell.RpcError) as refused:
        first.call("calculate", SUM)
    assert refused.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 0 < refused.value.retry_after <= 1000
    assert second.call("calculate", SUM).outcome == "OK"
