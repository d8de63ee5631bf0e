"""Makes a workspace the sandbox of each Inspect sample: `Task(sandbox="toolcell")`.

Inspect finds this module through the package's entry point.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from toolcell.client import Client
from toolcell.integrations._sandbox import SHELL, CommandTimeout, Sandbox, open_sandbox, text
from toolcell.workspace_files import WorkspaceError

_OWN_USER = (None, "nobody", "65534")
_CANNOT_EXECUTE = 126
# More workspaces than the runtime has room for would take each other's place, and lose their
# processes. With default settings, a host with 8 GiB has room for this many.
_SAMPLES_AT_ONCE = 8


@cache
def _client() -> Client:
    return Client()


class ToolcellSandboxEnvironment(SandboxEnvironment):
    """One sample's workspace. The sandbox's config, if any, names the tool to open it for."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox = sandbox

    @property
    def workspace_id(self) -> str:
        return self._sandbox.id

    @classmethod
    def default_concurrency(cls) -> int:
        return _SAMPLES_AT_ONCE

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(tool := config or SHELL, str):
            raise TypeError('The config is the name of a tool, such as "run_python_data".')
        return {"default": cls(await open_sandbox(_client(), tool))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        stdin = input.encode() if isinstance(input, str) else input
        with _as_user(user):
            done = await self._sandbox.run(cmd, cwd=cwd, env=env, stdin=stdin, timeout=timeout)
        stdout, stderr = text(done.stdout), text(done.stderr)
        if done.exit_code == _CANNOT_EXECUTE and stderr.startswith("/usr/bin/env: "):
            raise PermissionError(stderr.strip())
        return ExecResult(not done.exit_code, done.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with _as_user(user):
            await self._sandbox.write(file, data)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        with _as_user(user):
            data = await self._sandbox.read(file)
        if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data


sandboxenv(name="toolcell")(ToolcellSandboxEnvironment)


@contextmanager
def _as_user(user: str | None) -> Iterator[None]:
    """Refuses any other user than the workspace's, and raises the errors that Inspect knows."""
    if user not in _OWN_USER:
        raise SandboxUserUnsupportedError(f"A workspace runs only as nobody, and not as {user}.")
    try:
        yield
    except CommandTimeout as late:
        raise SandboxTimeoutError(str(late), late.stdout + late.stderr, reason="command") from None
    except WorkspaceError as error:
        raise SandboxUnavailableError(str(error)) from error
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise OutputLimitExceededError("256 MiB", None) from error
        raise
