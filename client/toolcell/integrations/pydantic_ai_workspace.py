"""Makes a Toolcell workspace the workspace of a Pydantic AI run."""

import posixpath
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext, workspaces
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import CommandResult, FileEntry, WorkspaceRef
from pydantic_ai.workspaces.protocol import validate_timeout

from toolcell.client import Client
from toolcell.integrations._job import in_thread, require_blocking
from toolcell.integrations._sandbox import SHELL, CommandTimeout, Sandbox, WorkspaceGone, text
from toolcell.workspace_files import WORK_FOLDER, WorkspaceError

PROVIDER = "toolcell"
_MOVE = 'mv -fT -- "$1" "$2"'
# The copy is made beside its place, so that a failure leaves what was there.
_COPY = 't="${2%/*}/.copy-$$"; cp -aT -- "$1" "$t" && mv -fT "$t" "$2" || { rm -rf "$t"; exit 1; }'


@dataclass
class ToolcellWorkspace(AbstractCapability):
    """Gives each conversation a workspace, opened for `tool` when a run first uses it."""

    client: Client
    tool: str = SHELL

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> "ToolcellBackend | None":
        if ref and ref.provider != PROVIDER:
            return None
        return ToolcellBackend(self.client, self.tool, ref=ref)


class _Commands:
    """A backend that only runs commands, from which Pydantic AI derives file operations."""

    def __init__(self, client: Client, tool: str, ref: WorkspaceRef | None) -> None:
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"The workspace {ref.id} belongs to {ref.provider}, not to Toolcell.")
        self._client, self._tool = require_blocking(client), tool
        self._sandbox = Sandbox(client, ref.id) if ref else None
        self._opening = threading.Lock()
        self._seen = not ref

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._sandbox and WorkspaceRef(provider=PROVIDER, id=self._sandbox.id)

    async def sandbox(self) -> Sandbox:
        return self._sandbox or await in_thread(self._open)

    def _open(self) -> Sandbox:
        """The thread runs to its end, so a caller that is cancelled does not lose the workspace."""
        with self._opening:
            if not self._sandbox:
                self._sandbox = Sandbox(self._client, self._client.open_workspace(self._tool))
            return self._sandbox

    async def working_dir(self) -> str:
        await self.sandbox()
        if not self._seen:  # Attaching to a workspace that is gone must fail.
            await self.run(["true"])
            self._seen = True
        return WORK_FOLDER

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("Pass a string with shell=True, or a list of arguments without it.")
        validate_timeout(timeout)
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        with _translated():
            done = await (await self.sandbox()).run(argv, env=env, timeout=timeout)
        stdout, stderr = text(done.stdout), text(done.stderr)
        if done.truncated:
            raise workspaces.WorkspaceOutputLimitError(
                "The output passed run_shell's limit, `output_bytes`. Send it to a file instead.",
                limit=len(done.stdout) + len(done.stderr),
                stdout=stdout,
                stderr=stderr,
            )
        return CommandResult(exit_code=done.exit_code, stdout=stdout, stderr=stderr)


class ToolcellBackend:
    """Attaches to `ref`, or opens a workspace for `tool` on first use. It never closes one."""

    def __init__(
        self, client: Client, tool: str = SHELL, *, ref: WorkspaceRef | None = None
    ) -> None:
        self._commands = _Commands(client, tool, ref)
        self._by_shell = workspaces.Workspace(self._commands)

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._commands.ref

    async def working_dir(self) -> str:
        return await self._commands.working_dir()

    async def run(self, command: str | Sequence[str], **options: Any) -> CommandResult:
        return await self._commands.run(command, **options)

    async def read_bytes(self, path: str) -> bytes:
        with _translated():
            return await (await self._commands.sandbox()).read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        with _translated():
            await (await self._commands.sandbox()).write(path, data)

    async def stat(self, path: str) -> FileEntry:
        return await self._by_shell.stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return list(await self._by_shell.list_dir(path))

    async def exists(self, path: str) -> bool:
        return bool(await self._by_shell.exists(path))

    async def realpath(self, path: str) -> str:
        return str(await self._by_shell.realpath(path))

    async def make_dir(self, path: str) -> None:
        await self._by_shell.make_dir(path)

    async def remove(self, path: str) -> None:
        await self._by_shell.remove(path)

    async def move(self, src: str, dst: str) -> None:
        await self._transfer(_MOVE, src, dst)

    async def copy(self, src: str, dst: str) -> None:
        await self._transfer(_COPY, src, dst)

    async def _transfer(self, script: str, src: str, dst: str) -> None:
        """Pydantic AI's own way carries each file out and back, and loses modes and links."""
        await self.make_dir(posixpath.dirname(dst))
        done = await self.run(["sh", "-c", script, "sh", src, dst])
        if done.exit_code:
            denied = "Permission denied" in done.stderr
            raise (PermissionError if denied else OSError)(done.stderr.strip())


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except CommandTimeout as late:
        output = {"stdout": late.stdout, "stderr": late.stderr}
        raise workspaces.WorkspaceTimeoutError(str(late), **output) from None
    except WorkspaceGone as error:
        raise workspaces.WorkspaceUnavailableError(error.call.error) from None
    except WorkspaceError as error:
        raise workspaces.WorkspaceError(str(error)) from error
