"""Sends work to the replica that holds its workspace or runs its call."""

import asyncio
from copy import deepcopy

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.workspaces import instance_of
from toolcell_runtime.cluster.peers import Peer, Peers
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.paging import from_token, page_size, to_token
from toolcell_runtime.store import StoredCall

_PAGE_SIZE = 200


class Router:
    """Picks the replica, and falls back to this one's runner if that replica is gone."""

    def __init__(self, runner: CallRunner, peers: Peers) -> None:
        self._runner = runner
        self._peers = peers

    async def peer_for(self, workspace_id: str) -> Peer | None:
        """The other replica that holds this workspace, if one does."""
        return await self._peers.find(instance_of(workspace_id)) if workspace_id else None

    async def list_workspaces(
        self, request: runtime_pb2.ListWorkspacesRequest, caller: Caller
    ) -> runtime_pb2.ListWorkspacesResponse:
        """Merges this replica's workspaces with a page from each other replica."""
        size, token = page_size(request.page_size, _PAGE_SIZE), request.page_token
        after = from_token(token, tuple[int, str]) if token else (0, "")
        forwarded = deepcopy(request)
        forwarded.this_replica_only = True
        peers = [] if request.this_replica_only else await self._peers.others()
        pages = await asyncio.gather(*(peer.list_workspaces(forwarded, caller) for peer in peers))
        found = self._runner.workspaces.describe(None if request.all else caller)
        found += [each for page in pages for each in page.workspaces]
        found = sorted((each for each in found if _position(each) > after), key=_position)
        has_more = len(found) > size or any(page.next_page_token for page in pages)
        return runtime_pb2.ListWorkspacesResponse(
            workspaces=found[:size],
            next_page_token=to_token(*_position(found[size - 1])) if has_more else "",
        )

    async def resume(self, stored: StoredCall, approval: record_pb2.Approval) -> call_pb2.Call:
        if peer := await self.peer_for(stored.intent.workspace_id):
            return await peer.resume(stored.intent.call_id, approval)
        return await self._runner.resume(stored, approval)

    async def cancel(self, call_id: str, reason: str) -> None:
        elsewhere = await self._runner.cancel(call_id, reason)
        if elsewhere and (peer := await self._peers.find(elsewhere.instance_id)):
            await peer.cancel(elsewhere.intent.call_id, reason)


def _position(workspace: runtime_pb2.Workspace) -> tuple[int, str]:
    return workspace.open_unix_nano, workspace.workspace_id
