"""The docker package's blocking calls, made awaitable and bounded in time."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

import docker
from docker.errors import APIError

from toolcell_runtime.sandbox.engines.engine import EngineError

T = TypeVar("T")


class Rejected(EngineError):
    """The engine answered, with an error."""

    def __init__(self, error: APIError) -> None:
        super().__init__(f"Docker said: {error.explanation}")
        self.status = error.status_code


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """A daemon thread each, since one stuck on a stalled engine must hold up nothing, even exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="docker", daemon=True).start()
    return asyncio.wrap_future(future)


async def ask(work: Callable[[], T], seconds: float) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await in_thread(work)
    except APIError as error:
        raise Rejected(error) from error
    except TimeoutError as error:
        raise EngineError(f"The Docker engine did not answer within {seconds:g} s.") from error
    except (OSError, docker.errors.DockerException) as error:
        raise EngineError("The Docker engine does not answer.") from error
