"""Typed methods, reflection, health and paging, as a plain gRPC client meets them."""

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from toolcell.v1 import runtime_pb2, runtime_pb2_grpc


@pytest.fixture
def channel(site):
    with grpc.insecure_channel(site.address) as opened:
        yield opened


def typed(channel, tool, metadata=(), **fields):
    """Call a tool knowing only what reflection tells."""
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName(f"test.{tool}.Tool").methods[0]
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = channel.unary_unary(
        f"/test.{tool}.Tool/Run", request.SerializeToString, reply.FromString
    )
    return call.with_call(request(**fields), metadata=metadata)


def detail(error, kind):
    status = status_pb2.Status.FromString(
        dict(error.trailing_metadata())["grpc-status-details-bin"]
    )
    found = kind()
    assert any(each.Unpack(found) for each in status.details)
    return found


def test_a_typed_call_is_recorded_like_any_other(channel, client):
    reply, rpc = typed(channel, "echo", text="héllo")
    assert reply.text == "héllo"
    assert client.get_call(dict(rpc.trailing_metadata())["call_id"]).result == {"text": "héllo"}


@pytest.mark.parametrize(
    ("tool", "code", "reason"),
    [("unretried", "UNKNOWN", "TOOL_ERROR"), ("wrong", "INTERNAL", "INVALID_RESULT")],
)
def test_an_outcome_becomes_a_status(channel, tool, code, reason):
    with pytest.raises(grpc.RpcError) as raised:
        typed(channel, tool)
    assert raised.value.code().name == code
    assert detail(raised.value, error_details_pb2.ErrorInfo).reason == reason


def test_a_broken_rule_names_its_field(channel):
    with pytest.raises(grpc.RpcError) as raised:
        typed(channel, "echo", text="é" * 5000)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert detail(raised.value, error_details_pb2.BadRequest).field_violations[0].field == "text"


def test_a_pending_call_is_fetched_by_repeating_its_request_id(site, channel):
    metadata = [("request_id", "typed-approval")]
    with pytest.raises(grpc.RpcError) as raised:
        typed(channel, "risky", metadata, text="go")
    assert raised.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    call_id = detail(raised.value, error_details_pb2.ErrorInfo).metadata["call_id"]
    assert site.cli("approvals", "approve", "--yes", call_id).returncode == 0
    assert typed(channel, "risky", metadata, text="go")[0].text == "go"


@pytest.mark.parametrize(
    ("method", "code"),
    [
        ("/no.Such/Method", "UNIMPLEMENTED"),
        ("/test.echo.Tool/Run", "INVALID_ARGUMENT"),
        ("/toolcell.v1.ToolRuntime/Execute", "INVALID_ARGUMENT"),
    ],
)
def test_an_unknown_method_or_garbage_is_refused(channel, method, code):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(method)(b"\xff\xff\xff")
    assert raised.value.code().name == code


def test_reflection_lists_the_api_and_the_tools(channel):
    services = set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert {"toolcell.v1.ToolRuntime", "grpc.health.v1.Health", "test.echo.Tool"} <= services


def test_health_knows_the_runtime_and_each_tool(channel):
    def check(name):
        return health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )

    assert {check(name).status for name in ("", "echo")} == {health_pb2.HealthCheckResponse.SERVING}
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        check("nothing")


def test_pages_of_tools_add_up_to_the_list(channel, client):
    stub, names = runtime_pb2_grpc.ToolRuntimeStub(channel), []
    request = runtime_pb2.ListToolsRequest(page_size=4)
    while not names or request.page_token:
        page = stub.ListTools(request)
        assert len(page.tools) <= 4
        names += [tool.name for tool in page.tools]
        request.page_token = page.next_page_token
    assert names == [tool.name for tool in client.list_tools()] == sorted(names)
