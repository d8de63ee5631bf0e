"""Reads the body of a request, within limits of size and time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.limits import MAX_FILES, MAX_REQUEST_BYTES, MIB
from toolcell_runtime.server.http.problems import HttpError

SILENCE_SECONDS = 60
WHOLE_BODY_SECONDS = 300

_PIECE_BYTES = MIB // 4

Take = Callable[[int], None]
"""Counts bytes that are held in memory against the runtime's budget."""


async def open_body(request: web.BaseRequest, *media_types: str) -> None:
    """Checks the body's type, if any are given, and asks a client that is waiting to send it."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send the body uncompressed.")
    if media_types and request.content_type not in media_types:
        message = f"Set Content-Type to {' or '.join(media_types)}."
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


async def pieces_of(request: web.BaseRequest) -> AsyncIterator[bytes]:
    while not request.content.at_eof():
        async with _reading():
            piece = await request.content.read(_PIECE_BYTES)
        yield piece


async def read_text(pieces: AsyncIterator[bytes], take: Take) -> str:
    data = bytearray()
    async with in_time(WHOLE_BODY_SECONDS):
        async for piece in pieces:
            take(len(piece))
            data += piece
            check_size(len(data))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise malformed(f"JSON must be UTF-8, and byte {error.start:,} is not.") from None


def check_size(size: int) -> None:
    """For what is held in memory whole."""
    if size > MAX_REQUEST_BYTES:
        raise HttpError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The body is larger than {MAX_REQUEST_BYTES // MIB} MiB. For large files, send a "
            "multipart form with `Accept: text/event-stream`.",
        )


async def read_form(
    request: web.BaseRequest, take: Take
) -> AsyncIterator[str | call_pb2.FileChunk]:
    """The text of a multipart form's arguments and the chunks of its files, as they come."""
    async with _reading():
        reader = await request.multipart()
    paths: set[str] = set()
    has_arguments = False
    while True:
        async with _reading():
            part = await reader.next()
        match part:
            case None:
                return
            case BodyPartReader(name="arguments") if not has_arguments:
                has_arguments = True
                yield await read_text(_pieces_of_part(part), take)
            case BodyPartReader(name="file", filename=str(path)) if path:
                _add_path(paths, path)
                async for piece in _pieces_of_part(part):
                    yield call_pb2.FileChunk(path=path, data=piece)
            case _:
                raise malformed(
                    "A form takes one part `arguments`, and parts `file` with filenames."
                )


def _add_path(paths: set[str], path: str) -> None:
    if path in paths or path.encode(errors="replace").decode() != path:
        raise malformed(f"The filename {path[:100]!r} is given twice, or is not UTF-8.")
    if len(paths) == MAX_FILES:
        raise malformed(f"A call takes at most {MAX_FILES:,} files.")
    paths.add(path)


@asynccontextmanager
async def in_time(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"The body was still incomplete after a wait of {seconds} s, so nothing ran."
        raise HttpError(HTTPStatus.REQUEST_TIMEOUT, message) from None


async def _pieces_of_part(part: BodyPartReader) -> AsyncIterator[bytes]:
    """At least one, even if the part is empty."""
    while True:
        async with _reading():
            piece = await part.read_chunk(_PIECE_BYTES)
        yield bytes(piece)
        if part.at_eof():
            return


@asynccontextmanager
async def _reading() -> AsyncIterator[None]:
    try:
        async with in_time(SILENCE_SECONDS):
            yield
    # aiohttp's multipart reader reports bad input in all of these ways.
    except (
        web.RequestPayloadError,
        HttpProcessingError,
        ValueError,
        AssertionError,
        RuntimeError,
    ) as error:
        raise malformed(f"The body is cut short or badly framed: {str(error)[:200]}") from None
