"""Handles JSON that has very many values in a worker process. As a script, it is that worker.

A parser holds Python's global lock until it has made every value, which for 8 MiB of small ones
takes half a second and 300 MiB. On a thread, that would stall every other call.
"""

import asyncio
import gc
import pickle
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.workers import WorkerPool, peak_memory_bytes

MANY_VALUES = 100_000
_QUOTES_FOLLOWED = 500
_MAX_KEPT_BYTES = 192 * MIB

_T = TypeVar("_T")

# One, so that only one such value is ever in memory.
_workers = WorkerPool("-m", "toolcell_runtime.core.offload", size=1)
_thread = ThreadPoolExecutor(1, "offload")


def has_many_values(json: str | bytes) -> bool:
    """It counts the punctuation outside the first strings, so it can err only by saying yes."""
    if len(json) <= MANY_VALUES:
        return False
    data = json.encode(errors="surrogatepass") if isinstance(json, str) else json
    marks = start = 0
    in_string = False
    for _ in range(_QUOTES_FOLLOWED):
        if (quote := data.find(b'"', start)) < 0:
            break
        if in_string:  # It goes on if an odd number of backslashes come before the quote.
            in_string = data[quote - 1] == ord("\\") and _ends_in_escape(data[start:quote])
        else:
            marks, in_string = marks + _marks(data, start, quote), True
        start = quote + 1
    return marks + _marks(data, start, len(data)) > MANY_VALUES


def _marks(data: bytes, start: int, end: int) -> int:
    return sum(data.count(mark, start, end) for mark in b",[{")


def _ends_in_escape(text: bytes) -> bool:
    return (len(text) - len(text.rstrip(b"\\"))) % 2 == 1


async def run_on_json(function: Callable[..., _T], json: str | bytes, *others: object) -> _T:
    """Calls a function that parses `json`, in the worker if that has many values."""
    return await run_if(has_many_values(json), function, json, *others)


async def run_if(is_heavy: bool, function: Callable[..., _T], *arguments: object) -> _T:
    """Calls the function in the worker if `is_heavy`, and otherwise here."""
    if not is_heavy:
        return function(*arguments)
    return await on_thread_if(True, in_worker, function, *arguments)


async def on_thread_if(is_heavy: bool, function: Callable[..., _T], *arguments: object) -> _T:
    """For a function that calls `in_worker` itself if `is_heavy`."""
    if not is_heavy:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_thread, function, *arguments)


def in_worker(function: Callable[..., _T], *arguments: object) -> _T:
    """Blocks. The function, its arguments and what it returns or raises are pickled."""
    request = pickle.dumps((function, arguments))
    with _workers.borrowed() as worker:
        if (answer := worker.ask(request)) is None:
            raise RuntimeError("The worker for large values ended without an answer.")
        result, error, grew_too_large = pickle.loads(answer)
        if grew_too_large:
            worker.close()
    if error:
        raise error
    return cast(_T, result)


def _serve(runtime: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the arguments.
    while True:
        runtime.send_bytes(_answer(runtime.recv_bytes()))


def _answer(request: bytes) -> bytes:
    result, error = None, None
    gc.disable()  # JSON has no cycles, and collections would take most of the time.
    try:
        function, arguments = pickle.loads(request)
        result = function(*arguments)
    except Exception as raised:
        error = raised.with_traceback(None)
    finally:
        gc.enable()
    return pickle.dumps((result, error, peak_memory_bytes() > _MAX_KEPT_BYTES))


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(Connection(sys.stdin.fileno()))
