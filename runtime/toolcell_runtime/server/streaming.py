"""The two halves of ExecuteStream: files coming in, and output and files going out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from itertools import chain
from typing import Any

from toolcell.v1 import call_pb2
from toolcell.v1.runtime_pb2 import ExecuteRequest, ExecuteStreamRequest, ExecuteStreamResponse
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.core.budget import Budget
from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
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


class Uploads(Budget):
    """Bounds what calls hold before they reach the queue, and their replies until they are read."""

    def __init__(self, max_bytes: int = _MAX_UPLOADING_BYTES) -> None:
        message = "Too much is being uploaded or waits to be read, so nothing ran. Retry shortly."
        super().__init__(max_bytes, "TOO_MANY_UPLOADS", message)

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
                        take(len(data := part.file.data))  # Each access makes a copy.
                        files.add(part.file.path, data, part.file.executable)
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
    """Holds what a slow caller has not read yet, which the call's limits bound.

    Once the call has ended, `count` is told the size of that, and later its negative. It is
    dropped if the caller then reads nothing for too long.
    """

    def __init__(self, count: Callable[[int], None] = lambda _: None) -> None:
        self._count = count
        self._counted = 0
        self._call_id = ""
        self._unsent: dict[Stream, bytearray] = {}
        self._changed = asyncio.Event()
        self._last_replies: Iterator[ExecuteStreamResponse] = iter(())
        self._silence: asyncio.TimerHandle | None = None

    def started(self, call_id: str) -> None:
        self._call_id = call_id
        self._changed.set()

    def output(self, stream: Stream, data: bytes) -> None:
        self._unsent.setdefault(stream, bytearray()).extend(data)
        self._changed.set()

    async def stream(
        self, call_id: str, execution: Coroutine[Any, Any, CallResult]
    ) -> AsyncGenerator[ExecuteStreamResponse]:
        running = asyncio.create_task(self._run(call_id, execution))
        running.add_done_callback(lambda _: self._changed.set())
        try:
            while not running.done():
                await self._changed.wait()
                self._changed.clear()
                for reply in self._drain():
                    yield reply
            answering_id = running.result()
            while (last := next(self._last_replies, None)) is not None:
                self._expect_read()
                yield last
                if last.HasField("call"):
                    return
            raise RequestError(
                ErrorCode.DEADLINE_EXCEEDED,
                "REPLY_NOT_READ",
                f"Call {answering_id} has ended, but its reply was not read for "
                f"{_SILENCE_SECONDS} s. GetCall returns it.",
                call_id=answering_id,
            )
        finally:
            running.cancel()
            self._drop()

    async def _run(self, call_id: str, execution: Coroutine[Any, Any, CallResult]) -> str:
        """Returns the id of the call that answered. Only `_last_replies` keeps its result."""
        result = (await execution).final
        # A repeat's or a fallback's output did not come here as it was written.
        if result.call.call_id != call_id:
            self.output("stdout", result.call.stdout)
            self.output("stderr", result.call.stderr)
        self._last_replies = chain(self._drain(), _files_and_call(result))
        self._counted = result.call.ByteSize() + (result.files.size if result.files else 0)
        self._count(self._counted)
        self._expect_read()
        return result.call.call_id

    def _expect_read(self) -> None:
        if self._silence:
            self._silence.cancel()
        self._silence = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._drop)

    def _drop(self) -> None:
        if self._silence:
            self._silence.cancel()
        self._count(-self._counted)
        self._counted, self._unsent, self._last_replies = 0, {}, iter(())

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


def _files_and_call(result: CallResult) -> Iterator[ExecuteStreamResponse]:
    call = call_pb2.Call()
    call.CopyFrom(result.call)  # Others may hold the original.
    executable = {file.path for file in call.files if file.executable}
    spooled = result.files
    for path, data in spooled.chunks() if spooled and call.files else _inline_chunks(call):
        reply = ExecuteStreamResponse()  # Filled in place, to spare a copy.
        reply.file.path, reply.file.data, reply.file.executable = path, data, path in executable
        yield reply
    call.stdout = call.stderr = b""
    for file in call.files:
        file.content = b""
    yield ExecuteStreamResponse(call=call)


def _inline_chunks(call: call_pb2.Call) -> Iterator[tuple[str, bytes]]:
    for file in call.files:
        for piece in _pieces(file.content) if file.size else [b""]:
            yield file.path, piece


def _pieces(data: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
