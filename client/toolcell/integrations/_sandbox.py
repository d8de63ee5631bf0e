"""A workspace as frameworks expect a sandbox to be: it runs programs, and reads and writes files.

Each sandbox adapter translates these results and errors into its framework's own.
"""

import errno
import logging
import posixpath
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import grpc

from toolcell.client import Client
from toolcell.errors import RpcError
from toolcell.integrations._job import Job, in_thread, require_blocking, with_retries
from toolcell.results import Call, Outcome
from toolcell.workspace_files import WORK_FOLDER, WorkspaceError

log = logging.getLogger(__name__)

SHELL = "run_shell"
_REFUSED = (Outcome.DENIED, Outcome.REJECTED)
_KILLED = 137


class WorkspaceGone(WorkspaceError):
    """The workspace has ended, or never existed."""


class CommandTimeout(TimeoutError):
    """The command was killed at its time limit."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.error)
        self.stdout, self.stderr = text(call.stdout), text(call.stderr)


@dataclass(frozen=True)
class Completed:
    """A command that ran until it exited or was killed for want of memory."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether the middle of the output was replaced by a line that says where all of it is."""


class Sandbox:
    """Each command starts in the work folder, and its `cd` and `export` end with it.

    Any method raises PermissionError if policy refuses the call, and WorkspaceGone.
    """

    def __init__(self, client: Client, workspace_id: str) -> None:
        self.id = workspace_id
        self._client = require_blocking(client)
        self._workspace = client.workspace(id=workspace_id)

    def run_script(self, script: str, timeout: float | None = None) -> Completed:
        """Runs shell code. Raises CommandTimeout."""
        return _completed(self._job(script, WORK_FOLDER, timeout).run())

    async def arun_script(self, script: str, timeout: float | None = None) -> Completed:
        return _completed(await self._job(script, WORK_FOLDER, timeout).arun())

    async def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes | None = None,
        timeout: float | None = None,
    ) -> Completed:
        """Runs a program, whose arguments no shell interprets. Raises CommandTimeout."""
        script = exec_line(argv, env or {})
        folder = posixpath.join(WORK_FOLDER, cwd or "")
        if not stdin:
            return _completed(await self._job(script, folder, timeout).arun())
        path, done = temporary_path(), None
        try:
            await self.write(path, stdin)
            script = f"exec <{path} && /bin/rm {path} && {script}"
            done = _completed(await self._job(script, folder, timeout).arun())
            return done
        finally:
            if not done or done.exit_code:  # It may have ended before it removed the file.
                await self.discard(path)

    def get(self, path: str) -> bytes:
        with _translated():
            return with_retries(partial(self._workspace.get, path))

    def put(self, files: Mapping[str, bytes]) -> None:
        with _translated():
            with_retries(partial(self._workspace.put_many, files))

    async def read(self, path: str) -> bytes:
        return await in_thread(partial(self.get, path))

    async def write(self, path: str, data: bytes) -> None:
        await in_thread(partial(self.put, {path: data}))

    async def discard(self, path: str) -> None:
        """Removes a temporary file, if it can."""
        with suppress(OSError, RpcError, WorkspaceError):
            await in_thread(partial(self._workspace.remove, path))

    async def exists(self) -> bool:
        try:
            await self.arun_script(":")
        except WorkspaceGone:
            return False
        return True

    async def close(self) -> None:
        await in_thread(partial(with_retries, self._workspace.close))

    def _job(self, script: str, folder: str, timeout: float | None) -> Job:
        # The EXIT trap is how run_shell keeps a command's folder and variables for the next.
        command = f"trap - EXIT; cd {shlex.quote(folder)} || exit; {script}"
        request_id = uuid.uuid4().hex
        send = partial(
            self._workspace.call,
            SHELL,
            {"command": command},
            timeout=timeout,
            request_id=request_id,
        )
        return Job(self._client, send, wait=True, request_id=request_id)


async def open_sandbox(client: Client, tool: str) -> Sandbox:
    return Sandbox(client, await in_thread(partial(client.open_workspace, tool)))


def exec_line(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """Shell code that replaces the shell with this program."""
    if not argv:
        raise ValueError("The command is empty.")
    if bad := [name for name in env if not name or "=" in name]:
        raise ValueError(f"{bad[0]!r} cannot be the name of an environment variable.")
    # `env` would take a program whose path holds "=" for one more variable.
    launcher = ["/usr/bin/nice", "-n0", "--"] if "=" in argv[0] else []
    variables = [f"{name}={value}" for name, value in env.items()]
    return shlex.join(["exec", "/usr/bin/env", "--", *variables, *launcher, *argv])


def temporary_path() -> str:
    """It is outside the work folder, so commands do not come across it and no call returns it."""
    return f"/tmp/.transfer-{uuid.uuid4().hex}"


def text(output: bytes) -> str:
    return output.decode(errors="replace")


def _completed(call: Call) -> Completed:
    if call.workspace_ended or call.outcome in _REFUSED:
        raise _error_for(call)
    if call.state_reset:
        log.warning("%s", " ".join(call.notes) or call.error)
    if call.outcome is Outcome.TIMEOUT:
        raise CommandTimeout(call)
    if call.outcome is Outcome.OK:
        return Completed(0, call.stdout, call.stderr, call.output_truncated)
    exit_code = _KILLED if call.outcome is Outcome.OUT_OF_MEMORY else call.exit_code
    if not exit_code:
        raise _error_for(call)
    # A program that meets a limit seldom says which.
    why = f"\n{call.error}\n".encode() if call.limit else b""
    return Completed(exit_code, call.stdout, call.stderr + why, call.output_truncated)


def _error_for(call: Call) -> Exception:
    if call.workspace_ended:
        return WorkspaceGone(call)
    return PermissionError(call.error) if call.outcome in _REFUSED else WorkspaceError(call)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except WorkspaceError as error:
        raise _error_for(error.call) from None
    except RpcError as error:
        if error.code is not grpc.StatusCode.INVALID_ARGUMENT:
            raise
        raise OSError(errno.EINVAL, str(error)) from None  # The path or the size is refused.
