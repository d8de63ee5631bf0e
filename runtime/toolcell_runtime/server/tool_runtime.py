"""The ToolRuntime service, for every transport: tools, calls and workspaces."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar, cast

from toolcell.v1 import access_pb2, call_pb2
from toolcell.v1 import runtime_pb2 as api
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.request import CallRequest, check_dialect, check_envelope
from toolcell_runtime.calls.result import CallResult
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot, Snapshot
from toolcell_runtime.calls.workspaces.sharing import (
    follows_workspace_approval,
    is_code_tool,
    sharing_with,
)
from toolcell_runtime.catalog import Tool
from toolcell_runtime.cluster.router import Router
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    denied,
    malformed,
    not_found,
)
from toolcell_runtime.core.files import BadPath, Files, TooLarge
from toolcell_runtime.core.limits import MAX_FILES
from toolcell_runtime.core.paging import PAGE_BYTES, from_token, name_after, page_size, to_token
from toolcell_runtime.images.code_tools import full_description
from toolcell_runtime.sandbox import Pool
from toolcell_runtime.server.streaming import ReplyBuffer, Uploads, read_first
from toolcell_runtime.telemetry import Telemetry

_PAGE_SIZE = 200

_Response = TypeVar("_Response", api.GetCallResponse, api.WaitCallResponse, api.CancelCallResponse)


class ToolRuntime:
    descriptor = api.DESCRIPTOR.services_by_name["ToolRuntime"]
    call_methods = ("Execute", "ExecuteStream", "NeedsApproval")

    def __init__(
        self,
        runner: CallRunner,
        router: Router,
        live: LiveSnapshot,
        pool: Pool,
        telemetry: Telemetry,
    ) -> None:
        self._runner = runner
        self._registry = runner.registry
        self._router = router
        self._live = live
        self._pool = pool
        self._telemetry = telemetry
        self.memory = runner.memory
        self._uploads = Uploads()

    async def Execute(self, request: api.ExecuteRequest, caller: Caller) -> api.ExecuteResponse:
        check_envelope(request)
        if peer := await self._router.peer_for(request.workspace_id):
            with self.memory.holding(caller.name, request.ByteSize()):
                return cast(api.ExecuteResponse, await peer.forward("Execute", request, caller))
        try:
            files = Files.taken_from(request)
        except BadPath as error:
            raise malformed(str(error)) from None
        except TooLarge as error:
            remedy = "ExecuteStream carries up to 256 MiB."
            if len(request.files) > MAX_FILES:
                remedy = "Send them as one archive."
            raise malformed(f"{error} {remedy}") from None
        control = self._new_call(request, caller, files)
        del request  # It keeps the memory of its files and arguments, though they were taken out.
        result = await self._runner.execute(control)
        response = api.ExecuteResponse()
        result.answer_in(response.call)
        return response

    async def ExecuteStream(
        self, parts: AsyncIterator[api.ExecuteStreamRequest], caller: Caller
    ) -> AsyncIterator[api.ExecuteStreamResponse]:
        request = await read_first(parts)
        check_envelope(request)
        peer = await self._router.peer_for(request.workspace_id)
        with self.memory.holding(caller.name) as take:
            if peer:
                take(request.ByteSize())
                stream = peer.execute_stream(request, parts, caller)
            else:
                take(len(request.arguments_json))
                files = await self._uploads.read(caller.name, request, parts)
                take.release()  # From here on, the call counts its arguments.
                replies = ReplyBuffer(partial(self._uploads.count, caller.name))
                control = self._new_call(request, caller, files, replies)
                call_id, control.replying = control.request.intent.call_id, asyncio.current_task()
                stream = replies.stream(call_id, self._runner.execute(control))
                del request, files, control  # A slow reader must not keep what the call was sent.
            async with contextlib.aclosing(stream):
                async for reply in stream:
                    yield reply

    async def ListTools(
        self, request: api.ListToolsRequest, caller: Caller
    ) -> api.ListToolsResponse:
        check_dialect(request.dialect)
        size, after = page_size(request.page_size, _PAGE_SIZE), name_after(request.page_token)
        tools = self._live.current.catalog.tools
        names, page, used = list(tools), api.ListToolsResponse(), 0
        for name in filter(caller.may_call, names[bisect.bisect_right(names, after) :]):
            if len(page.tools) == size or used > PAGE_BYTES:
                page.next_page_token = to_token(page.tools[-1].name)
                break
            page.tools.append(_describe(tools[name], request.dialect, self._live.current))
            if self._live.current.config.workspaces.max_per_caller:
                sharing = sharing_with(tools[name], tools.values(), caller)
                page.tools[-1].workspace_tools.extend(sharing)
            used += page.tools[-1].ByteSize()
        return page

    async def NeedsApproval(
        self, request: api.NeedsApprovalRequest, caller: Caller
    ) -> api.NeedsApprovalResponse:
        envelope = api.ExecuteRequest(
            tool=request.tool, arguments_json=request.arguments_json, dialect=request.dialect
        )
        check_envelope(envelope)
        waits = await self._runner.needs_approval(self._new_call(envelope, caller, None))
        return api.NeedsApprovalResponse(needs_approval=waits)

    async def GetCall(self, request: api.GetCallRequest, caller: Caller) -> api.GetCallResponse:
        await self._registry.require_own(request.call_id, caller)
        result = await self._registry.result(request.call_id)
        return await self._reply(api.GetCallResponse(), result, caller)

    async def WaitCall(self, request: api.WaitCallRequest, caller: Caller) -> api.WaitCallResponse:
        if not request.timeout_seconds >= 0:
            raise malformed("timeout_seconds must not be negative.")
        await self._registry.require_own(request.call_id, caller)
        bounded = request.HasField("timeout_seconds")
        try:
            async with asyncio.timeout(min(request.timeout_seconds, 1e8) if bounded else None):
                result = await self._registry.wait_for_result(
                    request.call_id, through_approval=True
                )
        except TimeoutError:
            result = await self._registry.result(request.call_id)
        return await self._reply(api.WaitCallResponse(), result, caller)

    async def CancelCall(
        self, request: api.CancelCallRequest, caller: Caller
    ) -> api.CancelCallResponse:
        call_id = request.call_id
        if request.request_id:
            first = await self._registry.find_request(caller, request.request_id[:129])
            call_id = first.intent.call_id if first else ""
        own = await self._registry.is_own(call_id, caller)
        if not own and access_pb2.RIGHT_OPERATE not in caller.rights:
            raise not_found("call", call_id)
        who = "The caller" if own else f"The operator {caller.host_user or caller.name}"
        await self._router.cancel(call_id, f"{who} cancelled it.")
        result = await self._registry.result(call_id)
        if not own:
            call = result.call
            result = CallResult(
                call_pb2.Call(call_id=call.call_id, tool=call.tool, outcome=call.outcome)
            )
        return await self._reply(api.CancelCallResponse(), result, caller)

    async def WarmTool(self, request: api.WarmToolRequest, caller: Caller) -> api.WarmToolResponse:
        tool = self._live.current.catalog.tools.get(request.tool)
        if tool and caller.may_call(tool.name):
            self._pool.warm(tool.spec)
        return api.WarmToolResponse()

    async def OpenWorkspace(
        self, request: api.OpenWorkspaceRequest, caller: Caller
    ) -> api.OpenWorkspaceResponse:
        workspace = await self._runner.open_workspace(caller, request.tool, request.snapshot_id)
        workspaces = self._runner.workspaces
        return api.OpenWorkspaceResponse(
            workspace_id=workspace.id,
            idle_seconds=workspaces.config.idle_seconds,
            lifetime_seconds=workspaces.config.lifetime_seconds,
            saved_seconds=workspaces.config.saved_days * 86_400,
        )

    async def ListWorkspaces(
        self, request: api.ListWorkspacesRequest, caller: Caller
    ) -> api.ListWorkspacesResponse:
        if request.all and access_pb2.RIGHT_OPERATE not in caller.rights:
            message = "Listing everyone's workspaces takes the right to operate."
            raise denied("MISSING_RIGHT", message)
        return await self._router.list_workspaces(request, caller)

    async def CloseWorkspace(
        self, request: api.CloseWorkspaceRequest, caller: Caller
    ) -> api.CloseWorkspaceResponse:
        if peer := await self._router.peer_for(request.workspace_id):
            await peer.forward("CloseWorkspace", request, caller)
        else:
            await self._runner.workspaces.close(request.workspace_id, caller)
        return api.CloseWorkspaceResponse()

    async def CreateSnapshot(
        self, request: api.CreateSnapshotRequest, caller: Caller
    ) -> api.CreateSnapshotResponse:
        if peer := await self._router.peer_for(request.workspace_id):
            snapshot = (await peer.forward("CreateSnapshot", request, caller)).snapshot
        else:
            snapshot = await self._runner.snapshot_workspace(caller, request.workspace_id)
        return api.CreateSnapshotResponse(snapshot=snapshot)

    async def ListSnapshots(
        self, request: api.ListSnapshotsRequest, caller: Caller
    ) -> api.ListSnapshotsResponse:
        size, token = page_size(request.page_size, _PAGE_SIZE), request.page_token
        after = from_token(token, tuple[int, str]) if token else (0, "")
        found = await self._runner.workspaces.describe_snapshots(caller, after, size + 1)
        page = api.ListSnapshotsResponse(snapshots=found[:size])
        if len(found) > size:
            last = page.snapshots[-1]
            page.next_page_token = to_token(last.create_unix_nano, last.snapshot_id)
        return page

    async def DeleteSnapshot(
        self, request: api.DeleteSnapshotRequest, caller: Caller
    ) -> api.DeleteSnapshotResponse:
        await self._runner.workspaces.delete_snapshot(request.snapshot_id, caller)
        return api.DeleteSnapshotResponse()

    async def ExportContract(
        self, request: api.ExportContractRequest, caller: Caller
    ) -> api.ExportContractResponse:
        contract = self._live.current.catalog.tool_for(caller, request.tool).contract
        return api.ExportContractResponse(
            descriptor_set=contract.descriptor_set, sources=contract.sources
        )

    def workspace_file_tools(self) -> list[api.Tool]:
        """Those that ListTools leaves out, since they are for programs and not for models."""
        now = self._live.current
        tools = now.catalog.file_tools.values()
        return [_describe(tool, api.DIALECT_UNSPECIFIED, now) for tool in tools]

    async def _reply(self, response: _Response, result: CallResult, caller: Caller) -> _Response:
        await self.memory.turn_to_reply(caller.name, result.answer_bytes)
        result.answer_in(response.call)
        return response

    def _new_call(
        self,
        request: api.ExecuteRequest,
        caller: Caller,
        files: Files | None,
        replies: ReplyBuffer | None = None,
    ) -> CallControl:
        timeline = self._telemetry.timeline(*caller.origin)
        return CallControl(CallRequest.new(request, caller, timeline, files), timeline, replies)


def _describe(tool: Tool, dialect: api.Dialect.ValueType, now: Snapshot) -> api.Tool:
    contract, deciding = tool.contract, [tool]
    if follows_workspace_approval(tool):
        deciding += filter(is_code_tool, now.catalog.tools.values())
    return api.Tool(
        name=tool.name,
        description=full_description(contract.description, contract.folder, now.catalog.images),
        input_schema_json=contract.input_schema(dialect),
        output_schema_json=contract.output_schema(),
        version=tool.version,
        method=tool.method,
        category=contract.category,
        read_only=contract.options.read_only,
        open_world=bool(tool.grant.hosts or tool.grant.upstreams),
        limits=tool.provenance.limits,
        server=contract.options.server,
        workspace_key=tool.spec.version if contract.options.stateful else "",
        may_need_approval=any(
            each.approval_rule or now.policy.rules.may_require_approval(each.name)
            for each in deciding
        ),
    )
