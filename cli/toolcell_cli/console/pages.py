"""The console's pages. Each is a few RPCs made with the user's own rights, and a template."""

import posixpath
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from toolcell import AsyncClient, RpcError
from toolcell.v1 import (
    approvals_pb2,
    approvals_pb2_grpc,
    audit_pb2,
    audit_pb2_grpc,
    status_pb2,
    status_pb2_grpc,
    traces_pb2,
    traces_pb2_grpc,
)
from toolcell_cli.audit.filters import OUTCOME_NUMBERS
from toolcell_cli.console import jinja
from toolcell_cli.console.run import Run

MAX_FORM_BYTES = 32 * 1024
RPC_SECONDS = 30

PERIODS = {"15 minutes": 900, "hour": 3600, "day": 86_400, "week": 7 * 86_400}

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 403,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
}


class Pages:
    """The request handlers, one for each route. They keep no state between requests."""

    def __init__(self, client: AsyncClient, base: str) -> None:
        self._base = base
        self._templates = jinja.environment(base)
        self._traces = client.service(traces_pb2_grpc.TracesStub)
        self._audit = client.service(audit_pb2_grpc.AuditStub)
        self._approvals = client.service(approvals_pb2_grpc.ApprovalsStub)
        self._status = client.service(status_pb2_grpc.StatusStub)

    def app(self) -> Starlette:
        routes = [
            Route("/", RedirectResponse(f"{self._base}/runs")),
            Route("/runs", self.runs),
            Route("/runs/{trace_id}", self.run),
            Route("/calls", self.calls),
            Route("/calls/{call_id}", self.call),
            Route("/calls/{call_id}/file", self.file),
            Route("/approvals", self.approvals),
            Route("/approvals/{call_id}", self.approval),
            Route("/approvals/{call_id}", self.decide, methods=["POST"]),
            Route("/tools", self.tools),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
        ]
        return Starlette(
            routes=[Mount(self._base, routes=routes)],
            exception_handlers={RpcError: self.failure, HTTPException: self.failure},
        )

    async def runs(self, request: Request) -> Response:
        if trace_id := _query_value(request, "trace"):
            return RedirectResponse(f"{self._base}/runs/{quote(trace_id, safe='')}", 303)
        query = traces_pb2.ListTracesRequest(
            caller=_query_value(request, "caller"),
            errors_only=bool(_query_value(request, "failed")),
            page_token=_query_value(request, "page"),
        )
        page = await self._traces.ListTraces(query, RPC_SECONDS)
        return await self._page(
            request, "runs", traces=page.traces, older=_next_page_link(request, page)
        )

    async def run(self, request: Request) -> Response:
        query = traces_pb2.GetTraceRequest(
            trace_id=request.path_params["trace_id"], caller=_query_value(request, "caller")
        )
        found = await self._traces.GetTrace(query, RPC_SECONDS)
        run = Run(found.spans)
        records = {}
        for card in run.cards:
            # Without the audit right, the page still has the timings.
            with suppress(RpcError):
                records[card.call_id] = await self._record(card.call_id)
        return await self._page(request, "run", run=run, records=records, truncated=found.truncated)

    async def calls(self, request: Request) -> Response:
        chosen = audit_pb2.RecordFilter(
            tool=_query_value(request, "tool"),
            caller=_query_value(request, "caller"),
            trace_id=_query_value(request, "trace").lower(),
            outcome=_choice(request, "outcome", OUTCOME_NUMBERS),
        )
        if seconds := _choice(request, "period", PERIODS):
            chosen.since_unix_nano = time.time_ns() - seconds * 10**9
        query = audit_pb2.ListRecordsRequest(
            filter=chosen, page_token=_query_value(request, "page")
        )
        page = await self._audit.ListRecords(query, RPC_SECONDS)
        return await self._page(
            request,
            "calls",
            records=page.records,
            older=_next_page_link(request, page),
            outcomes=OUTCOME_NUMBERS,
            periods=PERIODS,
        )

    async def call(self, request: Request) -> Response:
        found = await self._record(request.path_params["call_id"])
        response = await self._page(request, "call", found=found)
        if not found.record.outcome.outcome:
            response.headers["refresh"] = "1"
        return response

    async def file(self, request: Request) -> Response:
        """Always a download: a tool wrote it, so as a page it could act with the user's rights."""
        query = audit_pb2.ReadFileRequest(
            call_id=request.path_params["call_id"],
            path=request.query_params.get("path", ""),
            sent=bool(_query_value(request, "sent")),
        )
        parts = self._audit.ReadFile(query)
        first = await anext(parts)  # An error comes here, while a page can still report it.

        async def contents() -> AsyncIterator[bytes]:
            async with aclosing(parts):
                yield first.data
                async for part in parts:
                    yield part.data

        name = quote(posixpath.basename(query.path), safe="")
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
        return StreamingResponse(contents(), headers=headers, media_type="application/octet-stream")

    async def approvals(self, request: Request) -> Response:
        query = approvals_pb2.ListApprovalsRequest(page_token=_query_value(request, "page"))
        page = await self._approvals.ListApprovals(query, RPC_SECONDS)
        return await self._page(
            request, "approvals", calls=page.calls, whole=False, more=_next_page_link(request, page)
        )

    async def approval(self, request: Request) -> Response:
        query = approvals_pb2.GetApprovalRequest(call_id=request.path_params["call_id"])
        found = await self._approvals.GetApproval(query, RPC_SECONDS)
        return await self._page(request, "approvals", calls=[found.call], whole=True, more="")

    async def decide(self, request: Request) -> Response:
        form, call_id = await _form(request), request.path_params["call_id"]
        decision, comment = form.get("decision"), form.get("comment", "")
        if decision == "approved":
            yes = approvals_pb2.ApproveCallRequest(call_id=call_id, comment=comment)
            if error := (await self._approvals.ApproveCall(yes, RPC_SECONDS)).error:
                raise HTTPException(409, f"The call did not run. {error}")
        elif decision == "denied":
            no = approvals_pb2.DenyCallRequest(call_id=call_id, comment=comment)
            await self._approvals.DenyCall(no, RPC_SECONDS)
        else:
            raise HTTPException(400, "Choose Approve or Deny.")
        return RedirectResponse(f"{self._base}/approvals?{urlencode({decision: call_id})}", 303)

    async def tools(self, request: Request) -> Response:
        status = await self._status.GetStatus(status_pb2.GetStatusRequest(), RPC_SECONDS)
        return await self._page(request, "tools", status=status)

    async def failure(self, request: Request, error: Exception) -> Response:
        if isinstance(error, RpcError):
            status, message = _HTTP_STATUS.get(error.code, 502), str(error)
        else:
            assert isinstance(error, HTTPException)
            status, message = error.status_code, error.detail
        response = await self._page(request, "failure", status=status, message=message)
        response.status_code = status
        return response

    async def _record(self, call_id: str) -> Any:
        return await self._audit.GetRecord(audit_pb2.GetRecordRequest(call_id=call_id), RPC_SECONDS)

    async def _page(self, request: Request, name: str, **values: object) -> Response:
        waiting = ""
        with suppress(RpcError):
            query = approvals_pb2.ListApprovalsRequest(page_size=9)
            page = await self._approvals.ListApprovals(query, 2)
            if page.calls:
                waiting = f"{len(page.calls)}{'+' if page.next_page_token else ''}"
        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(template.render(asked=request.query_params, waiting=waiting, **values))


def _query_value(request: Request, name: str) -> str:
    return request.query_params.get(name, "").strip()


def _choice(request: Request, name: str, choices: dict[Any, Any]) -> Any:
    asked = _query_value(request, name)
    if asked and asked not in choices:
        raise HTTPException(400, f"The {name} must be one of: {', '.join(choices)}.")
    return choices.get(asked)


def _next_page_link(request: Request, page: Any) -> str:
    if not page.next_page_token:
        return ""
    return "?" + urlencode({**request.query_params, "page": page.next_page_token})


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, "The comment is too long.")
    return dict(parse_qsl(body.decode(errors="replace")))
