"""toolcell.v1.ToolRuntime."""

import asyncio
import base64
import bisect
import contextlib
from collections.abc import AsyncIterator

from toolcell.v1 import access_pb2, call_pb2, record_pb2
from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.calls.flight import Flight, check_envelope
from toolcell_runtime.calls.registry import owns
from toolcell_runtime.calls.workspaces import holder
from toolcell_runtime.catalog import Tool
from toolcell_runtime.cluster.peers import Peer
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed, not_found
from toolcell_runtime.core.files import BadPath, Files, TooLarge
from toolcell_runtime.core.limits import MAX_FILES, MIB
from toolcell_runtime.server.grpc.dispatch import current_rpc
from toolcell_runtime.server.grpc.streaming import Replies, Uploads, read_first

_PAGE_SIZE = 200
_MAX_PAGE_SIZE = 1000
_PAGE_BYTES = 2 * MIB  # Under the 4 MiB that most gRPC clients accept by default.


class ToolRuntime:
    descriptor = api.DESCRIPTOR.services_by_name["ToolRuntime"]

    def __init__(self, pipeline: CallRunner) -> None:
        self._pipeline = pipeline
        self._catalog = pipeline.catalog
        self._directory = pipeline.directory
        self._uploads = Uploads()

    async def Execute(self, request: api.ExecuteRequest, caller: Caller) -> api.ExecuteResponse:
        check_envelope(request)
        if request.workspace_id and (peer := await self._peer(request.workspace_id)):
            return await peer.execute(request, caller)
        try:
            files = Files.taken_from(request)
        except BadPath as error:
            raise malformed(str(error)) from None
        except TooLarge as error:
            remedy = "ExecuteStream carries up to 256 MiB."
            if len(request.files) > MAX_FILES:
                remedy = "Send them as one archive."
            raise malformed(f"{error} {remedy}") from None
        flight = self._flight(request, caller, files)
        return api.ExecuteResponse(call=await self._pipeline.execute(flight))

    async def ExecuteStream(
        self, parts: AsyncIterator[api.ExecuteStreamRequest], caller: Caller
    ) -> AsyncIterator[api.ExecuteStreamResponse]:
        request = await read_first(parts)
        check_envelope(request)
        if peer := await self._peer(request.workspace_id):
            stream = peer.execute_stream(request, parts, caller)
        else:
            files, replies = await self._uploads.read(caller.name, request, parts), Replies()
            flight = self._flight(request, caller, files, replies)
            stream = replies.of(flight, self._pipeline.execute(flight))
        async with contextlib.aclosing(stream):
            async for reply in stream:
                yield reply

    async def ListTools(
        self, request: api.ListToolsRequest, caller: Caller
    ) -> api.ListToolsResponse:
        if request.page_size < 0 or request.dialect not in api.Dialect.values():
            raise malformed("page_size is negative, or the dialect is unknown.")
        try:
            after = base64.b64decode(request.page_token, validate=True).decode()
        except ValueError:
            raise malformed("page_token is not from an earlier page.") from None
        size = min(request.page_size or _PAGE_SIZE, _MAX_PAGE_SIZE)
        names, page, used = list(self._catalog.tools), api.ListToolsResponse(), 0
        for name in filter(caller.may_call, names[bisect.bisect_right(names, after) :]):
            if len(page.tools) == size or used > _PAGE_BYTES:
                page.next_page_token = base64.b64encode(page.tools[-1].name.encode()).decode()
                break
            page.tools.append(_describe(self._catalog.tools[name], request.dialect))
            used += page.tools[-1].ByteSize()
        return page

    async def GetCall(self, request: api.GetCallRequest, caller: Caller) -> api.GetCallResponse:
        await self._directory.intent(request.call_id, lambda intent: owns(caller, intent))
        return api.GetCallResponse(call=await self._directory.get(request.call_id))

    async def WaitCall(self, request: api.WaitCallRequest, caller: Caller) -> api.WaitCallResponse:
        if not request.timeout_seconds >= 0:
            raise malformed("timeout_seconds must not be negative.")
        await self._directory.intent(request.call_id, lambda intent: owns(caller, intent))
        bounded = request.HasField("timeout_seconds")
        try:
            async with asyncio.timeout(min(request.timeout_seconds, 1e8) if bounded else None):
                call = await self._directory.wait(request.call_id, through_approval=True)
        except TimeoutError:
            call = await self._directory.get(request.call_id)
        return api.WaitCallResponse(call=call)

    async def CancelCall(
        self, request: api.CancelCallRequest, caller: Caller
    ) -> api.CancelCallResponse:
        call_id = request.call_id
        if request.request_id:
            first = await self._directory.find_request(caller, request.request_id[:129])
            call_id = first.intent.call_id if first else ""

        def may_cancel(intent: record_pb2.Intent) -> bool:
            return owns(caller, intent) or access_pb2.RIGHT_OPERATE in caller.rights

        own = owns(caller, await self._directory.intent(call_id, may_cancel))
        who = "The caller" if own else f"The operator {caller.host_user or caller.name}"
        await self._pipeline.cancel(call_id, f"{who} cancelled it.")
        call = await self._directory.get(call_id)
        if not own:
            call = call_pb2.Call(call_id=call.call_id, tool=call.tool, outcome=call.outcome)
        return api.CancelCallResponse(call=call)

    async def WarmTool(self, request: api.WarmToolRequest, caller: Caller) -> api.WarmToolResponse:
        if (tool := self._catalog.tools.get(request.tool)) and caller.may_call(tool.name):
            self._pipeline.pool.warm(tool.spec)
        return api.WarmToolResponse()

    async def OpenWorkspace(
        self, request: api.OpenWorkspaceRequest, caller: Caller
    ) -> api.OpenWorkspaceResponse:
        self._pipeline.check_open()
        self._pipeline.policy.throttle(caller)
        workspaces = self._pipeline.workspaces
        workspace = await workspaces.open(caller, self._tool(request.tool or "run_python", caller))
        return api.OpenWorkspaceResponse(
            workspace_id=workspace.id,
            idle_seconds=workspaces.config.idle_seconds,
            lifetime_seconds=workspaces.config.lifetime_seconds,
        )

    async def CloseWorkspace(
        self, request: api.CloseWorkspaceRequest, caller: Caller
    ) -> api.CloseWorkspaceResponse:
        if peer := await self._peer(request.workspace_id):
            await peer.close_workspace(request, caller)
        else:
            self._pipeline.workspaces.close(request.workspace_id, caller)
        return api.CloseWorkspaceResponse()

    async def ExportContract(
        self, request: api.ExportContractRequest, caller: Caller
    ) -> api.ExportContractResponse:
        contract = self._tool(request.tool, caller).contract
        return api.ExportContractResponse(
            descriptor_set=contract.descriptor_set, sources=contract.sources
        )

    def _tool(self, name: str, caller: Caller) -> Tool:
        if not (tool := self._catalog.tools.get(name)) or not caller.may_call(name):
            raise not_found("tool", name)
        return tool

    async def _peer(self, workspace_id: str) -> Peer | None:
        return await self._pipeline.peers.find(holder(workspace_id))

    def _flight(
        self,
        request: api.ExecuteRequest,
        caller: Caller,
        files: Files | None,
        listener: Replies | None = None,
    ) -> Flight:
        timeline = self._pipeline.telemetry.timeline(*current_rpc.get())
        return Flight(request, caller, timeline, files, listener)


def _describe(tool: Tool, dialect: api.Dialect.ValueType) -> api.Tool:
    contract = tool.contract
    return api.Tool(
        name=tool.name,
        description=contract.description,
        input_schema_json=contract.input_schema(dialect),
        output_schema_json=contract.output_schema(),
        version=tool.version,
        method=tool.method,
        category=contract.category,
        read_only=contract.options.read_only,
        open_world=bool(tool.grant.hosts or tool.grant.upstreams),
        limits=tool.provenance.limits,
    )
