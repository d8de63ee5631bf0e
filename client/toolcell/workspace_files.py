"""The calls that put, get, list and remove a workspace's files, for both clients.

Each operation is a generator that yields the calls to make, and is sent each one's answer.
"""

import errno
import posixpath
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from toolcell.requests import Executable, FileSources, read_local
from toolcell.results import Call, Outcome

WORK_FOLDER = "/tmp/work"
MAX_FILES = 1000
_INLINE_BYTES = 16 * 1024 * 1024
_STREAMED_BYTES = 256 * 1024 * 1024

SandboxPath = str | PurePosixPath
"""Relative to the work folder or, in the workspace of a code tool, absolute."""


class WorkspaceError(Exception):
    """A file operation was refused or failed, other than for a reason that OSError has."""

    def __init__(self, call: Call) -> None:
        waiting = ""
        if call.outcome is Outcome.PENDING_APPROVAL:
            waiting = f"The {call.tool} call {call.call_id} runs only once it is approved. "
        super().__init__(f"{call.outcome}: {waiting}{call.error}")
        self.call = call


@dataclass(frozen=True)
class Entry:
    """A file, folder or link. Its path is relative to the folder that was listed."""

    path: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified: float
    """In seconds since the Unix epoch."""
    target: str
    """Where a link points."""


@dataclass(frozen=True)
class Step:
    tool: str
    arguments: dict[str, Any]
    files: FileSources = field(default_factory=dict)
    streamed: bool = False


_T = TypeVar("_T")
Steps = Generator[Step, Call, _T]


def locate(paths: Iterable[SandboxPath]) -> dict[str, dict[str, str]]:
    """By folder ("" for the work folder): each of its paths, and that path relative to it."""
    folders: dict[str, dict[str, str]] = {}
    for path in map(str, paths):
        # A file's name cannot hold "..", and after a link only the workspace knows where it leads.
        whole = path if path.startswith("/") else f"{WORK_FOLDER}/{path}"
        above, climbs, rest = whole.rpartition("/../")
        if "/." in rest or "//" in rest or rest.endswith("/") or climbs:
            rest = posixpath.normpath(rest)
        folder, name = above + climbs or "/", rest.lstrip("/")
        if not climbs and f"/{name}".startswith(f"{WORK_FOLDER}/"):
            folder, name = "", name[len(WORK_FOLDER) :]
        folders.setdefault(folder, {})[path] = name
    return folders


def put_one(path: SandboxPath, data: bytes | Path, executable: bool) -> Steps[None]:
    if executable:
        data = Executable(data.read_bytes() if isinstance(data, Path) else data)
    return put({str(path): data}, {})


def put(
    files: FileSources, links: Mapping[str, str], folders: Iterable[SandboxPath] = ()
) -> Steps[None]:
    for folder, names in locate(files).items():
        given = [*{names[str(p)]: data for p, data in files.items() if str(p) in names}.items()]
        for start in range(0, len(given), MAX_FILES):
            yield from _put_in(folder, given[start : start + MAX_FILES])
    for folder, names in locate(links).items():
        pairs = [(names[str(path)], to) for path, to in links.items() if str(path) in names]
        for start in range(0, len(pairs), MAX_FILES):
            arguments = {"folder": folder, "links": dict(pairs[start : start + MAX_FILES])}
            checked((yield Step("workspace_put", arguments)))
    for folder, names in locate(folders).items():
        for batch in batches(dict.fromkeys(names.values(), 0)):
            checked((yield Step("workspace_put", {"folder": folder, "folders": batch})))


def _put_in(folder: str, given: list[tuple[str, bytes | Path]]) -> Steps[None]:
    # To measure a small file takes half as long as to read it.
    sources = {name: read_local(data, _INLINE_BYTES // MAX_FILES) for name, data in given}
    sizes = {k: v.stat().st_size if isinstance(v, Path) else len(v) for k, v in sources.items()}
    for batch in batches(sizes):
        streamed = sum(sizes[name] for name in batch) > _INLINE_BYTES
        sent = {name: sources[name] for name in batch}
        checked((yield Step("workspace_put", {"folder": folder}, sent, streamed)))


def get(paths: Iterable[SandboxPath]) -> Steps[dict[str, bytes]]:
    files = dict.fromkeys(map(str, paths), b"")  # In the order that they were asked for.
    for folder, names in locate(files).items():
        found = yield from _get_from(folder, list(dict.fromkeys(names.values())))
        files |= {path: found[name] for path, name in names.items()}
    return files


def _get_from(folder: str, names: list[str]) -> Steps[dict[str, bytes]]:
    found: dict[str, bytes] = {}
    # Sizes are not known, so the quickest way is tried first, then a stream, then fewer files.
    pending = [(names[at : at + MAX_FILES], False) for at in range(0, len(names), MAX_FILES)]
    while pending:
        batch, streamed = pending.pop()
        call = yield Step("workspace_get", {"folder": folder, "paths": batch}, streamed=streamed)
        if _errno_of(call) != errno.EFBIG or (streamed and len(batch) == 1):
            found |= checked(call).files
        elif streamed:
            pending += [(batch[::2], True), (batch[1::2], True)]
        else:
            pending.append((batch, True))
    if missing := set(names) - found.keys():
        raise OSError(errno.EINVAL, "Toolcell does not carry a file with this name", min(missing))
    return found


def list_folder(path: SandboxPath, recursive: bool) -> Steps[list[Entry]]:
    call = checked((yield Step("workspace_list", {"path": str(path), "recursive": recursive})))
    return [
        Entry(
            each["path"],
            each["kind"],
            int(each.get("size", 0)),
            each.get("mode", 0),
            each.get("modified", 0),
            each.get("target", ""),
        )
        for each in call.result.get("entries", ())
    ]


def remove(path: SandboxPath, recursive: bool) -> Steps[None]:
    checked((yield Step("workspace_remove", {"paths": [str(path)], "recursive": recursive})))


def checked(call: Call) -> Call:
    """Raises the OSError that the workspace met, such as FileNotFoundError, or WorkspaceError."""
    if call.outcome is Outcome.OK:
        return call
    if number := _errno_of(call):
        raise OSError(number, (call.error or "").partition(": ")[2])
    raise WorkspaceError(call)


def _errno_of(call: Call) -> int:
    name = (call.error or "").partition(": ")[0]
    is_errno = call.outcome is Outcome.TOOL_ERROR and name in errno.errorcode.values()
    return int(getattr(errno, name)) if is_errno else 0


def batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The names in groups, each as much as one call carries."""
    batch: list[str] = []
    total = 0
    for name, size in sizes.items():
        if batch and (len(batch) == MAX_FILES or total + size > _STREAMED_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    if batch:
        yield batch
