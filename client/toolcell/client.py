"""The blocking client."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from toolcell.channels import SyncChannel
from toolcell.endpoint import Credentials, Endpoint
from toolcell.paging import pages
from toolcell.requests import Arguments, CallOptions, FileSources, execute_request, stream_requests
from toolcell.results import Call, Dialect, Event, Tool, event_from_proto
from toolcell.v1 import runtime_pb2 as api
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub
from toolcell.workspaces import Workspace, check_names

_Stub = TypeVar("_Stub")


class Client:
    """A connection to a runtime, which threads can share.

    `address` is "unix:PATH" or "HOST:PORT". It defaults to TOOLCELL_ADDRESS, else to the socket
    of a local `toolcell serve`. Any method can raise RpcError.
    """

    def __init__(self, address: str | None = None, **credentials: Unpack[Credentials]) -> None:
        endpoint = Endpoint(address, credentials)
        self.address = endpoint.address
        self._channel = SyncChannel(endpoint)
        self._runtime: Any = self.service(ToolRuntimeStub)

    def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Call:
        """Run a tool. A tool's failure is the Call's outcome, not an exception."""
        request = execute_request(name, arguments, options, files)
        return Call.from_proto(self._runtime.Execute(request).call)

    def stream(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Iterator[Event]:
        """Run a tool, with its output as it is written and files of up to 256 MiB each way."""
        requests = stream_requests(execute_request(name, arguments, options), files)
        for reply in self._runtime.ExecuteStream(requests):
            yield event_from_proto(reply)

    def list_tools(self, dialect: Dialect | str = Dialect.PLAIN) -> list[Tool]:
        request = api.ListToolsRequest(dialect=Dialect(dialect).to_proto())
        listing = pages(self._runtime.ListTools, request)
        return [Tool.from_proto(tool) for page in listing for tool in page.tools]

    def get_call(self, call_id: str) -> Call:
        return Call.from_proto(self._runtime.GetCall(api.GetCallRequest(call_id=call_id)).call)

    def wait_call(self, call_id: str, *, timeout: float | None = None) -> Call:
        """Wait until the call ends, through any approval, or for `timeout` seconds at most."""
        request = api.WaitCallRequest(call_id=call_id, timeout_seconds=timeout)
        return Call.from_proto(self._runtime.WaitCall(request).call)

    def cancel_call(self, call_id: str = "", *, request_id: str = "") -> Call:
        request = api.CancelCallRequest(call_id=call_id, request_id=request_id)
        return Call.from_proto(self._runtime.CancelCall(request).call)

    def warm(self, name: str) -> None:
        """Hint that this tool is about to be called."""
        self._runtime.WarmTool(api.WarmToolRequest(tool=name))

    def workspace(
        self, tool: str = "", *, id: str | None = None, snapshot: str | None = None
    ) -> Workspace:
        """Open a workspace with this tool's image, limits and grant, or attach to one by `id`.

        The tool is run_python by default. With `snapshot`, it starts with that snapshot's files and
        tool. Leaving a `with` block closes a workspace that was opened here, not an attached one.
        """
        check_names(id, snapshot)
        opened = id or self.open_workspace(tool, snapshot=snapshot or "")
        return Workspace(self, opened, close_on_exit=not id)

    def list_workspaces(self, *, all: bool = False) -> list[api.Workspace]:
        """The caller's workspaces, oldest first. An operator can ask for `all` callers'."""
        listing = pages(self._runtime.ListWorkspaces, api.ListWorkspacesRequest(all=all))
        return [workspace for page in listing for workspace in page.workspaces]

    def open_workspace(self, tool: str = "", *, snapshot: str = "") -> str:
        """Reserve a container that keeps files and variables. Pass the id as `workspace`."""
        request = api.OpenWorkspaceRequest(tool=tool, snapshot_id=snapshot)
        return str(self._runtime.OpenWorkspace(request).workspace_id)

    def create_snapshot(self, workspace: str) -> str:
        """Save a copy of a workspace's work folder. Pass the id to `workspace(snapshot=...)`."""
        request = api.CreateSnapshotRequest(workspace_id=workspace)
        return str(self._runtime.CreateSnapshot(request).snapshot.snapshot_id)

    def list_snapshots(self) -> list[api.Snapshot]:
        """The caller's snapshots, oldest first."""
        listing = pages(self._runtime.ListSnapshots, api.ListSnapshotsRequest())
        return [snapshot for page in listing for snapshot in page.snapshots]

    def delete_snapshot(self, snapshot: str) -> None:
        self._runtime.DeleteSnapshot(api.DeleteSnapshotRequest(snapshot_id=snapshot))

    def close_workspace(self, workspace: str) -> None:
        self._runtime.CloseWorkspace(api.CloseWorkspaceRequest(workspace_id=workspace))

    def for_end_user(self, end_user: str) -> Self:
        """A client that acts for this end user. It is cheap to make, and needs no closing.

        It shares this client's connection, so it works until this client is closed.
        """
        other = copy.copy(self)
        other._channel = self._channel.for_end_user(end_user)
        other._runtime = other.service(ToolRuntimeStub)
        return other

    def service(self, stub: Callable[[Any], _Stub]) -> _Stub:
        """Bind any generated stub, such as AuditStub or a tool's own, to this connection."""
        return stub(self._channel)

    def close(self) -> None:
        if not self._channel.borrowed:
            self._channel.raw.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
