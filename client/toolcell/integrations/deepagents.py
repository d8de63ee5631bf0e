"""Makes a workspace the backend of a LangChain deep agent."""

from contextlib import suppress

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from toolcell.client import Client
from toolcell.integrations._sandbox import CommandTimeout, Completed, Sandbox, text

_FILE_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}
_TIMED_OUT, _CANNOT_EXECUTE = 124, 126


class ToolcellSandbox(BaseSandbox):
    """Runs an agent's commands and file tools in a workspace, which the caller opens and closes."""

    def __init__(self, client: Client, workspace_id: str) -> None:
        self._sandbox = Sandbox(client, workspace_id)

    @property
    def id(self) -> str:
        return self._sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return _response(self._sandbox.run_script(f"exec 2>&1; {command}", timeout or None))
        except (CommandTimeout, PermissionError) as error:
            return _failure(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited method, it stops the command when it is cancelled."""
        try:
            done = await self._sandbox.arun_script(f"exec 2>&1; {command}", timeout or None)
        except (CommandTimeout, PermissionError) as error:
            return _failure(error)
        return _response(done)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        if len(files) > 1 and all(path.startswith("/") for path, _ in files):
            with suppress(OSError):  # If one of them fails, each is tried alone to find which.
                self._sandbox.put(dict(files))
                return [FileUploadResponse(path) for path, _ in files]
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, data: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self._sandbox.put({path: data})
        except OSError as error:
            return FileUploadResponse(path, error=_file_error(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self._sandbox.get(path))
        except OSError as error:
            return FileDownloadResponse(path, error=_file_error(error))


def _response(done: Completed) -> ExecuteResponse:
    return ExecuteResponse(text(done.stdout + done.stderr), done.exit_code, done.truncated)


def _failure(error: OSError) -> ExecuteResponse:
    """An exception would end the agent's run, and the model can act on these."""
    if isinstance(error, CommandTimeout):
        return ExecuteResponse(f"{error.stdout}\n{error}".lstrip("\n"), _TIMED_OUT)
    return ExecuteResponse(str(error), _CANNOT_EXECUTE)


def _file_error(error: OSError) -> str:
    return _FILE_ERRORS.get(type(error), str(error))
