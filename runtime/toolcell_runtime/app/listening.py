"""Builds the services, and starts the gRPC and HTTP servers that offer them."""

import os
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from toolcell.locations import socket_folder
from toolcell_runtime.app.parts import Parts, Settings
from toolcell_runtime.cluster.peers import Peers
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.credentials.operator import operator_token
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.authentication import Authenticator
from toolcell_runtime.server.authorization import Authorizer
from toolcell_runtime.server.grpc import servers
from toolcell_runtime.server.grpc.admin import Admin
from toolcell_runtime.server.grpc.approvals import Approvals
from toolcell_runtime.server.grpc.archives import Archives
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.server.grpc.conversations import Conversations
from toolcell_runtime.server.grpc.erasure import Erasure
from toolcell_runtime.server.grpc.identities import Identities
from toolcell_runtime.server.grpc.peer import PeerService
from toolcell_runtime.server.grpc.quotas import Quotas
from toolcell_runtime.server.grpc.restores import Restores
from toolcell_runtime.server.grpc.statistics import Statistics
from toolcell_runtime.server.grpc.status import Status
from toolcell_runtime.server.grpc.traces import Traces
from toolcell_runtime.server.tool_runtime import ToolRuntime


async def listen(
    settings: Settings, parts: Parts, socket: Path, stack: AsyncExitStack
) -> list[str]:
    """Starts the servers, and returns the addresses for callers."""
    store, live, runner, telemetry = parts.store, parts.live, parts.runner, parts.telemetry
    peers = Peers(store)
    stack.push_async_callback(peers.close)
    router = Router(runner, peers)
    description = "Requests refused for their credential or rights."
    failures = AuthFailures(telemetry.counter("toolcell.auth.failures", description, "{request}"))
    stack.callback(failures.flush)
    tool_runtime = ToolRuntime(runner, router, live, parts.pool, telemetry)
    erasure = Erasure(store.eraser, live)
    stack.push_async_callback(erasure.running.cancel)
    services = [
        tool_runtime,
        Approvals(store.ledger, parts.pending, runner.registry, router),
        Admin(live, store, parts.webhook),
        Status(parts.monitor.report),
        Identities(live),
        Quotas(runner.quotas.meter, store.usage),
        Restores(store),
        erasure,
        Audit(store.audit),
        Archives(store.archiver),
        Statistics(store),
        Conversations(store.conversations, runner.quotas),
        Traces(telemetry, store.spans, parts.files.config.telemetry.reported_spans_per_minute),
    ]
    authenticator = Authenticator(live, store, parts.monitor.issuers, operator_token(settings.home))
    authorizer = Authorizer(authenticator.authenticate, failures)
    is_well = parts.monitor.is_well
    for_callers = servers.caller_server(services, authorizer, runner, live, telemetry, is_well)
    addresses = [f"unix:{socket}"]
    for_callers.add_insecure_port(addresses[0])
    if settings.shared and (tcp := parts.files.ports.open_grpc(for_callers)):
        addresses.append(tcp)

    forwarded = [tool_runtime, PeerService(store.ledger, router)]
    for_peers = servers.peer_server(forwarded, peers, failures, live, runner.memory)
    named = os.environ.get("TOOLCELL_PEER_ADDRESS") if settings.shared else None
    nearby = f"unix:{socket_folder(settings.home)}/{store.instance_id[-12:]}.peer"
    await peers.listen(for_peers, named or nearby)

    started = [for_peers, for_callers]
    if settings.shared and (probes := os.environ.get("TOOLCELL_HEALTH_ADDRESS")):
        started.append(servers.probe_server(is_well, probes))
    for server in started:
        await server.start()
        stack.push_async_callback(server.stop, 2)
    if settings.shared and (address := parts.files.ports.http_address):
        http = _serving_http(address, parts, tool_runtime, authorizer)
        addresses.append(await stack.enter_async_context(http))
    return addresses


def _serving_http(
    address: str, parts: Parts, service: ToolRuntime, authorizer: Authorizer
) -> AbstractAsyncContextManager[str]:
    # Imported only if it is used, since aiohttp would slow every start.
    from toolcell_runtime.server.http.dispatch import HttpDispatcher
    from toolcell_runtime.server.http.listener import HttpListener

    dispatcher = HttpDispatcher(service, authorizer, lambda: parts.monitor.is_well(""))
    listener = HttpListener(dispatcher, parts.files.ports.http_tls, lambda: parts.runner.draining)
    return listener.serving(address)
