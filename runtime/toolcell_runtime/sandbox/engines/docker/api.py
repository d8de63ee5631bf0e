"""The docker package's blocking calls, made awaitable and bounded in time."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

import docker

from toolcell_runtime.sandbox.engines.engine import EngineError

T = TypeVar("T")


class ApiError(EngineError):
    """Docker answered with an error status."""

    def __init__(self, error: docker.errors.APIError) -> None:
        super().__init__(f"Docker said: {error.explanation}")
        self.status = error.status_code


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Uses a new daemon thread, so that a call stuck on Docker blocks neither others nor exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="docker", daemon=True).start()
    return asyncio.wrap_future(future)


async def call_docker(work: Callable[[], T], seconds: float) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await in_thread(work)
    except docker.errors.APIError as error:
        raise ApiError(error) from error
    except TimeoutError as error:
        raise EngineError(f"The Docker engine did not answer within {seconds:g} s.") from error
    except (OSError, docker.errors.DockerException) as error:
        raise EngineError("The Docker engine does not answer.") from error
