"""The two halves of ExecuteStream: files coming in, and output and files going out."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from toolcell.v1 import call_pb2
from toolcell.v1.runtime_pb2 import ExecuteRequest, ExecuteStreamRequest, ExecuteStreamResponse
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.errors import malformed, overloaded
from toolcell_runtime.core.files import BadPath, Files, TooLarge
from toolcell_runtime.core.limits import CHUNK_BYTES, MAX_STREAMED_FILE_BYTES, MIB
from toolcell_runtime.sandbox import Stream

_ORDER = "ExecuteStream takes one request, then file chunks, then `start`."
_SILENCE_SECONDS = 60
_UPLOAD_SECONDS = 3600
_MAX_UPLOADING_BYTES = 4096 * MIB
_STREAM_BYTES = MIB // 4  # Charged for each, so that their number is bounded too.


async def read_first(parts: AsyncIterator[ExecuteStreamRequest]) -> ExecuteRequest:
    part = await _next(parts)
    if not part.HasField("request"):
        raise malformed(_ORDER)
    return part.request


class Uploads:
    """Bounds what calls hold before they reach the queue. One caller can take half of it."""

    def __init__(self, max_bytes: int = _MAX_UPLOADING_BYTES) -> None:
        self._max_bytes = max_bytes
        self._held: Counter[str] = Counter()

    @contextmanager
    def reserving(self, caller: str) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts bytes as held until the block ends, or refuses them."""
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            if max(self._held.total() + size, 2 * (self._held[caller] + size)) > self._max_bytes:
                message = "Too much is being uploaded at once, so nothing ran. Retry shortly."
                raise overloaded("TOO_MANY_UPLOADS", message)
            self._held[caller] += size
            taken += size

        try:
            yield take
        finally:
            self._held[caller] -= taken

    async def read(
        self, caller: str, request: ExecuteRequest, parts: AsyncIterator[ExecuteStreamRequest]
    ) -> Files | None:
        try:
            with self.reserving(caller) as take:
                take(request.ByteSize() + _STREAM_BYTES)
                files = Files.taken_from(request) or Files(0)
                files.max_bytes = MAX_STREAMED_FILE_BYTES
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    while (part := await _next(parts)).HasField("file"):
                        take(len(part.file.data))
                        files.add(part.file.path, part.file.data, part.file.executable)
        except (BadPath, TooLarge) as error:
            raise malformed(str(error)) from None
        except TimeoutError:
            raise malformed(f"The upload took over {_UPLOAD_SECONDS:,} s.") from None
        if not part.start:
            raise malformed(_ORDER)
        return files or None


async def _next(parts: AsyncIterator[ExecuteStreamRequest]) -> ExecuteStreamRequest:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await anext(parts)
    except StopAsyncIteration:
        raise malformed(f"The stream ended early, so nothing ran. {_ORDER}") from None
    except TimeoutError:
        raise malformed(f"Nothing came for {_SILENCE_SECONDS} s. {_ORDER}") from None


class ReplyBuffer:
    """Holds what a slow caller has not read yet, which the output limit bounds."""

    def __init__(self) -> None:
        self._call_id = ""
        self._unsent: dict[Stream, bytearray] = {}
        self._changed = asyncio.Event()

    def started(self, call_id: str) -> None:
        self._call_id = call_id
        self._changed.set()

    def output(self, stream: Stream, data: bytes) -> None:
        self._unsent.setdefault(stream, bytearray()).extend(data)
        self._changed.set()

    async def stream(
        self, call_id: str, execution: Coroutine[Any, Any, CallResult]
    ) -> AsyncGenerator[ExecuteStreamResponse]:
        running = asyncio.create_task(execution)
        running.add_done_callback(lambda _: self._changed.set())
        try:
            while not running.done():
                await self._changed.wait()
                self._changed.clear()
                for reply in self._drain():
                    yield reply
        finally:
            running.cancel()
        result, call = running.result(), call_pb2.Call()
        call.CopyFrom(result.final.call)  # Others may hold the original.
        # A repeat's or a fallback's output did not come here as it was written.
        streamed = call.call_id == call_id
        if not streamed:
            self.output("stdout", call.stdout)
            self.output("stderr", call.stderr)
        for reply in self._drain():
            yield reply
        executable = {file.path for file in call.files if file.executable}
        spooled = result.final.files
        for path, data in spooled.chunks() if spooled and call.files else _inline_chunks(call):
            chunk = call_pb2.FileChunk(path=path, data=data, executable=path in executable)
            yield ExecuteStreamResponse(file=chunk)
        call.stdout = call.stderr = b""
        for file in call.files:
            file.content = b""
        yield ExecuteStreamResponse(call=call)

    def _drain(self) -> Iterator[ExecuteStreamResponse]:
        call_id, self._call_id = self._call_id, ""
        if call_id:
            yield ExecuteStreamResponse(call_id=call_id)
        unsent, self._unsent = self._unsent, {}
        for stream, data in unsent.items():
            for piece in _pieces(data):
                reply = ExecuteStreamResponse()
                setattr(reply, stream, piece)
                yield reply


def _inline_chunks(call: call_pb2.Call) -> Iterator[tuple[str, bytes]]:
    for file in call.files:
        for piece in _pieces(file.content) if file.size else [b""]:
            yield file.path, piece


def _pieces(data: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
