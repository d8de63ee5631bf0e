"""Starts a runtime, serves until told to stop, and stops its parts in order."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack
from typing import Any

from toolcell import configuration
from toolcell.locations import default_socket, lock_socket
from toolcell_runtime.app import binding, systemd
from toolcell_runtime.app import config as configs
from toolcell_runtime.app.config_files import ConfigFiles
from toolcell_runtime.app.listening import listen
from toolcell_runtime.app.parts import Parts, Settings, open_parts
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.credentials.expiry import warn_forever
from toolcell_runtime.credentials.tokens import TokenIssuer
from toolcell_runtime.telemetry import set_up_logging

log = logging.getLogger(__name__)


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

    parts = await open_parts(settings, files, stack)
    await _start_background_work(settings, parts, stack)
    addresses = await listen(settings, parts, socket, stack)

    # What start-up made lives as long as the process, so no collection need walk it mid-call.
    gc.collect()
    gc.freeze()
    count, source = len(parts.live.current.catalog.tools), f", configured by {path}" if path else ""
    settings.announce(f"Serving {count} tools on {' and '.join(addresses)}{source}")
    return parts.runner


async def _start_background_work(settings: Settings, parts: Parts, stack: AsyncExitStack) -> None:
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


async def _suspend_tokens_of_removed_callers(settings: Settings, parts: Parts) -> None:
    """For callers that were removed while nothing served.

    A command's own runtime may have another configuration, and a replica may start with an older
    one than the others have. Neither shows that a caller was removed.
    """
    served = settings.shared or configuration.was_last_served(settings.config_path, settings.home)
    if served and not await parts.store.has_other_instances():
        callers = parts.files.config.callers
        await TokenIssuer(parts.store.state).suspend_removed(lambda name: name not in callers)
