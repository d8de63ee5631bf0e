"""UNAVAILABLE means that a request was never sent, whatever words gRPC uses for the failure."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import toolcell
from tests.harness import eventually


class Server(grpc.GenericRpcHandler):
    """Answers WarmTool, and fails GetCall the way a proxy that lost its backend does."""

    def __init__(self, address):
        self.methods = []
        self.server = grpc.server(ThreadPoolExecutor(1), [self])
        self.server.add_insecure_port(address)
        self.server.start()

    def service(self, details):
        self.methods.append(method := details.method.rpartition("/")[2])

        def answer(request, context):
            if method == "GetCall":
                context.abort(grpc.StatusCode.UNAVAILABLE, "failed to connect")
            return b""

        return None if method == "Check" else grpc.unary_unary_rpc_method_handler(answer)


async def finish(result):
    return await result if inspect.isawaitable(result) else result


async def error_of(method):
    with pytest.raises(toolcell.RpcError) as raised:
        await finish(method("name"))
    return raised.value.code.name, raised.value.reason


@pytest.fixture(params=[toolcell.Client, toolcell.AsyncClient])
async def client(request, tmp_path_factory):
    client = request.param(f"unix:{tmp_path_factory.mktemp('rpc')}/s")
    yield client
    await finish(client.close())


@pytest.fixture
def server(client):
    server = Server(client.address)
    yield server
    server.server.stop(0).wait()


async def test_with_no_server_nothing_was_sent(client):
    assert await error_of(client.warm) == ("UNAVAILABLE", "UNREACHABLE")


async def test_a_first_request_that_arrived_may_have_run(client, server):
    assert await error_of(client.get_call) == ("UNKNOWN", "CONNECTION_LOST")


async def test_only_a_new_connection_is_checked(client, server):
    await finish(client.warm("name"))
    await finish(client.warm("name"))
    assert server.methods == ["Check", "WarmTool", "WarmTool"]


async def test_after_the_server_has_gone_nothing_was_sent(client, server):
    await finish(client.warm("name"))
    server.server.stop(0).wait()
    core, ready = client._channel.raw._channel, grpc.ChannelConnectivity.READY.value[0]
    await asyncio.to_thread(eventually, lambda: core.check_connectivity_state(False) != ready)
    assert await error_of(client.warm) == ("UNAVAILABLE", "UNREACHABLE")
