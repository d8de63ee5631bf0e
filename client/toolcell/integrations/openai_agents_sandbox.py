"""Makes a workspace the sandbox of a `SandboxAgent` of the OpenAI Agents SDK."""

import io
import shlex
import uuid
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import Manifest, errors
from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import resolve_snapshot
from agents.sandbox.types import ExecResult
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, validate_tar_bytes

from toolcell.client import Client
from toolcell.integrations._job import require_blocking
from toolcell.integrations._sandbox import (
    SHELL,
    CommandTimeout,
    Sandbox,
    open_sandbox,
    temporary_path,
    text,
)
from toolcell.workspace_files import WORK_FOLDER, WorkspaceError

_FILE_CHANGED_WHILE_READ = 1  # An exit status of tar, which has still written the archive.


class ToolcellSessionState(SandboxSessionState):
    type: Literal["toolcell"] = "toolcell"
    workspace_id: str


class ToolcellSession(BaseSandboxSession):
    """One workspace. It lasts until the client deletes it."""

    def __init__(self, state: ToolcellSessionState, sandbox: Sandbox, *, has_files: bool) -> None:
        self.state = state
        self._sandbox = sandbox
        self._env: dict[str, str] | None = None
        self._set_start_state_preserved(has_files)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Any:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _prepare_backend_workspace(self) -> None:
        if self.state.manifest.root != WORK_FOLDER:
            await self._sandbox.run(["mkdir", "-p", "--", self.state.manifest.root])

    def _prepare_exec_command(self, *command: str | Path, shell: Any, user: Any) -> Any:
        _refuse_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        if self._env is None:
            self._env = await self.state.manifest.environment.resolve()
        argv, root = list(map(str, command)), self.state.manifest.root
        try:
            done = await self._sandbox.run(argv, cwd=root, env=self._env, timeout=timeout)
        except CommandTimeout as late:
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout, cause=late) from late
        except (PermissionError, WorkspaceError) as error:
            raise errors.ExecTransportError(command=argv, message=str(error)) from error
        return ExecResult(stdout=done.stdout, stderr=done.stderr, exit_code=done.exit_code)

    async def read(self, path: Path, *, user: Any = None) -> io.IOBase:
        _refuse_user(user)
        real = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self._sandbox.read(real.as_posix()))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, WorkspaceError) as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: Any = None) -> None:
        _refuse_user(user)
        real = await self._validate_path_access(path, for_write=True)
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            await self._sandbox.write(real.as_posix(), content)
        except (OSError, WorkspaceError) as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def running(self) -> bool:
        return await self._sandbox.exists()

    async def persist_workspace(self) -> io.IOBase:
        root, archive = self._workspace_root_path(), temporary_path()
        excluded = shlex.split(" ".join(workspace_tar_exclude_args(self)))
        # The SDK refuses an archive that holds hard links.
        pack = ["tar", *excluded, "--hard-dereference", "-cf", archive, "."]
        try:
            done = await self._sandbox.run(pack, cwd=root.as_posix())
            if done.exit_code not in (0, _FILE_CHANGED_WHILE_READ):
                raise OSError(text(done.stderr))
            return io.BytesIO(await self._sandbox.read(archive))
        except (OSError, WorkspaceError) as error:
            raise errors.WorkspaceArchiveReadError(path=root, cause=error) from error
        finally:
            await self._sandbox.discard(archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = coerce_write_payload(path=root, data=data).stream.read()
        try:
            validate_tar_bytes(archive)
            done = await self._sandbox.run(["tar", "-x"], cwd=root.as_posix(), stdin=archive)
            if done.exit_code:
                raise OSError(text(done.stderr))
        except (OSError, UnsafeTarMemberError, WorkspaceError) as error:
            raise errors.WorkspaceArchiveWriteError(path=root, cause=error) from error


class ToolcellSandboxClient(BaseSandboxClient):
    """Opens a workspace for `tool` for each session. Pass it to `SandboxRunConfig(client=...)`."""

    backend_id = "toolcell"
    supports_default_options = True

    def __init__(self, client: Client, tool: str = SHELL) -> None:
        self._client, self._tool = require_blocking(client), tool

    async def create(
        self, *, snapshot: Any = None, manifest: Manifest | None = None, options: None = None
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(_in_work_folder(manifest or Manifest()))
        session_id = uuid.uuid4()
        snapshot = resolve_snapshot(snapshot, str(session_id))
        sandbox = await open_sandbox(self._client, self._tool)
        state = ToolcellSessionState(
            session_id=session_id, manifest=manifest, snapshot=snapshot, workspace_id=sandbox.id
        )
        return self._wrap_session(ToolcellSession(state, sandbox, has_files=False))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Attaches to the workspace. If it is gone, a new one starts from the state's snapshot."""
        if not isinstance(state, ToolcellSessionState):
            raise TypeError(f"This is the state of a {state.type} sandbox, not of a Toolcell one.")
        sandbox = Sandbox(self._client, state.workspace_id)
        if not (exists := await sandbox.exists()):
            sandbox = await open_sandbox(self._client, self._tool)
            state.workspace_id, state.workspace_root_ready = sandbox.id, False
        return self._wrap_session(ToolcellSession(state, sandbox, has_files=exists))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await Sandbox(self._client, session.state.workspace_id).close()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, ToolcellSessionState)


def _in_work_folder(manifest: Manifest) -> Manifest:
    if manifest.root == Manifest().root:
        return manifest.model_copy(update={"root": WORK_FOLDER})
    if not f"{manifest.root}/".startswith(f"{WORK_FOLDER}/"):
        raise ValueError(f"The manifest's root must be {WORK_FOLDER} or a folder in it.")
    return manifest


def _refuse_user(user: object) -> None:
    if user:
        raise ValueError(f"A workspace has one user, so nothing can run as {user}.")
