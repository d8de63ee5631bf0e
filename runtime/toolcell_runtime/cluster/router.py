"""Sends work to the replica that holds its workspace or runs its call."""

from toolcell.v1 import call_pb2, record_pb2
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.workspaces import instance_of
from toolcell_runtime.cluster.peers import Peer, Peers
from toolcell_runtime.store import StoredCall


class Router:
    """Picks the replica, and falls back to this one's runner if that replica is gone."""

    def __init__(self, runner: CallRunner, peers: Peers) -> None:
        self._runner = runner
        self._peers = peers

    async def peer_for(self, workspace_id: str) -> Peer | None:
        """The other replica that holds this workspace, if one does."""
        return await self._peers.find(instance_of(workspace_id)) if workspace_id else None

    async def resume(self, stored: StoredCall, approval: record_pb2.Approval) -> call_pb2.Call:
        if peer := await self.peer_for(stored.intent.workspace_id):
            return await peer.resume(stored.intent.call_id, approval)
        return await self._runner.resume(stored, approval)

    async def cancel(self, call_id: str, reason: str) -> None:
        elsewhere = await self._runner.cancel(call_id, reason)
        if elsewhere and (peer := await self._peers.find(elsewhere.instance_id)):
            await peer.cancel(elsewhere.intent.call_id, reason)
