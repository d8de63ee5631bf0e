"""Anyone may ask for the runtime's health, so a request must be small and arrive soon."""

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from toolcell_runtime.server.grpc import health


@pytest.fixture
async def channel():
    server = grpc.aio.server()
    health.Health(lambda _: True, None).mount(server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        yield channel
    await server.stop(None)


async def test_only_a_small_request_is_answered(channel):
    stub, serving = HealthStub(channel), HealthCheckResponse(status="SERVING")
    assert await stub.Check(HealthCheckRequest()) == serving
    assert await stub.Watch(HealthCheckRequest()).read() == serving
    assert b"liveness" in await channel.unary_unary(f"/{health.SERVICE_NAME}/List")(b"")
    with pytest.raises(grpc.RpcError, match="at most 1,024 bytes"):
        await stub.Watch(HealthCheckRequest(service="x" * 1024)).read()


async def test_a_request_that_does_not_arrive_is_given_up(channel, monkeypatch):
    monkeypatch.setattr(health, "_READ_SECONDS", 0)
    silent = channel.stream_stream(f"/{health.SERVICE_NAME}/Watch")()
    assert "did not arrive" in await silent.details()
