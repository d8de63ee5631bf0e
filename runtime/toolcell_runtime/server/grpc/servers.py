"""Builds the three gRPC servers: for callers, for other replicas, and for health probes."""

from collections.abc import Callable, Sequence
from typing import Any

import grpc

from toolcell.endpoint import MAX_METADATA_BYTES
from toolcell_runtime.calls.memory import MemoryBudget
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.cluster.peers import Peers
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MAX_REQUEST_BYTES, MIB
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.authorization import Authorizer
from toolcell_runtime.server.grpc import health
from toolcell_runtime.server.grpc.dispatch import RpcDispatcher
from toolcell_runtime.server.grpc.peer import PeerAuthInterceptor, forwarded_caller
from toolcell_runtime.server.grpc.reflection import mount_reflection
from toolcell_runtime.server.grpc.typed import TypedMethods
from toolcell_runtime.telemetry import Telemetry

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.so_reuseport", 0),
    # gRPC would otherwise widen its windows until it buffers whole requests that nobody has read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MIB // 4),
    ("grpc.http2.max_frame_size", MIB),
    # Clients then look for new replicas. Calls under way on the old connection finish there.
    ("grpc.max_connection_age_ms", 300_000),
    # A caller that vanishes without closing its connection is noticed within a minute.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]

IsWell = Callable[[str], bool | None]


def caller_server(
    services: Sequence[Any],
    authorizer: Authorizer,
    runner: CallRunner,
    live: LiveSnapshot,
    telemetry: Telemetry,
    is_well: IsWell,
) -> grpc.aio.Server:
    """Serves `services`, health, reflection, and each tool's typed method."""
    server, dispatcher = grpc.aio.server(options=_OPTIONS), RpcDispatcher(authorizer, runner.memory)
    for service in services:
        dispatcher.mount(server, service)
    health.Health(is_well, dispatcher).mount(server)
    names = [health.SERVICE_NAME, *(service.descriptor.full_name for service in services)]
    mount_reflection(server, dispatcher, live, names)
    server.add_generic_rpc_handlers([TypedMethods(dispatcher, runner, live, telemetry)])
    return server


def peer_server(
    services: Sequence[Any],
    peers: Peers,
    failures: AuthFailures,
    live: LiveSnapshot,
    memory: MemoryBudget,
) -> grpc.aio.Server:
    server = grpc.aio.server(interceptors=[PeerAuthInterceptor(peers, failures)], options=_OPTIONS)
    authorizer = Authorizer(lambda sent: forwarded_caller(live, sent.headers), failures)
    dispatcher = RpcDispatcher(authorizer, memory)
    for service in services:
        dispatcher.mount(server, service)
    return server


def probe_server(is_well: IsWell, address: str) -> grpc.aio.Server:
    """Health alone, in plain text, since a kubelet's gRPC probe cannot speak TLS."""
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    health.Health(is_well, dispatcher=None).mount(server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"Cannot listen on TOOLCELL_HEALTH_ADDRESS, {address}.") from None
    return server
