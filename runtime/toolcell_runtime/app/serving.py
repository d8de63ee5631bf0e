"""Puts a runtime together, serves until told to stop, and takes it apart in order."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from toolcell import configuration
from toolcell.locations import claimed, default_socket, socket_folder
from toolcell_runtime.app import binding
from toolcell_runtime.app import config as configs
from toolcell_runtime.app.reloading import Reloader
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.calls.admission import Admission
from toolcell_runtime.calls.workspaces import Workspaces
from toolcell_runtime.cluster.peers import Peers
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.policy.policy import Policy
from toolcell_runtime.sandbox import open_pool
from toolcell_runtime.server.auth_failures import AuthFailures
from toolcell_runtime.server.grpc import health
from toolcell_runtime.server.grpc import restores as restoring
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.server.grpc.conversations import Conversations
from toolcell_runtime.server.grpc.dispatch import RpcDispatcher
from toolcell_runtime.server.grpc.peer import peer_server
from toolcell_runtime.server.grpc.reflection import mount_reflection
from toolcell_runtime.server.grpc.status import Status, add_gauges
from toolcell_runtime.server.grpc.tool_runtime import ToolRuntime
from toolcell_runtime.server.grpc.traces import Traces
from toolcell_runtime.server.grpc.typed import TypedMethods
from toolcell_runtime.store import open_store
from toolcell_runtime.telemetry import open_telemetry, set_up_logging

log = logging.getLogger(__name__)

_GRPC_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", 32 * MIB),
    ("grpc.so_reuseport", 0),
    # Clients then look for new replicas. Calls under way on the old connection finish there.
    ("grpc.max_connection_age_ms", 300_000),
    # A caller that vanishes without a goodbye is noticed, and its call ended, within a minute.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


@dataclass(frozen=True)
class Settings:
    home: Path
    config_path: Path | None
    progress: Callable[[str], AbstractContextManager[Callable[[str], None]]]
    announce: Callable[[str], None]
    json_logs: bool = False
    private_socket: Path | None = None
    """Serve one command here, quietly and with no network port, until stdin closes."""
    sandboxes: bool = True


class _Stop:
    """SIGTERM drains. Ctrl-C, a second signal, or the end of the owning command cancels."""

    def __init__(self, starting: asyncio.Task[Any]) -> None:
        self.starting: asyncio.Task[Any] | None = starting
        self.asked = asyncio.Event()
        self.hurry = asyncio.Event()

    def ask(self, hurry: bool) -> None:
        if hurry or self.asked.is_set():
            self.hurry.set()
        if self.starting and not self.asked.is_set():
            self.starting.cancel()
        self.asked.set()


async def serve(settings: Settings) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    stop = _Stop(task)
    loop.add_signal_handler(signal.SIGTERM, stop.ask, False)
    loop.add_signal_handler(signal.SIGINT, stop.ask, True)
    if settings.private_socket:

        def orphaned() -> None:
            loop.remove_reader(0)
            stop.ask(True)

        loop.add_reader(0, orphaned)
    try:
        async with AsyncExitStack() as stack:
            pipeline = await _start(settings, stack)
            stop.starting = None
            await stop.asked.wait()
            log.info("Stopping")
            await pipeline.drain(stop.hurry)
    except asyncio.CancelledError:
        if not stop.asked.is_set():
            raise


async def _start(settings: Settings, stack: AsyncExitStack) -> CallRunner:
    home, shared = settings.home, not settings.private_socket
    config = configs.load(settings.config_path)
    binding.check_configuration(settings.config_path, home)
    binding.check_store(config.store, home)
    reloader = Reloader(settings.config_path, config, home, shared=shared)
    set_up_logging(settings.json_logs, reloader.mask)
    if not shared:
        logging.getLogger("toolcell_runtime").setLevel(logging.WARNING)
    socket = settings.private_socket or stack.enter_context(
        claimed(default_socket(home), "give this one another TOOLCELL_HOME")
    )
    if shared:
        configuration.note_served(settings.config_path, home)

    store = await stack.enter_async_context(open_store(config.store, home))
    await stack.enter_async_context(store.restores.watching(restoring.reapply))
    if settings.sandboxes:
        await binding.bind(settings.config_path, config, home, store, lasting=shared)
    telemetry = await stack.enter_async_context(
        open_telemetry(config.telemetry, store, listen=shared)
    )
    policy = Policy(config, home, store)
    pool = await stack.enter_async_context(
        open_pool(
            config.sandbox,
            home,
            store_id=store.restores.label,
            instance_id=store.instance_id,
            live_instances=store.live_instances,
            keep_warm=shared,
            connect=settings.sandboxes,
            protected=lambda: [*reloader.private_files(), *store.private_paths],
        )
    )
    admission = Admission(config.queue, pool.memory_bytes)
    workspaces = Workspaces(config.workspaces, store.instance_id, pool, admission)
    peers = Peers(store)
    stack.push_async_callback(peers.close)
    pipeline = reloader.pipeline = CallRunner(
        reloader.catalog, policy, store, pool, admission, workspaces, telemetry, peers
    )
    add_gauges(pipeline, reloader)
    if settings.sandboxes:
        with settings.progress("Loading tools") as update:
            await reloader.load(update)
        stack.callback(asyncio.create_task(reloader.watch()).cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.force)
    else:
        pipeline.draining = True
    # A command's own runtime may have another configuration, which says nothing of these callers.
    if shared or configuration.was_last_served(settings.config_path, home):
        await policy.revoke_unknown_callers()
    if shared:
        stack.callback(asyncio.create_task(policy.warn_of_expiries()).cancel)

    services = [
        ToolRuntime(pipeline),
        Status(pipeline, reloader),
        restoring.Restores(store),
        Audit(store.audit),
        Conversations(store.conversations),
        Traces(telemetry, store.spans, config.telemetry.reported_spans_per_minute),
        *await stack.enter_async_context(policy.running(reloader.catalog, pipeline)),
    ]
    description = "Requests refused for their credential or rights."
    failures = AuthFailures(telemetry.counter("toolcell.auth.failures", description, "{request}"))
    stack.callback(failures.flush)
    server = _server(
        RpcDispatcher(restoring.unless_restored(policy.authenticate, store), failures),
        pipeline,
        services,
    )
    server.add_insecure_port(f"unix:{socket}")
    addresses = [f"unix:{socket}", policy.listen(server) if shared else None]
    for_peers = peer_server(pipeline, failures, _GRPC_OPTIONS)
    nearby = f"unix:{socket_folder(home)}/{store.instance_id[-12:]}.peer"
    await peers.listen(for_peers, (shared and os.environ.get("TOOLCELL_PEER_ADDRESS")) or nearby)
    servers = [for_peers, server]
    if shared and (probes := os.environ.get("TOOLCELL_HEALTH_ADDRESS")):
        servers.append(_probe_server(pipeline, probes))
    for each in servers:
        await each.start()
        stack.push_async_callback(each.stop, 2)

    # What start-up made lives as long as the process, so no collection need walk it mid-call.
    gc.collect()
    gc.freeze()
    where = " and ".join(filter(None, addresses))
    source = f", configured by {settings.config_path}" if settings.config_path else ""
    settings.announce(f"Serving {len(reloader.catalog.tools)} tools on {where}{source}")
    return pipeline


def _server(door: RpcDispatcher, pipeline: CallRunner, services: list[Any]) -> grpc.aio.Server:
    server = grpc.aio.server(options=_GRPC_OPTIONS)
    for service in services:
        door.mount(server, service)
    health.Health(pipeline, door).mount(server)
    names = [health.SERVICE_NAME, *(service.descriptor.full_name for service in services)]
    mount_reflection(server, door, pipeline.catalog, names)
    server.add_generic_rpc_handlers([TypedMethods(door, pipeline)])
    return server


def _probe_server(pipeline: CallRunner, address: str) -> grpc.aio.Server:
    """Health alone, in plain text, since a kubelet's gRPC probe cannot speak TLS."""
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    health.Health(pipeline, door=None).mount(server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"Cannot listen on TOOLCELL_HEALTH_ADDRESS, {address}.") from None
    return server
