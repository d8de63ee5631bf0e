"""Runs code that has `await` outside a function, on an event loop that lasts between calls."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

_loop = asyncio.new_event_loop()
_plain_run = asyncio.run


def run(program: Coroutine[Any, Any, None]) -> None:
    asyncio.set_event_loop(_loop)
    asyncio.run = _nested_run
    task = _loop.create_task(program)
    try:
        _loop.run_until_complete(task)
    finally:
        asyncio.run = _plain_run
        if task.cancel():  # It was interrupted, and must not go on during a later call.
            with contextlib.suppress(asyncio.CancelledError):
                _loop.run_until_complete(task)


def _nested_run(*args: Any, **kwargs: Any) -> Any:
    """`asyncio.run` for a program that also awaits. The outer loop stands still meanwhile."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return _plain_run(*args, **kwargs)
    finally:
        asyncio._set_running_loop(outer)
        asyncio.set_event_loop(outer)
