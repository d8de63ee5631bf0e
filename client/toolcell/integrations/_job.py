"""Runs one call until it has ended, from blocking code or from any event loop."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import grpc

from toolcell.client import Client
from toolcell.errors import RpcError
from toolcell.results import Call, Outcome
from toolcell.retries import IN_DOUBT, retry_delay

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_CANCEL_AGAIN_SECONDS = 0.05


class Job:
    """One call, which is retried after a transient error and cancelled if its caller is.

    `send` must be safe to repeat. `identity` is the `request_id` or `call_id` that cancels it.
    With `wait`, a call that needs approval is followed until it has ended.
    """

    def __init__(
        self, client: Client, send: Callable[[], Call], *, wait: bool, **identity: str
    ) -> None:
        self._client, self._send, self._wait, self._identity = client, send, wait, identity
        self._cancelled, self._finished = threading.Event(), threading.Event()

    def run(self) -> Call:
        try:
            return self._follow()
        except KeyboardInterrupt:
            self._cancel()
            raise

    async def arun(self) -> Call:
        try:
            return await in_thread(self._follow)
        except asyncio.CancelledError:
            # A call with a request id outlives its RPC, so the runtime has to be told.
            await in_thread(self._cancel)
            raise

    def _follow(self) -> Call:
        try:
            call = with_retries(self._send, self._cancelled)
            if self._wait and call.outcome in (Outcome.PENDING_APPROVAL, Outcome.RUNNING):
                call = with_retries(partial(self._client.wait_call, call.call_id), self._cancelled)
            return call
        finally:
            self._finished.set()

    def _cancel(self) -> None:
        self._cancelled.set()
        while True:
            finished = self._finished.is_set()
            try:
                self._client.cancel_call(**self._identity)
                return
            except RpcError as error:
                if error.code is not grpc.StatusCode.NOT_FOUND:
                    log.warning("The call with %s may still run: %s", self._identity, error)
                    return
            if finished:
                return
            # The cancellation has overtaken the call, or has reached another replica.
            self._finished.wait(_CANCEL_AGAIN_SECONDS)


def require_blocking(client: Client) -> Client:
    if not isinstance(client, Client):
        raise TypeError("Pass a toolcell.Client. It serves async code too, without blocking.")
    return client


def with_retries(rpc: Callable[[], _T], stop: threading.Event | None = None) -> _T:
    """Repeats an RPC after transient errors, unless `stop` is set."""
    retries, doubt = 0, None
    while True:
        try:
            return rpc()
        except RpcError as error:
            if error.code in IN_DOUBT:
                doubt = error
            delay = retry_delay(error, retries)
            if delay is None or (stop or threading.Event()).wait(delay):
                # The last error may say that nothing ran, though an earlier attempt did.
                raise doubt or error from None
        retries += 1


def in_thread(function: Callable[[], _T]) -> "asyncio.Future[_T]":
    """Runs the function to its end in a new thread, which continues the current trace.

    The event loop's own threads are few, and calls that wait for approval would use them all.
    """
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return asyncio.wrap_future(future)
