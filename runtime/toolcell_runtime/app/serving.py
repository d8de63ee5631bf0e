"""Puts a runtime together, serves until told to stop, and takes it apart in order."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from toolcell import configuration
from toolcell.locations import default_socket, lock_socket, socket_folder
from toolcell_runtime.app import binding, systemd
from toolcell_runtime.app import config as configs
from toolcell_runtime.app.config_files import ConfigFiles
from toolcell_runtime.app.reloading import Reloader, snapshot_of
from toolcell_runtime.app.status import Monitor
from toolcell_runtime.app.store_checks import StoreChecks
from toolcell_runtime.calls.approvals import PendingCalls
from toolcell_runtime.calls.erasure import end_work_of
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.webhook import Webhook
from toolcell_runtime.cluster.peers import Peers
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.credentials.expiry import warn_forever
from toolcell_runtime.credentials.issuers import Issuers
from toolcell_runtime.credentials.operator import operator_token
from toolcell_runtime.credentials.tokens import TokenIssuer, reapply
from toolcell_runtime.sandbox import Pool, open_pool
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
from toolcell_runtime.store import Store, open_store
from toolcell_runtime.telemetry import Telemetry, open_telemetry, set_up_logging

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """What the command line says about one run of the runtime."""

    home: Path
    config_path: Path | None
    progress: Callable[[str], AbstractContextManager[Callable[[str], None]]]
    announce: Callable[[str], None]
    json_logs: bool = False
    private_socket: Path | None = None
    """Serve one command here, quietly and with no network port, until stdin closes."""
    sandboxes: bool = True
    lists_tools: bool = False
    """Without sandboxes, load the tools all the same, so that they can be listed."""

    @property
    def shared(self) -> bool:
        return not self.private_socket


@dataclass(frozen=True)
class _Parts:
    """What the transports are built from."""

    files: ConfigFiles
    store: Store
    telemetry: Telemetry
    pool: Pool
    live: LiveSnapshot
    webhook: Webhook
    pending: PendingCalls
    runner: CallRunner
    monitor: Monitor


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
            runner = await _start(settings, stack)
            stop.starting = None
            if settings.shared:
                systemd.notify("READY=1")
            await stop.asked.wait()
            if settings.shared:
                systemd.notify("STOPPING=1")
            log.info("Stopping")
            await runner.drain(stop.hurry)
    except asyncio.CancelledError:
        if not stop.asked.is_set():
            raise


async def _start(settings: Settings, stack: AsyncExitStack) -> CallRunner:
    home, path = settings.home, settings.config_path
    config = configs.load(path)
    binding.check_configuration(path, home)
    binding.check_store(config.store, home)
    files = ConfigFiles(path, config, home)
    set_up_logging(settings.json_logs, files.mask)
    if socket := settings.private_socket:
        logging.getLogger("toolcell_runtime").setLevel(logging.WARNING)
    else:
        remedy = "give this one another TOOLCELL_HOME"
        socket = stack.enter_context(lock_socket(default_socket(home), remedy))
        configuration.note_served(path, home)

    parts = await _open_parts(settings, files, stack)
    await _start_background_work(settings, parts, stack)
    addresses = await _listen(settings, parts, socket, stack)

    # What start-up made lives as long as the process, so no collection need walk it mid-call.
    gc.collect()
    gc.freeze()
    count, source = len(parts.live.current.catalog.tools), f", configured by {path}" if path else ""
    settings.announce(f"Serving {count} tools on {' and '.join(addresses)}{source}")
    return parts.runner


async def _open_parts(settings: Settings, files: ConfigFiles, stack: AsyncExitStack) -> _Parts:
    home, config, shared = settings.home, files.config, settings.shared
    store = await stack.enter_async_context(open_store(config.store, home))
    await stack.enter_async_context(store.restores.watching(reapply))
    if settings.sandboxes:
        await binding.bind(settings.config_path, config, home, store, lasting=shared)
    telemetry = await stack.enter_async_context(
        open_telemetry(config.telemetry, store, listen=shared)
    )
    live = LiveSnapshot(snapshot_of(config), store.state)
    pool = await stack.enter_async_context(
        open_pool(
            config.sandbox,
            home,
            store_id=store.restores.label,
            instance_id=store.instance_id,
            live_instances=store.live_instances,
            keep_warm=shared,
            connect=settings.sandboxes,
            protected=lambda: [*files.private(), *store.private_paths],
        )
    )
    webhook = Webhook(store.keyring.derive_secret)
    pending = PendingCalls(store.ledger, live, telemetry, webhook)
    runner = CallRunner(live, store, pool, telemetry, pending)
    store.eraser.on_erasure(partial(end_work_of, runner, telemetry))
    reloader = Reloader(files, live, store, shared=shared)
    checks = StoreChecks(store, config.store.s3)
    issuers = Issuers(fetch_early=shared)
    stack.push_async_callback(issuers.close)
    issuers.configure(config.oidc)
    live.subscribe(lambda _, new: issuers.configure(new.policy.config.oidc))
    monitor = Monitor(live, runner, reloader, pool, store, checks, files.ports, issuers)
    monitor.add_gauges(telemetry)
    return _Parts(files, store, telemetry, pool, live, webhook, pending, runner, monitor)


async def _start_background_work(settings: Settings, parts: _Parts, stack: AsyncExitStack) -> None:
    tasks, reloader = TaskSet(), parts.monitor.reloader
    await stack.enter_async_context(parts.webhook.running())
    await stack.enter_async_context(parts.runner.quotas.meter.running())
    stack.push_async_callback(tasks.cancel)
    if settings.sandboxes:
        with settings.progress("Loading tools") as update:
            await reloader.load(update)
            await parts.pool.check_engine()
        tasks.start(reloader.watch())
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.on_sighup)
    else:
        parts.runner.draining = True
        if settings.lists_tools:  # Waiting calls are left alone, since these tools have no images.
            await reloader.load_only_to_list()
            return
    await _suspend_tokens_of_removed_callers(settings, parts)
    tasks.start(parts.pending.expire_forever())
    if settings.shared:
        changed = asyncio.Event()
        parts.live.subscribe(lambda *_: changed.set())
        tasks.start(warn_forever(parts.monitor.expiries, changed))
        tasks.start(parts.monitor.checks.watch())


async def _suspend_tokens_of_removed_callers(settings: Settings, parts: _Parts) -> None:
    """For callers that were removed while nothing served.

    A command's own runtime may have another configuration, and a replica may start with an older
    one than the others have. Neither shows that a caller was removed.
    """
    served = settings.shared or configuration.was_last_served(settings.config_path, settings.home)
    if served and not await parts.store.has_other_instances():
        callers = parts.files.config.callers
        await TokenIssuer(parts.store.state).suspend_removed(lambda name: name not in callers)


async def _listen(
    settings: Settings, parts: _Parts, socket: Path, stack: AsyncExitStack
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
        Conversations(store.conversations, runner.quotas.require_store_room),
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

    forwarded = [
        ToolRuntime(runner, router, live, parts.pool, telemetry),
        PeerService(store.ledger, router),
    ]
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
    address: str, parts: _Parts, service: ToolRuntime, authorizer: Authorizer
) -> AbstractAsyncContextManager[str]:
    # Imported only if it is used, since aiohttp would slow every start.
    from toolcell_runtime.server.http.dispatch import HttpDispatcher
    from toolcell_runtime.server.http.listener import HttpListener

    dispatcher = HttpDispatcher(service, authorizer, lambda: parts.monitor.is_well(""))
    listener = HttpListener(dispatcher, parts.files.ports.http_tls, lambda: parts.runner.draining)
    return listener.serving(address)
