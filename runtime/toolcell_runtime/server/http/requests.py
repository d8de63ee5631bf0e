"""Builds an RPC's request from the path, query, headers and body of an HTTP request."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from aiohttp import web
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.server.http import bodies, mapping
from toolcell_runtime.server.http.routes import JSON, MULTIPART, Body, Route, percent_decoded

Form = AsyncIterator[str | call_pb2.FileChunk]


async def read_request(
    request: web.BaseRequest,
    route: Route,
    in_path: Mapping[str, str],
    headers: Mapping[str, str],
    take: bodies.Take,
) -> Message | AsyncIterator[Message]:
    """The request message, or the stream of them if the RPC takes one."""
    fields = {**in_path, **query_fields(route, request.rel_url.raw_query_string)}
    form = None
    if request.body_exists and route.takes_form and request.content_type == MULTIPART:
        await bodies.open_body(request)
        form = bodies.read_form(request, take)
    elif request.body_exists:
        bodies.check_size(request.content_length or 0)
        await bodies.open_body(request, JSON)
        fields |= body_fields(route, await bodies.read_text(bodies.pieces_of(request), take))
    if "idempotency-key" in headers and route.body is not Body.NOTHING:
        _set_request_id(route, fields, headers["idempotency-key"])
    message = GetMessageClass(route.request_type)(**fields)
    if route.method.client_streaming:
        return _stream(route, message, form)
    if form:
        await _attach(message, form, take)
    return message


def query_fields(route: Route, raw_query: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for pair in filter(None, raw_query.replace("+", " ").split("&")):
        name, _, text = map(percent_decoded, pair.partition("="))
        if not (field := route.query_fields.get(name)):
            known = ", ".join(route.query_fields) or "none"
            raise malformed(f"{name[:100]!r} is not a query parameter here. It takes {known}.")
        if name in fields:
            raise malformed(f"The query parameter {name} is given twice.")
        try:
            kind = mapping.field_type(field, mapping.request_type)
            fields[name] = mapping.to_proto(field, msgspec.convert(text, kind, strict=False))
        except msgspec.ValidationError as error:
            raise malformed(f"The query parameter {name}: {str(error)[:200]}.") from None
    return fields


def body_fields(route: Route, text: str) -> dict[str, Any]:
    if route.body is Body.ARGUMENTS:
        return {"arguments_json": text}  # The call checks them, and records it if they are bad.
    if route.body is Body.NOTHING:
        # Many clients send an empty object with every POST.
        if "".join(text.split(maxsplit=2)) not in ("", "{}"):
            raise malformed("This request takes no body. Its options go in the query.")
        return {}
    kind = route.body_type
    try:
        return mapping.to_fields(route.request_type, msgspec.json.decode(text or "{}", type=kind))
    except (msgspec.DecodeError, RecursionError) as error:
        raise malformed(f"The body is not a {kind.__name__}: {str(error)[:200]}.") from None


def _set_request_id(route: Route, fields: dict[str, Any], header: str) -> None:
    if "request_id" not in route.request_type.fields_by_name:
        return
    # The standard quotes the key, and most clients do not.
    key = header[1:-1] if len(header) > 1 and header[0] == header[-1] == '"' else header
    if not key:
        raise malformed("Idempotency-Key is empty, so it could not keep a repeat from running.")
    if fields.setdefault("request_id", key) != key:
        raise malformed("Idempotency-Key and request_id differ. Give only one of them.")


async def _attach(message: Any, form: Form, take: bodies.Take) -> None:
    contents: dict[str, bytearray] = {}
    size = 0
    async with bodies.in_time(bodies.WHOLE_BODY_SECONDS):
        async for item in form:
            if isinstance(item, str):
                message.arguments_json = item
            else:
                bodies.check_size(size := size + len(item.data))
                take(len(item.data))
                contents.setdefault(item.path, bytearray()).extend(item.data)
    for path, content in contents.items():
        message.files.add(path=path, content=bytes(content))


async def _stream(route: Route, opening: Any, form: Form | None) -> AsyncIterator[Message]:
    """A streamed request's fields are the opening message, a chunk, and a flag that ends it."""
    part = GetMessageClass(route.method.input_type)
    first, chunk, last = (field.name for field in route.method.input_type.fields)
    item = await anext(form, None) if form else None
    if isinstance(item, str):
        opening.arguments_json = item
    yield part(**{first: opening})
    if isinstance(item, call_pb2.FileChunk):
        yield part(**{chunk: item})
    while form and (item := await anext(form, None)) is not None:
        if isinstance(item, str):
            raise malformed("When events are asked for, `arguments` must be the form's first part.")
        yield part(**{chunk: item})
    yield part(**{last: True})
