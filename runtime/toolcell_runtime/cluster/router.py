"""Sends work to the replica that holds its workspace or runs its call."""

import asyncio
from copy import deepcopy

from toolcell.v1 import call_pb2, record_pb2, runtime_pb2
from toolcell_runtime.calls.runner import CallRunner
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
        if not workspace_id:
            return None
        runner = self._runner
        holder = await runner.workspaces.locate(workspace_id, may_take=not runner.draining)
        return await self._peers.find(holder)

    async def list_workspaces(
        self, request: runtime_pb2.ListWorkspacesRequest, caller: Caller
    ) -> runtime_pb2.ListWorkspacesResponse:
        """Merges this replica's workspaces with a page of each other's, and one of saved ones."""
        size, token = page_size(request.page_size, _PAGE_SIZE), request.page_token
        after = from_token(token, tuple[int, str]) if token else (0, "")
        forwarded = deepcopy(request)
        forwarded.this_replica_only = True
        peers = [] if request.this_replica_only else await self._peers.others()
        asking = (peer.forward("ListWorkspaces", forwarded, caller, timeout=30) for peer in peers)
        pages = await asyncio.gather(*asking)
        workspaces, owner = self._runner.workspaces, None if request.all else caller
        found = workspaces.describe(owner) + [each for page in pages for each in page.workspaces]
        if not request.this_replica_only:
            running = {each.workspace_id for each in found}
            saved = await workspaces.describe_saved(owner, after, size + 1)
            found += [each for each in saved if each.workspace_id not in running]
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

    async def follow_script(self, script_id: str) -> None:
        """Lets a paused script go on if it can. If it runs here, waits until it ends or pauses."""
        await self._runner.pauses.review(script_id)
        if active := self._runner.registry.active.get(script_id):
            await asyncio.wait([active.task])

    async def cancel(self, call_id: str, reason: str) -> None:
        elsewhere = await self._runner.cancel(call_id, reason)
        if elsewhere and (peer := await self._peers.find(elsewhere.instance_id)):
            await peer.cancel(elsewhere.intent.call_id, reason)
        # A call that was approved while its script was paused can be running on any replica.
        inner_ids = await self._runner.pauses.unfinished_calls(call_id)
        await asyncio.gather(*(self.cancel(inner_id, reason) for inner_id in inner_ids))


def _position(workspace: runtime_pb2.Workspace) -> tuple[int, str]:
    return workspace.open_unix_nano, workspace.workspace_id
