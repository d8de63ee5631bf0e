"""Gathers the files that a run's calls make, for its result."""

import errno
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from toolcell import AsyncClient, Call, Outcome, RpcError, WorkspaceError
from toolcell.requests import Executable
from toolcell.saving import numbered
from toolcell.workspace_files import Entry

MAX_BYTES = 256 * 1024 * 1024
MAX_FILES = 10_000
# Programs keep their own state in these folders. Any with a pyvenv.cfg is left out too.
_NOT_RESULTS = frozenset(
    (".git", ".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__", "node_modules")
)


class MadeFiles:
    """The latest contents of each file that a run, or one of its delegates, made or changed.

    Files arrive with the calls' answers, so they outlast a workspace that is lost. What one answer
    could not carry is fetched at the end, by comparing listings of the workspace.
    """

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self.files: dict[str, bytes] = {}
        self.omitted: set[str] = set()
        """The paths of files that passed the limits, or could not be fetched."""
        self._size = 0
        self._sources: dict[str, str] = {}
        """The workspace, or else the call, that each file came from."""
        self._environments: set[str] = set()
        self._before: dict[str, dict[str, Entry] | None] = {}
        self._notes: dict[str, str] = {}
        """Each workspace's notes so far. Among other things, they say that files stayed behind."""

    async def watch(self, workspace_id: str) -> None:
        """Notes what a workspace holds before the run's first call in it."""
        if workspace_id not in self._before:
            self._before[workspace_id] = None
            self._before[workspace_id] = await self._list(workspace_id, set())

    def add(self, call: Call, workspace_id: str) -> None:
        source = workspace_id or call.call_id
        for path in (*call.removed_paths, *call.links):
            if self._sources.get(path) == source:
                self._drop(path)
        self._find_environments([*call.files])
        for path, data in call.files.items():
            self._keep(path, Executable(data) if path in call.executable else data, source)
        if call.notes and workspace_id:
            self._notes[workspace_id] = " ".join([self._notes.get(workspace_id, ""), *call.notes])

    async def fetch_the_rest(self, workspace_id: str) -> None:
        notes = self._notes.pop(workspace_id, "")
        if not notes or (now := await self._list(workspace_id, self.omitted)) is None:
            return
        before = self._before.get(workspace_id)
        before = now if before is None else before
        # A call that waited for approval ran before the first listing. Only its note names files.
        changed = [
            entry
            for path, entry in now.items()
            if (entry != before.get(path) or repr(path) in notes) and self._is_result(path)
        ]
        wanted: list[str] = []
        room = MAX_BYTES
        for entry in sorted(changed, key=lambda entry: entry.size):
            self.omitted.add(entry.path)
            if min(entry.path) < " ":  # No call carries a name with a control character.
                continue
            if (room := room - entry.size) >= 0 and len(wanted) < MAX_FILES:
                wanted.append(entry.path)
            elif self._sources.get(entry.path) == workspace_id:
                self._size -= len(self.files.pop(entry.path, b""))  # It may be out of date.
        with suppress(OSError, RpcError, WorkspaceError):
            fetched = await self._client.workspace(id=workspace_id).get_many(wanted)
            for path, data in fetched.items():
                self._keep(path, Executable(data) if now[path].mode & 0o100 else data, workspace_id)
        self.omitted -= self.files.keys()

    async def _list(self, workspace_id: str, unlisted: set[str]) -> dict[str, Entry] | None:
        """Lists a large workspace in parts. Adds to `unlisted` each folder that is too large."""
        workspace, pending = self._client.workspace(id=workspace_id), [(".", True)]
        files: dict[str, Entry] = {}
        while pending:
            folder, recursive = pending.pop()
            try:
                entries = await workspace.list(folder, recursive=recursive)
            except (OSError, RpcError, WorkspaceError) as error:
                if recursive and _is_too_long(error):
                    pending.append((folder, False))
                elif folder == "." and not _is_too_long(error):
                    return None  # The calls' own answers still bring their files.
                else:
                    unlisted.add(f"{folder}/")
                continue
            if folder != ".":
                entries = [replace(each, path=f"{folder}/{each.path}") for each in entries]
            found = {each.path: each for each in entries if each.kind == "file"}
            self._find_environments([*found])
            files |= found
            if not recursive:
                folders = (each.path for each in entries if each.kind == "folder")
                pending += ((path, True) for path in folders if self._is_result(f"{path}/file"))
        return files

    def _find_environments(self, paths: list[str]) -> None:
        found = {posixpath.dirname(path) for path in paths if path.endswith("/pyvenv.cfg")}
        if not found <= self._environments:
            self._environments |= found
            for path in [path for path in self._sources if not self._is_result(path)]:
                self._drop(path)

    def _is_result(self, path: str) -> bool:
        return not any(
            folder.name in _NOT_RESULTS or str(folder) in self._environments
            for folder in PurePosixPath(path).parents
        )

    def _keep(self, path: str, data: bytes, source: str) -> None:
        if not self._is_result(path):
            return
        if self.files.get(path, data) != data and self._sources[path] != source:
            # Two sandboxes each made a file of this name, so the earlier one gets a number.
            folder, name = posixpath.split(path)
            others = (posixpath.join(folder, each) for each in numbered(name))
            free = next(other for other in others if other not in self._sources)
            self.files[free], self._sources[free] = self.files.pop(path), ""
        self._drop(path)
        self._sources[path] = source
        if self._size + len(data) > MAX_BYTES or len(self.files) >= MAX_FILES:
            self.omitted.add(path)
        else:
            self.files[path] = data
            self._size += len(data)

    def _drop(self, path: str) -> None:
        self._size -= len(self.files.pop(path, b""))
        self._sources.pop(path, None)
        self.omitted.discard(path)


def _is_too_long(error: Exception) -> bool:
    """Whether a listing has too many entries, or too many bytes."""
    if isinstance(error, WorkspaceError):
        return error.call.outcome is Outcome.OUTPUT_LIMIT
    return isinstance(error, OSError) and error.errno == errno.E2BIG
