"""Wraps gRPC channels for generated stubs: each RPC carries credentials and raises RpcError.

gRPC reports UNAVAILABLE both when it never connected and when it lost the connection mid-call, but
only the first is safe to retry. So a request is sent only on a channel that is connected. One that
is not gets a health check first, and if that fails, the request is known not to have been sent.
"""

import copy
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import grpc
from typing_extensions import Self

from toolcell.endpoint import Endpoint
from toolcell.errors import translate, unreachable

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# HealthCheckRequest(service="liveness"), serialized here to spare clients a dependency.
_LIVENESS = b"\n\x08liveness"


def connect(channel: Any, address: str, timeout: float | None = None) -> float | None:
    """Connects the channel if need be, or raises RpcError. Returns what is left of `timeout`."""
    # The public alternative, `subscribe`, polls from a thread and delays closing the channel.
    if channel._channel.check_connectivity_state(False) == grpc.ChannelConnectivity.READY.value[0]:
        return timeout
    started = time.monotonic()
    with _connection_errors(address):
        channel.unary_unary(_HEALTH_CHECK)(_LIVENESS, timeout=timeout)
    return timeout and timeout - (time.monotonic() - started)


async def connect_async(channel: Any, address: str, timeout: float | None = None) -> float | None:
    """`connect`, for an asyncio channel."""
    if channel.get_state() is grpc.ChannelConnectivity.READY:
        return timeout
    started = time.monotonic()
    with _connection_errors(address):
        await channel.unary_unary(_HEALTH_CHECK)(_LIVENESS, timeout=timeout)
    return timeout and timeout - (time.monotonic() - started)


@contextmanager
def _connection_errors(address: str) -> Iterator[None]:
    """Any answer from the server, even an error, shows that the channel is connected."""
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise unreachable(address, error.details() or "") from None
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise translate(error, address) from None


class _Channel:
    """The four methods of grpc.Channel that a generated stub calls to bind its RPCs."""

    def __init__(self, endpoint: Endpoint, raw: Any) -> None:
        self._endpoint = endpoint
        self.raw = raw
        self.borrowed = False

    def for_end_user(self, end_user: str) -> Self:
        """The same connection, with another end user in each RPC's metadata."""
        other = copy.copy(self)
        other._endpoint, other.borrowed = self._endpoint.for_end_user(end_user), True
        return other

    def _bind(self, kind: str, runner: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method, run = getattr(self.raw, kind)(*args, **kwargs), getattr(self, runner)

        def invoke(request: Any, timeout: float | None = None) -> Any:
            return run(partial(method, request, metadata=self._endpoint.metadata()), timeout)

        return invoke

    unary_unary = partialmethod(_bind, "unary_unary", "_unary")
    stream_unary = partialmethod(_bind, "stream_unary", "_unary")
    unary_stream = partialmethod(_bind, "unary_stream", "_stream")
    stream_stream = partialmethod(_bind, "stream_stream", "_stream")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise translate(error, self._endpoint.address) from None


class SyncChannel(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, endpoint.open(grpc.insecure_channel, grpc.secure_channel))

    def _unary(self, send: Callable[..., Any], timeout: float | None) -> Any:
        with self._translated():
            return send(timeout=connect(self.raw, self._endpoint.address, timeout))

    def _stream(self, send: Callable[..., Any], timeout: float | None) -> Iterator[Any]:
        call = send(timeout=connect(self.raw, self._endpoint.address, timeout))
        try:
            with self._translated():
                yield from call
        finally:
            call.cancel()


class AsyncChannel(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        raw = endpoint.open(grpc.aio.insecure_channel, grpc.aio.secure_channel)
        super().__init__(endpoint, raw)

    async def _unary(self, send: Callable[..., Any], timeout: float | None) -> Any:
        timeout = await connect_async(self.raw, self._endpoint.address, timeout)
        with self._translated():
            return await send(timeout=timeout)

    async def _stream(self, send: Callable[..., Any], timeout: float | None) -> AsyncIterator[Any]:
        call = send(timeout=await connect_async(self.raw, self._endpoint.address, timeout))
        try:
            with self._translated():
                async for reply in call:
                    yield reply
        finally:
            call.cancel()
