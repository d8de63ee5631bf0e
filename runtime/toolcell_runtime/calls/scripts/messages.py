"""What a script and the runtime say to each other. Nothing in a request says who is asking.

A connection takes one request at a time. Each message is a 4-byte length and then JSON.
"""

from typing import Annotated

import msgspec

from toolcell import Outcome
from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.files import Files
from toolcell_runtime.sandbox import Tunnel

_LENGTH_BYTES = 4
_Name = Annotated[str, msgspec.Meta(max_length=256)]


class _Request(msgspec.Struct, tag_field="op", forbid_unknown_fields=True):
    pass


class CallTool(_Request, tag="call"):
    tool: _Name
    arguments: msgspec.Raw
    files: dict[str, bytes] = {}


class DescribeTool(_Request, tag="describe"):
    name: _Name


class SearchTools(_Request, tag="search"):
    text: str
    limit: int = 5


class ListTools(_Request, tag="list"):
    pass


class GetLimits(_Request, tag="limits"):
    pass


Request = CallTool | DescribeTool | SearchTools | ListTools | GetLimits
_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)


def decode(data: bytes) -> Request:
    """Raises RequestError."""
    try:
        data.decode()  # The arguments are kept as raw JSON, in which nothing else checks this.
        return _decoder.decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise malformed(f"The request is malformed: {str(error)[:200]}") from None


def encode(reply: object) -> bytes:
    data = msgspec.json.encode(reply)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def call_reply(call: call_pb2.Call, files: Files | None = None) -> object:
    return {
        "call_id": call.call_id,
        "outcome": Outcome.from_proto(call.outcome).value,
        "error": call.error,
        "result": msgspec.Raw(call.result_json or "{}"),
        "stdout": call.stdout.decode(errors="backslashreplace"),
        "stderr": call.stderr.decode(errors="backslashreplace"),
        "files": {f.path: f.content for f in files.describe(content=True)} if files else {},
    }


class Reader:
    """Reads one connection's messages. Its methods raise ConnectionError at the end."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._held = bytearray()

    async def next_length(self) -> int:
        return int.from_bytes(await self.read(_LENGTH_BYTES))

    async def read(self, size: int) -> bytes:
        while len(self._held) < size:
            if not (data := await self._tunnel.read()):
                raise ConnectionResetError
            self._held += data
        data = bytes(self._held[:size])
        del self._held[:size]
        return data
