"""Moves a workspace's files between its sandbox and the store, within the limits on saving."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from contextlib import aclosing

from msgspec.structs import replace

from toolcell.v1 import runtime_pb2
from toolcell_images.guest.layout import PACKAGES
from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.workspaces.saved_limits import SavedLimits
from toolcell_runtime.calls.workspaces.workspace import REVOKED, SUSPENDED, TOOL_CHANGED, Workspace
from toolcell_runtime.catalog import Tool
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    RequestError,
    failed_precondition,
    not_found,
    unavailable,
)
from toolcell_runtime.core.files import Files, TooLarge
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.egress.masks import Masks
from toolcell_runtime.sandbox import TransferFailed
from toolcell_runtime.store import Store
from toolcell_runtime.store.saved_files import ARCHIVE, EMPTY_ARCHIVE_BYTES, SNAPSHOT, Saved

# Each takes temporary disk space for a whole work folder.
_EXPORTS_AT_ONCE = 8
_DAY_NANOSECONDS = 86_400e9


class CannotRestore(Exception):
    """The saved files may not be used as things are. The message says why, as a clause."""


class WorkspaceArchive:
    """Saves workspaces, makes snapshots, and says whether saved files may be used again.

    The sandbox makes and unpacks the tar file. The runtime stores it and never parses it.
    """

    def __init__(self, live: LiveSnapshot, store: Store) -> None:
        self._live = live
        self._blobs = store.blobs
        self._ledger = store.ledger
        self._saved = store.saved_files
        self._limits = SavedLimits(store.saved_files)
        self._exports = asyncio.Semaphore(_EXPORTS_AT_ONCE)

    @property
    def _config(self) -> WorkspacesConfig:
        return self._live.current.config.workspaces

    async def require_room(self, caller: Caller) -> None:
        await self._limits.require_room(caller, self._config)

    async def save(self, workspace: Workspace) -> None:
        """This replica still holds the workspace afterwards. Raises RequestError."""
        saved = await self._export(workspace, self._config.saved_days)
        if saved.size == EMPTY_ARCHIVE_BYTES:
            await self._limits.make_room_for_empty(workspace.opened_by, self._config)
        if workspace.lease_losses is None:
            workspace.lease_losses = self._saved.lease_losses
        saved = replace(saved, notes=(*workspace.notes, *saved.notes))
        if workspace.superseded or not await self._saved.save_workspace(saved):
            raise unavailable("WORKSPACE_MOVED", "Another replica has taken the workspace over.")
        self._limits.add(workspace.opened_by, saved.size)

    async def snapshot(self, workspace: Workspace, caller: Caller) -> runtime_pb2.Snapshot:
        if not self._config.saved_days:
            raise _cannot_save("This runtime saves no files, since workspaces.saved_days is 0.")
        await self._limits.require_room(caller, self._config, for_snapshot=True)
        saved = await self._export(workspace, self._config.snapshot_days)
        tokens = tuple(dict.fromkeys((*saved.token_ids, *caller.token_ids)))
        saved = replace(saved, id=secrets.token_hex(16), opened=saved.time, token_ids=tokens)
        details = {"workspace_id": workspace.id, "snapshot_id": saved.id, "size": saved.size}
        await self._saved.add_snapshot(saved, caller.actor, details)
        self._limits.add(caller, saved.size)
        return describe_snapshot(saved)

    async def find_snapshot(self, snapshot_id: str, caller: Caller) -> tuple[Saved, Tool]:
        """Another owner's snapshot is refused in the same words as one that does not exist."""
        if not (saved := await self._saved.get(SNAPSHOT, snapshot_id, caller)):
            raise not_found("snapshot", snapshot_id)
        try:
            return saved, await self.tool_for(saved)
        except CannotRestore as why:
            message = f"The snapshot cannot be used: {why}."
            raise failed_precondition("SNAPSHOT_STALE", message) from None

    async def tool_for(self, saved: Saved) -> Tool:
        """The tool that these files may run under again. Raises CannotRestore.

        The files can hold code, so the tool's access must be what it was. Its limits may have
        changed, and Toolcell may have been upgraded.
        """
        if not saved.blob_id:
            raise CannotRestore("the key to its files was retired")
        if await self._live.is_revoked(saved.token_ids):
            raise CannotRestore(REVOKED)
        if not self._live.current.policy.access.suspended_token_ids.isdisjoint(saved.token_ids):
            raise CannotRestore(SUSPENDED)
        catalog = self._live.current.catalog
        if not (tool := catalog.tools.get(saved.tool)):
            raise CannotRestore(TOOL_CHANGED)
        if tool.version != saved.tool_version:
            before = await self._ledger.tool_version(saved.tool_version)
            if not before or await catalog.what_changed(before, tool):
                raise CannotRestore(TOOL_CHANGED)
        return tool

    async def unpack(self, saved: Saved, workspace: Workspace) -> None:
        """Raises RequestError, and the saved files stay as they are."""
        assert workspace.sandbox
        workspace.use_tool(workspace.tool, saved.secrets)
        workspace.tell_next_call(*saved.notes)
        try:
            pieces = self._blobs.read(saved.blob_id, [saved.archive])
            await workspace.sandbox.import_files(data async for _, data in pieces)
        except TransferFailed as failure:
            message = f"The saved files could not be put back, and are still saved. {failure}"
            raise failed_precondition("RESTORE_FAILED", message) from None

    async def _export(self, workspace: Workspace, days: float) -> Saved:
        owner, most, notes = workspace.opened_by, self._config.max_saved_mib, []
        limit = f"the {most:,} MiB that can be saved (workspaces.max_saved_mib)"
        async with self._exports:
            if not (files := await _copy(workspace, most, packages=True)):
                files = await _copy(workspace, most, packages=False)
                notes.append(
                    f"The packages in {PACKAGES} were lost, and must be installed again. With the "
                    f"work folder they came to more than {limit}."
                )
            if not files:
                raise _cannot_save(f"The work folder holds more than {limit}.")
            masked = workspace.tool.egress.masked_secrets
            held = await asyncio.to_thread(_secrets_in, files, masked) if masked else ()
            blob_id = await self._blobs.put(owner, files)
        [described], now = files.describe(content=False), time.time_ns()
        return Saved(
            id=workspace.id,
            opened=workspace.opened,
            expires=now + int(days * _DAY_NANOSECONDS),
            caller=owner.name,
            end_user=owner.end_user,
            tool=workspace.tool.name,
            tool_version=workspace.tool.version,
            token_ids=owner.token_ids,
            time=now,
            blob_id=blob_id,
            size=described.size,
            sha256=described.sha256,
            notes=tuple(notes),
            secrets=held,
        )


async def _copy(workspace: Workspace, most_mib: int, *, packages: bool) -> Files | None:
    """Its files as one archive. None if that is too large."""
    assert workspace.sandbox
    files = Files(most_mib * MIB)
    try:
        async with aclosing(workspace.sandbox.export_files(packages=packages)) as archive:
            async for data in archive:
                files.add(ARCHIVE, data)
    except TooLarge:
        return None
    except (TransferFailed, OSError) as failure:
        raise _cannot_save(f"The work folder could not be copied. {failure}") from None
    if not files:
        raise _cannot_save("The work folder could not be copied.")
    return files


def _secrets_in(files: Files, values: Iterable[str]) -> tuple[str, ...]:
    """Only these are stored beside the files, so the store learns no secret that it lacked."""
    return tuple(
        value for value in values if Masks([value]).occur_in(data for _, data in files.chunks())
    )


def describe_snapshot(saved: Saved) -> runtime_pb2.Snapshot:
    return runtime_pb2.Snapshot(
        snapshot_id=saved.id,
        tool=saved.tool,
        size=saved.size,
        create_unix_nano=saved.opened,
        expire_unix_nano=saved.expires,
    )


def describe_workspace(saved: Saved) -> runtime_pb2.Workspace:
    return runtime_pb2.Workspace(
        workspace_id=saved.id,
        tool=saved.tool,
        caller=saved.caller,
        end_user=saved.end_user,
        open_unix_nano=saved.opened,
        last_use_unix_nano=saved.time,
        saved_until_unix_nano=saved.expires,
    )


def _cannot_save(message: str) -> RequestError:
    return failed_precondition("CANNOT_SAVE", message)
