"""What generated stubs are built on: channels that add credentials and raise RpcError."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import grpc

from toolcell.endpoint import Endpoint
from toolcell.errors import translate


class _Channel:
    def __init__(self, endpoint: Endpoint, raw: Any) -> None:
        self._endpoint = endpoint
        self.raw = raw

    def _method(self, kind: str, finish: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method, finisher = getattr(self.raw, kind)(*args, **kwargs), getattr(self, finish)

        def invoke(request: Any, timeout: float | None = None) -> Any:
            metadata = self._endpoint.metadata()
            return finisher(lambda: method(request, timeout=timeout, metadata=metadata))

        return invoke

    unary_unary = partialmethod(_method, "unary_unary", "_one")
    stream_unary = partialmethod(_method, "stream_unary", "_one")
    unary_stream = partialmethod(_method, "unary_stream", "_many")
    stream_stream = partialmethod(_method, "stream_stream", "_many")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise translate(error, self._endpoint.address) from None


class SyncChannel(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, endpoint.open(grpc.insecure_channel, grpc.secure_channel))

    def _one(self, start: Callable[[], Any]) -> Any:
        with self._translated():
            return start()

    def _many(self, start: Callable[[], Any]) -> Iterator[Any]:
        call = start()
        try:
            with self._translated():
                yield from call
        finally:
            call.cancel()


class AsyncChannel(_Channel):
    def __init__(self, endpoint: Endpoint) -> None:
        raw = endpoint.open(grpc.aio.insecure_channel, grpc.aio.secure_channel)
        super().__init__(endpoint, raw)

    async def _one(self, start: Callable[[], Any]) -> Any:
        with self._translated():
            return await start()

    async def _many(self, start: Callable[[], Any]) -> AsyncIterator[Any]:
        call = start()
        try:
            with self._translated():
                async for reply in call:
                    yield reply
        finally:
            call.cancel()
