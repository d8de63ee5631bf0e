"""Opens the parts of a runtime that lie below its transports, and connects them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toolcell_runtime.app import binding
from toolcell_runtime.app.config_files import ConfigFiles
from toolcell_runtime.app.gauges import add_gauges
from toolcell_runtime.app.reloading import Reloader, snapshot_of
from toolcell_runtime.app.status import Monitor
from toolcell_runtime.app.store_checks import StoreChecks
from toolcell_runtime.calls.approvals import PendingCalls
from toolcell_runtime.calls.erasure import end_work_of
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.webhook import Webhook
from toolcell_runtime.credentials.issuers import Issuers
from toolcell_runtime.credentials.tokens import reapply
from toolcell_runtime.sandbox import Pool, open_pool
from toolcell_runtime.store import Store, open_store
from toolcell_runtime.telemetry import Telemetry, open_telemetry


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
class Parts:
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


async def open_parts(settings: Settings, files: ConfigFiles, stack: AsyncExitStack) -> Parts:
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
    add_gauges(monitor, telemetry)
    return Parts(files, store, telemetry, pool, live, webhook, pending, runner, monitor)
