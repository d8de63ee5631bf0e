"""Starts the Agent service, and drains it on a signal."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from toolcell import home
from toolcell.endpoint import MAX_METADATA_BYTES
from toolcell.locations import lock_socket, socket_folder
from toolcell.v1 import agent_pb2, agent_pb2_grpc
from toolcell_orchestrator.agent.async_agent import AsyncAgent
from toolcell_orchestrator.core.settings import (
    AgentSettings,
    agent_settings,
    agent_tables,
    named_settings,
)
from toolcell_orchestrator.servers.address import ListenAddress
from toolcell_orchestrator.servers.agent_service.servicer import AgentServicer
from toolcell_orchestrator.servers.auth import is_local_caller, runtime_connection

SERVICE = agent_pb2.DESCRIPTOR.services_by_name["Agent"].full_name
_MAX_REQUEST_BYTES = 16 * 1024 * 1024
_CLEANUP_SECONDS = 4
_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_REQUEST_BYTES),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.so_reuseport", 0),
    # A run can be silent for minutes, so pings are how each end notices that the other has gone.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


def configured_agents() -> list[AgentSettings]:
    named = [named_settings(name) for name in agent_tables()]
    return named or [agent_settings({}, "toolcell.toml has no [agents.NAME]")]


async def serve(
    settings: list[AgentSettings],
    runtime: str,
    listen: ListenAddress | None,
    *,
    max_runs: int,
    drain_seconds: float,
    announce: Callable[[str], None],
) -> None:
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(runtime_connection(runtime))
        agents = {each.name: await stack.enter_async_context(AsyncAgent(each)) for each in settings}
        runs = AgentServicer(agents, runtime, max_runs, listen is None and is_local_caller(runtime))
        server = grpc.aio.server(options=_OPTIONS)
        probes = await _add_services(server, runs)
        address = _listen(server, listen) if listen else _listen_on_socket(server, stack)

        graces: asyncio.Queue[float] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, graces.put_nowait, drain_seconds)
        loop.add_signal_handler(signal.SIGINT, graces.put_nowait, 0)
        await server.start()
        announce(f"Serving the agents {', '.join(agents)} on {address}")

        grace = await graces.get()
        await probes.enter_graceful_shutdown()
        stopped = asyncio.create_task(server.stop(grace))
        again = asyncio.create_task(graces.get())
        await asyncio.wait([stopped, again], return_when=asyncio.FIRST_COMPLETED)
        again.cancel()
        await asyncio.gather(stopped, server.stop(0))
        # A cancelled run still has its calls to end and its conversation to store.
        with suppress(TimeoutError):
            await asyncio.wait_for(runs.idle.wait(), _CLEANUP_SECONDS)


async def _add_services(server: Any, runs: Any) -> Any:
    agent_pb2_grpc.add_AgentServicer_to_server(runs, server)
    probes = health.aio.HealthServicer()
    await probes.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(probes, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return probes


def _listen(server: grpc.aio.Server, listen: ListenAddress) -> str:
    try:
        if listen.key and listen.certificate:
            key, chain = (
                path.read_text("utf-8-sig").encode() for path in (listen.key, listen.certificate)
            )
            tls = grpc.ssl_server_credentials([(key, chain)])
            return listen.address(server.add_secure_port(listen.address(), tls))
        return listen.address(server.add_insecure_port(listen.address()))
    except RuntimeError:
        raise listen.bind_error() from None


def _listen_on_socket(server: grpc.aio.Server, stack: AsyncExitStack) -> str:
    path = socket_folder(home()) / "agent.sock"
    stack.enter_context(lock_socket(path, "give this one --listen"))
    server.add_insecure_port(f"unix:{path}")
    return f"unix:{path}"
