"""One call's record, and its files."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from toolcell.v1 import audit_pb2
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route


async def record(visit: Visit, call_id: str) -> Any:
    query = audit_pb2.GetRecordRequest(call_id=call_id)
    return await visit.client.service(AuditStub).GetRecord(query, RPC_SECONDS)


async def show(visit: Visit) -> Response:
    found = await record(visit, visit.path["call_id"])
    response = await visit.render("call", found=found)
    if not found.record.outcome.outcome:
        response.headers["refresh"] = "1"
    return response


async def download(visit: Visit) -> Response:
    """Always a download: a tool wrote it, so as a page it could act with the user's rights."""
    query = audit_pb2.ReadFileRequest(
        call_id=visit.path["call_id"],
        path=visit.request.query_params.get("path", ""),
        sent=bool(visit.asked("sent")),
    )
    parts = visit.client.service(AuditStub).ReadFile(query)
    first = await anext(parts)  # An error comes here, while a page can still report it.

    async def contents() -> AsyncIterator[bytes]:
        async with aclosing(parts):
            yield first.data
            async for part in parts:
                yield part.data

    name = quote(posixpath.basename(query.path), safe="")
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
    return StreamingResponse(contents(), headers=headers, media_type="application/octet-stream")


ROUTES = [route("/calls/{call_id}", show), route("/calls/{call_id}/file", download)]
