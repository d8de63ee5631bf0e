"""The asyncio client."""

import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from typing_extensions import Self, Unpack

from toolcell.channels import AsyncChannel
from toolcell.endpoint import Credentials, Endpoint
from toolcell.paging import async_pages
from toolcell.requests import Arguments, CallOptions, FileSources, execute_request, stream_requests
from toolcell.results import Call, Dialect, Event, Tool, event_from_proto
from toolcell.v1 import runtime_pb2 as api
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub
from toolcell.workspaces import AsyncWorkspace, check_names


class AsyncClient:
    """The asyncio form of Client, with the same methods. Create it on the loop that uses it."""

    def __init__(self, address: str | None = None, **credentials: Unpack[Credentials]) -> None:
        endpoint = Endpoint(address, credentials)
        self.address = endpoint.address
        self._channel = AsyncChannel(endpoint)
        self._runtime = self.service(ToolRuntimeStub)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Call:
        reply = await self._runtime.Execute(execute_request(name, arguments, options, files))
        return Call.from_proto(reply.call)

    async def stream(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Event]:
        requests = stream_requests(execute_request(name, arguments, options), files)
        async with aclosing(self._runtime.ExecuteStream(requests)) as replies:
            async for reply in replies:
                yield event_from_proto(reply)

    async def list_tools(self, dialect: Dialect | str = Dialect.PLAIN) -> list[Tool]:
        request = api.ListToolsRequest(dialect=Dialect(dialect).to_proto())
        listing = async_pages(self._runtime.ListTools, request)
        return [Tool.from_proto(tool) async for page in listing for tool in page.tools]

    async def get_call(self, call_id: str) -> Call:
        reply = await self._runtime.GetCall(api.GetCallRequest(call_id=call_id))
        return Call.from_proto(reply.call)

    async def wait_call(self, call_id: str, *, timeout: float | None = None) -> Call:
        request = api.WaitCallRequest(call_id=call_id, timeout_seconds=timeout)
        return Call.from_proto((await self._runtime.WaitCall(request)).call)

    async def cancel_call(self, call_id: str = "", *, request_id: str = "") -> Call:
        request = api.CancelCallRequest(call_id=call_id, request_id=request_id)
        return Call.from_proto((await self._runtime.CancelCall(request)).call)

    async def warm(self, name: str) -> None:
        await self._runtime.WarmTool(api.WarmToolRequest(tool=name))

    def workspace(
        self, tool: str = "", *, id: str | None = None, snapshot: str | None = None
    ) -> AsyncWorkspace:
        check_names(id, snapshot)
        return AsyncWorkspace(self, tool, id, snapshot or "")

    async def list_workspaces(self, *, all: bool = False) -> list[api.Workspace]:
        listing = async_pages(self._runtime.ListWorkspaces, api.ListWorkspacesRequest(all=all))
        return [workspace async for page in listing for workspace in page.workspaces]

    async def open_workspace(self, tool: str = "", *, snapshot: str = "") -> str:
        request = api.OpenWorkspaceRequest(tool=tool, snapshot_id=snapshot)
        return str((await self._runtime.OpenWorkspace(request)).workspace_id)

    async def create_snapshot(self, workspace: str) -> str:
        request = api.CreateSnapshotRequest(workspace_id=workspace)
        return str((await self._runtime.CreateSnapshot(request)).snapshot.snapshot_id)

    async def list_snapshots(self) -> list[api.Snapshot]:
        listing = async_pages(self._runtime.ListSnapshots, api.ListSnapshotsRequest())
        return [snapshot async for page in listing for snapshot in page.snapshots]

    async def delete_snapshot(self, snapshot: str) -> None:
        await self._runtime.DeleteSnapshot(api.DeleteSnapshotRequest(snapshot_id=snapshot))

    async def close_workspace(self, workspace: str) -> None:
        await self._runtime.CloseWorkspace(api.CloseWorkspaceRequest(workspace_id=workspace))

    def for_end_user(self, end_user: str) -> Self:
        other = copy.copy(self)
        other._channel = self._channel.for_end_user(end_user)
        other._runtime = other.service(ToolRuntimeStub)
        return other

    def service(self, stub: Callable[[Any], object]) -> Any:
        return stub(self._channel)

    async def close(self) -> None:
        if not self._channel.borrowed:
            await self._channel.raw.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
