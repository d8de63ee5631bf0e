"""Turns a call's Python arguments into requests, for both clients."""

import base64
import datetime
import io
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypedDict
from uuid import UUID

from toolcell.results import Dialect
from toolcell.v1 import runtime_pb2

CHUNK_BYTES = 1024 * 1024

Arguments = Mapping[str, Any] | str | None
"""Values by field name (bytes for a bytes field), or JSON text as a model wrote it."""
FileSources = Mapping[str, bytes | Path]
"""By path in the work folder: the content, or a local file to read it from."""


class Executable(bytes):
    """The content of a file that may be executed. A local file brings its own executable bit."""


class CallOptions(TypedDict, total=False):
    timeout: float | None
    """The tool's running time in seconds, apart from queueing. It can only lower the limit."""
    output_bytes: int | None
    """The most bytes of stdout and stderr together. It can only lower the limit."""
    request_id: str | None
    """Makes the call safe to repeat: a repeat gets the first call's outcome."""
    dialect: Dialect | str
    """The dialect of the schema that the arguments were written to."""
    workspace: str | None
    """From open_workspace."""
    conversation_id: str | None
    model_call_id: str | None
    script_tools: Sequence[str] | None
    """For run_script: the only tools that the script may call. By default, all the caller's."""


def execute_request(
    name: str, arguments: Arguments, options: CallOptions, files: FileSources | None = None
) -> runtime_pb2.ExecuteRequest:
    if unknown := options.keys() - CallOptions.__annotations__.keys():
        raise TypeError(f"Unexpected argument {min(unknown)!r}.")
    timeout, output_bytes = options.get("timeout"), options.get("output_bytes")
    # On the wire zero means "the default", which is the opposite of what it would ask for.
    if timeout == 0 or output_bytes == 0:
        raise ValueError("timeout and output_bytes must be above zero.")
    if not isinstance(arguments, str):
        values = {} if arguments is None else arguments
        arguments = json.dumps(values, ensure_ascii=False, separators=(",", ":"), default=_jsonable)
    request = runtime_pb2.ExecuteRequest(
        tool=name,
        # UTF-8 cannot hold a lone surrogate. As an escape, the runtime can say where it is.
        arguments_json=arguments.encode(errors="backslashreplace").decode(),
        timeout_seconds=timeout or 0,
        output_bytes=output_bytes or 0,
        request_id=options.get("request_id") or "",
        workspace_id=options.get("workspace") or "",
        conversation_id=options.get("conversation_id") or "",
        model_call_id=options.get("model_call_id") or "",
        script_tools=_script_tools(options.get("script_tools")),
    )
    if dialect := options.get("dialect"):
        request.dialect = Dialect(dialect).to_proto()
    for path, source in (files or {}).items():
        file, content = request.files.add(), read_local(source)
        assert not isinstance(content, Path)
        file.path, file.content, file.executable = path, content, isinstance(content, Executable)
    return request


def _script_tools(names: Sequence[str] | None) -> Sequence[str]:
    if isinstance(names, str):
        raise TypeError("script_tools is a list of names.")
    # On the wire an empty list means all tools. No tool has an empty name.
    return [] if names is None else names or [""]


def stream_requests(
    request: runtime_pb2.ExecuteRequest, files: FileSources | None
) -> Iterator[runtime_pb2.ExecuteStreamRequest]:
    # gRPC hides an error in a request iterator behind a bare cancellation, so check up front.
    for source in (files or {}).values():
        _open(source).close()
    return _parts(request, files or {})


def _parts(
    request: runtime_pb2.ExecuteRequest, files: FileSources
) -> Iterator[runtime_pb2.ExecuteStreamRequest]:
    yield runtime_pb2.ExecuteStreamRequest(request=request)
    for path, source in files.items():
        executable = _is_executable(source)
        with _open(source) as file:
            while True:
                data = file.read(CHUNK_BYTES)
                part = runtime_pb2.ExecuteStreamRequest()  # Filled in place, to spare a copy.
                part.file.path, part.file.data, part.file.executable = path, data, executable
                yield part
                if len(data) < CHUNK_BYTES:
                    break
    # To a server, a dropped connection looks like the end of the stream, so mark the real end.
    yield runtime_pb2.ExecuteStreamRequest(start=True)


def _is_executable(source: bytes | Path) -> bool:
    if isinstance(source, Path):
        return bool(source.stat().st_mode & stat.S_IXUSR)
    return isinstance(source, Executable)


def read_local(source: bytes | Path, max_bytes: int = sys.maxsize) -> bytes | Path:
    """A local file's content, which may be `Executable`. Its path, if it is over `max_bytes`."""
    if not isinstance(source, Path):
        return source
    with io.FileIO(source) as file:  # A buffer would double the cost of a small file.
        status = os.fstat(file.fileno())
        if status.st_size > max_bytes:
            return source
        content = file.read(status.st_size + 1)
        if len(content) != status.st_size:  # It is a pipe, or is being written.
            content += file.readall()
    return Executable(content) if status.st_mode & stat.S_IXUSR else content


def _open(source: bytes | Path) -> io.BufferedIOBase:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _jsonable(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, PurePath | UUID):
        return str(value)
    raise TypeError(f"An argument of type {type(value).__name__} cannot be sent as JSON.")
