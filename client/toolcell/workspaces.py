"""A workspace as an object, for the blocking client and for the asyncio one."""

import builtins
import io
from collections import defaultdict
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from typing_extensions import Self, Unpack

from toolcell import workspace_files
from toolcell.requests import Arguments, CallOptions, FileSources
from toolcell.results import Call, Event, FileChunk
from toolcell.workspace_files import Entry, SandboxPath, Step, Steps

_T = TypeVar("_T")


class _Client(Protocol):
    def call(self, *args: Any, **kwargs: Any) -> Call: ...

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Event]: ...

    def create_snapshot(self, workspace: str) -> str: ...

    def close_workspace(self, workspace: str) -> None: ...


class _AsyncClient(Protocol):
    async def call(self, *args: Any, **kwargs: Any) -> Call: ...

    def stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Event, None]: ...

    async def open_workspace(self, tool: str, *, snapshot: str) -> str: ...

    async def create_snapshot(self, workspace: str) -> str: ...

    async def close_workspace(self, workspace: str) -> None: ...


def check_names(id: str | None, snapshot: str | None) -> None:
    """An empty one would otherwise open an empty workspace without a word."""
    if "" in (id, snapshot):
        raise ValueError("The id of a workspace or a snapshot cannot be empty.")
    if id and snapshot:
        raise ValueError("Give id to attach to a workspace or snapshot to start one, not both.")


class Workspace:
    """A sandbox that keeps its files, variables and processes between calls. Threads can share it.

    Each file operation is a recorded call. It raises the OSError that the workspace met, such as
    FileNotFoundError, or WorkspaceError if the call was refused or the workspace is gone.
    """

    def __init__(self, client: _Client, id: str, *, close_on_exit: bool) -> None:
        self.id = id
        self._client = client
        self._close_on_exit = close_on_exit

    def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Call:
        options["workspace"] = self.id
        return self._client.call(name, arguments, files=files, **options)

    def stream(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Iterator[Event]:
        options["workspace"] = self.id
        return self._client.stream(name, arguments, files=files, **options)

    def put(self, path: SandboxPath, data: bytes | Path, *, executable: bool = False) -> None:
        """Store bytes, or a local file with its executable bit. Missing folders are made."""
        self._run(workspace_files.put_one(path, data, executable))

    def put_many(
        self,
        files: Mapping[str, bytes | Path],
        *,
        links: Mapping[str, str] | None = None,
        folders: Iterable[SandboxPath] = (),
    ) -> None:
        """Store files, 1,000 to a call, and make `folders` and links to the targets in `links`."""
        self._run(workspace_files.put(files, links or {}, folders))

    def get(self, path: SandboxPath) -> bytes:
        return self.get_many([path])[str(path)]

    def get_many(self, paths: Iterable[SandboxPath]) -> dict[str, bytes]:
        return self._run(workspace_files.get(paths))

    def list(self, path: SandboxPath = ".", *, recursive: bool = True) -> builtins.list[Entry]:
        return self._run(workspace_files.list_folder(path, recursive))

    def remove(self, path: SandboxPath, *, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder. With `recursive`, any folder."""
        self._run(workspace_files.remove(path, recursive))

    def snapshot(self) -> str:
        """Save a copy of the work folder. `client.workspace(snapshot=...)` takes the result."""
        return self._client.create_snapshot(self.id)

    def close(self) -> None:
        self._client.close_workspace(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._close_on_exit:
            self.close()

    def _run(self, steps: Steps[_T]) -> _T:
        try:
            step = next(steps)
            while True:
                step = steps.send(self._take(step))
        except StopIteration as done:
            result: _T = done.value
            return result

    def _take(self, step: Step) -> Call:
        if not step.streamed:
            return self.call(step.tool, step.arguments, files=step.files)
        gathered = _GatheredCall()
        for event in self.stream(step.tool, step.arguments, files=step.files):
            gathered.add(event)
        return gathered.call


class AsyncWorkspace:
    """The asyncio form of Workspace. Open it with `async with`, or with `await`."""

    def __init__(self, client: _AsyncClient, tool: str, id: str | None, snapshot: str = "") -> None:
        self.id = id or ""
        self._client = client
        self._tool = tool
        self._snapshot = snapshot
        self._close_on_exit = not id

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> Call:
        options["workspace"] = self._opened_id()
        return await self._client.call(name, arguments, files=files, **options)

    def stream(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        files: FileSources | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Event, None]:
        options["workspace"] = self._opened_id()
        return self._client.stream(name, arguments, files=files, **options)

    async def put(self, path: SandboxPath, data: bytes | Path, *, executable: bool = False) -> None:
        await self._run(workspace_files.put_one(path, data, executable))

    async def put_many(
        self,
        files: Mapping[str, bytes | Path],
        *,
        links: Mapping[str, str] | None = None,
        folders: Iterable[SandboxPath] = (),
    ) -> None:
        await self._run(workspace_files.put(files, links or {}, folders))

    async def get(self, path: SandboxPath) -> bytes:
        return (await self.get_many([path]))[str(path)]

    async def get_many(self, paths: Iterable[SandboxPath]) -> dict[str, bytes]:
        return await self._run(workspace_files.get(paths))

    async def list(
        self, path: SandboxPath = ".", *, recursive: bool = True
    ) -> builtins.list[Entry]:
        return await self._run(workspace_files.list_folder(path, recursive))

    async def remove(self, path: SandboxPath, *, recursive: bool = False) -> None:
        await self._run(workspace_files.remove(path, recursive))

    async def snapshot(self) -> str:
        return await self._client.create_snapshot(self._opened_id())

    async def close(self) -> None:
        await self._client.close_workspace(self._opened_id())

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self.id = self.id or await self._client.open_workspace(self._tool, snapshot=self._snapshot)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._close_on_exit:
            await self.close()

    def _opened_id(self) -> str:
        if not self.id:  # Without an id, a call would run in a fresh sandbox.
            raise RuntimeError("Open the workspace first, with `async with` or `await`.")
        return self.id

    async def _run(self, steps: Steps[_T]) -> _T:
        try:
            step = next(steps)
            while True:
                step = steps.send(await self._take(step))
        except StopIteration as done:
            result: _T = done.value
            return result

    async def _take(self, step: Step) -> Call:
        if not step.streamed:
            return await self.call(step.tool, step.arguments, files=step.files)
        gathered = _GatheredCall()
        async for event in self.stream(step.tool, step.arguments, files=step.files):
            gathered.add(event)
        return gathered.call


class _GatheredCall:
    """Makes a streamed call's files whole. Each is in memory once, since `getvalue` is no copy."""

    call: Call

    def __init__(self) -> None:
        self._files: defaultdict[str, io.BytesIO] = defaultdict(io.BytesIO)

    def add(self, event: Event) -> None:
        if isinstance(event, FileChunk):
            self._files[event.path].write(event.data)
        elif isinstance(event, Call):
            files = {path: file.getvalue() for path, file in self._files.items()}
            self.call = replace(event, files=files)
