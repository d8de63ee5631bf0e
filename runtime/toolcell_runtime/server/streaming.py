"""The two halves of ExecuteStream: files coming in, and output and files going out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from typing import Any

from toolcell.v1 import call_pb2
from toolcell.v1.runtime_pb2 import ExecuteRequest, ExecuteStreamRequest, ExecuteStreamResponse
from toolcell_runtime.calls.flight import Flight
from toolcell_runtime.errors import malformed
from toolcell_runtime.files import BadPath, Files, TooLarge
from toolcell_runtime.limits import CHUNK_BYTES, MAX_STREAMED_FILE_BYTES
from toolcell_runtime.sandbox import Stream

_ORDER = "ExecuteStream takes one request, then file chunks, then `start`."
_PATIENCE_SECONDS = 60


async def read_first(parts: AsyncIterator[ExecuteStreamRequest]) -> ExecuteRequest:
    part = await _next(parts)
    if not part.HasField("request"):
        raise malformed(_ORDER)
    return part.request


async def read_files(
    request: ExecuteRequest, parts: AsyncIterator[ExecuteStreamRequest]
) -> Files | None:
    try:
        files = Files.taken_from(request) or Files(0)
        files.max_bytes = MAX_STREAMED_FILE_BYTES
        while (part := await _next(parts)).HasField("file"):
            files.add(part.file.path, part.file.data)
    except (BadPath, TooLarge) as error:
        raise malformed(str(error)) from None
    if not part.start:
        raise malformed(_ORDER)
    return files or None


async def _next(parts: AsyncIterator[ExecuteStreamRequest]) -> ExecuteStreamRequest:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await anext(parts)
    except StopAsyncIteration:
        raise malformed(f"The stream ended early, so nothing ran. {_ORDER}") from None
    except TimeoutError:
        raise malformed(f"Nothing came for {_PATIENCE_SECONDS} s. {_ORDER}") from None


class Replies:
    """Holds what a slow caller has not read yet, which the output limit bounds."""

    def __init__(self) -> None:
        self._call_id = ""
        self._unsent: dict[Stream, bytearray] = {}
        self._news = asyncio.Event()

    def started(self, call_id: str) -> None:
        self._call_id = call_id
        self._news.set()

    def output(self, stream: Stream, data: bytes) -> None:
        self._unsent.setdefault(stream, bytearray()).extend(data)
        self._news.set()

    async def of(
        self, flight: Flight, execution: Coroutine[Any, Any, call_pb2.Call]
    ) -> AsyncGenerator[ExecuteStreamResponse]:
        running = asyncio.create_task(execution)
        running.add_done_callback(lambda _: self._news.set())
        try:
            while not running.done():
                await self._news.wait()
                self._news.clear()
                for reply in self._take():
                    yield reply
        finally:
            running.cancel()
        call = call_pb2.Call()
        call.CopyFrom(running.result())  # Others may hold the original.
        # A repeat's or a fallback's output was not heard here as it was written.
        heard = call.call_id == flight.intent.call_id
        if not heard:
            self.output("stdout", call.stdout)
            self.output("stderr", call.stderr)
        for reply in self._take():
            yield reply
        spooled = flight.files_out if heard else None
        for path, data in spooled.chunks() if spooled and call.files else _kept_chunks(call):
            yield ExecuteStreamResponse(file=call_pb2.FileChunk(path=path, data=data))
        call.stdout = call.stderr = b""
        for file in call.files:
            file.content = b""
        yield ExecuteStreamResponse(call=call)

    def _take(self) -> Iterator[ExecuteStreamResponse]:
        call_id, self._call_id = self._call_id, ""
        if call_id:
            yield ExecuteStreamResponse(call_id=call_id)
        unsent, self._unsent = self._unsent, {}
        for stream, data in unsent.items():
            for piece in _pieces(data):
                reply = ExecuteStreamResponse()
                setattr(reply, stream, piece)
                yield reply


def _kept_chunks(call: call_pb2.Call) -> Iterator[tuple[str, bytes]]:
    for file in call.files:
        for piece in _pieces(file.content) if file.size else [b""]:
            yield file.path, piece


def _pieces(data: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
