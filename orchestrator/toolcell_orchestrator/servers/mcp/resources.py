"""Files as MCP resources: those that a call returned, and those in a connection's workspace.

A URI grants nothing. The runtime gives a call or a workspace only to its owner.
"""

import base64
import mimetypes
import posixpath
from contextlib import suppress
from urllib.parse import quote, unquote

import mcp_types as types
from mcp.shared.exceptions import MCPError

from toolcell import AsyncClient, Call

MAX_LINKS = 50
MAX_READ_BYTES = 64 * 1024 * 1024
_CALLS = "toolcell://calls/"
WORKSPACE = "toolcell://workspace/"


def of_call(call: Call) -> list[types.Resource]:
    folder = f"{_CALLS}{quote(call.call_id, safe='')}/"
    return [_resource(folder, path, len(data)) for path, data in call.files.items()]


async def of_workspace(client: AsyncClient, workspace_id: str) -> list[types.Resource]:
    entries = await client.workspace(id=workspace_id).list()
    return [_resource(WORKSPACE, each.path, each.size) for each in entries if each.kind == "file"]


def links_to(resources: list[types.Resource]) -> list[types.ResourceLink]:
    return [
        types.ResourceLink(uri=each.uri, name=each.name, mime_type=each.mime_type, size=each.size)
        for each in resources[:MAX_LINKS]
    ]


async def read_from_call(client: AsyncClient, uri: str) -> types.ReadResourceResult:
    call_id, _, path = map(unquote, uri.removeprefix(_CALLS).partition("/"))
    if not (uri.startswith(_CALLS) and call_id):
        raise not_found(uri)
    call = await client.get_call(call_id)
    if path not in call.files:
        raise not_found(uri)
    return _contents(uri, call.files[path], executable=path in call.executable)


async def read_from_workspace(
    client: AsyncClient, workspace_id: str, uri: str
) -> types.ReadResourceResult:
    workspace = client.workspace(id=workspace_id)
    folder, name = posixpath.split(path := unquote(uri.removeprefix(WORKSPACE)))
    entries = await workspace.list(folder or ".", recursive=False)
    if not (entry := next((e for e in entries if (e.path, e.kind) == (name, "file")), None)):
        raise not_found(uri)
    if entry.size > MAX_READ_BYTES:
        message = f"The file is over {MAX_READ_BYTES >> 20} MiB. Compress it, or split it."
        raise MCPError(types.INVALID_PARAMS, message)
    return _contents(uri, await workspace.get(path), executable=bool(entry.mode & 0o100))


def not_found(uri: str) -> MCPError:
    return MCPError(types.INVALID_PARAMS, f"There is no file at {uri[:2000]!r}.")


def _resource(folder: str, path: str, size: int) -> types.Resource:
    uri = folder + quote(path)
    return types.Resource(uri=uri, name=path, mime_type=_media_type(uri), size=size)


def _media_type(uri: str) -> str:
    media_type, compression = mimetypes.guess_type(posixpath.basename(uri))
    return media_type if media_type and not compression else "application/octet-stream"


def _contents(uri: str, data: bytes, *, executable: bool) -> types.ReadResourceResult:
    """As text if it is UTF-8, since many hosts show a model only text."""
    fields = {
        "uri": uri,
        "mimeType": _media_type(uri),
        "_meta": {"toolcell/executable": executable},
    }
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            text = types.TextResourceContents.model_validate(fields | {"text": data.decode()})
            return types.ReadResourceResult(contents=[text], cache_scope="private")
    encoded = base64.b64encode(data).decode()
    blob = types.BlobResourceContents.model_validate(fields | {"blob": encoded})
    return types.ReadResourceResult(contents=[blob], cache_scope="private")
