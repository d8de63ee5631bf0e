"""Finds or starts the runtime for `toolcell mcp`, whose host will not wait for a slow start."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from toolcell import ConfigError
from toolcell_cli.connection import is_serving, runtime_address, temporary_runtime
from toolcell_orchestrator.servers.mcp.starting import StartingRuntime


@contextmanager
def mcp_runtime(wait: bool) -> Iterator[tuple[str, StartingRuntime | None]]:
    """The runtime's address and, unless it is serving already, the state of its start."""
    if wait or is_serving():
        with runtime_address() as address:
            yield address, None
        return
    serving: Future[None] = Future()
    closing = threading.Event()
    with ExitStack() as stack:
        address, started = stack.enter_context(temporary_runtime())

        def watch() -> None:
            if started():
                serving.set_result(None)
            elif not closing.is_set():
                # The runtime printed the cause. The thread that reads stdin cannot be stopped.
                os._exit(1)

        def start_lister() -> str:
            lister, lister_started = stack.enter_context(temporary_runtime("--list-only"))
            if not lister_started():
                raise ConfigError("The tools cannot be listed. The server's log has the cause.")
            return lister

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield address, StartingRuntime(serving, start_lister)
        finally:
            closing.set()
