"""Tells a repeat of a request from another request that has the same request id."""

import hashlib
from collections.abc import Iterable

import msgspec
from google.protobuf.message import Message

from toolcell.v1 import call_pb2, runtime_pb2
from toolcell_runtime.contracts import Contract, Invalid


def fingerprint(
    request: runtime_pb2.ExecuteRequest, message: Message | None, files: Iterable[call_pb2.File]
) -> bytes:
    """Equal for two requests that differ only in the spacing and order of their JSON.

    `message` holds the arguments of a typed method. The ledger stores the result, so the recipe
    must never change.
    """
    if message is not None:
        arguments = message.SerializePartialToString(deterministic=True)
    else:
        text = request.arguments_json or "{}"
        try:
            arguments = msgspec.json.encode(msgspec.json.decode(text), order="sorted")
        except (msgspec.MsgspecError, RecursionError):
            arguments = text.encode()
    parts = [request.tool, request.workspace_id, arguments]
    parts += sorted(f"{file.sha256} {file.path}" for file in files)
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


async def validated_fingerprint(
    contract: Contract,
    request: runtime_pb2.ExecuteRequest,
    message: Message | None,
    files: Iterable[call_pb2.File],
) -> bytes | None:
    """The fingerprint of the request as the tool would get it, or None if it is not valid.

    It is equal for requests that spell the same arguments in different ways: 70 and 70.0, a default
    that is given or left out, JSON and a typed message.
    """
    try:
        if message is not None:
            values = await contract.checked(message.ByteSize(), contract.arguments_from, message)
        else:
            text = request.arguments_json
            values = await contract.checked(
                len(text), contract.decode_arguments, text, request.dialect
            )
    except Invalid:
        return None
    validated = runtime_pb2.ExecuteRequest(
        tool=request.tool, workspace_id=request.workspace_id, arguments_json=values.json.decode()
    )
    return fingerprint(validated, None, files)
