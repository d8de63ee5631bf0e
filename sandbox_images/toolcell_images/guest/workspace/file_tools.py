"""workspace_put, workspace_get, workspace_list and workspace_remove.

The supervisor does them itself, so they need no free process and wait for no running command. A
failure's message starts with the name of its errno, such as "ENOENT: ".
"""

from __future__ import annotations

import errno
import os
import stat
from binascii import crc32

from .. import fast_json, frames, layout, work_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .stream import Stream

_INCOMING = f"{layout.PRIVATE}/incoming"
# Writing a tool's code, or a process's memory, would run code that no rule has seen. A granted
# folder may be read only by its tool, under that tool's rules and approval.
_CLOSED = (f"{layout.PRIVATE}/", "/proc/", f"{layout.DATA}/")
_WORK = f"{layout.WORK}/"
_WRITE = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_MAX_ENTRIES = 50_000
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Upload:
    """A call's files as they arrive. They wait aside, so that no process sees half of one."""

    def __init__(self, stream_id: int) -> None:
        self.folders: dict[str, tuple[str, dict[str, int]]] = {}
        """For each folder in their names: where its files wait, and their checksums by name."""
        self.executable: set[str] = set()
        self.error: OSError | None = None
        self._prefix = f"{_INCOMING}/{stream_id}-"

    def receive(self, payload: bytes) -> None:
        if self.error:
            return
        end = payload.index(b"\0")
        name, data = payload[:end].decode(), memoryview(payload)[end + 1 :]
        parent, _, last = name.rpartition("/")
        try:
            if parent not in self.folders:
                self.folders[parent] = f"{self._prefix}{len(self.folders)}", {}
                os.makedirs(self.folders[parent][0])
            waiting, checksums = self.folders[parent]
            flags = os.O_APPEND if last in checksums else os.O_CREAT | os.O_EXCL
            checksums[last] = crc32(data, checksums.get(last, 0))
            fd = os.open(f"{waiting}/{last}", flags | _WRITE, 0o644)
            try:
                work_folder.write_all(fd, data)
            finally:
                os.close(fd)
        except OSError as error:
            self.error = OSError(error.errno, error.strerror, name)
            self.discard()

    def discard(self) -> None:
        while self.folders:
            waiting, checksums = self.folders.popitem()[1]
            for name in checksums:
                work_folder.discard(f"{waiting}/{name}")
            try:
                os.rmdir(waiting)
            except OSError:  # It has been moved to its place.
                continue


class FileTools:
    """The operations on one workspace's files. If `confined`, they reach only the work folder."""

    def __init__(self, folder: work_folder.WorkFolder, confined: bool) -> None:
        self._folder = folder
        self._confined = confined
        self._real_folders: dict[str, str] = {}
        """Holds only while one operation runs without a pause, and changes no link."""

    def run(self, stream: Stream, request: dict[str, Any], upload: Upload) -> Iterator[None]:
        """Does one call in steps, between which the supervisor serves the others."""
        arguments, result = fast_json.decode(request["arguments"]), {}
        try:
            work_folder.repair()
            self._real_folders.clear()
            if (operation := request["file_tool"]) == "workspace_put":
                self.store(upload, arguments.get("folder", ""))
                self._link(arguments.get("folder", ""), arguments.get("links", {}))
                for name in arguments.get("folders", ()):
                    os.makedirs(self._resolve(arguments.get("folder", ""), name), exist_ok=True)
            elif operation == "workspace_get":
                yield from self._get(stream, arguments, request["max_file_bytes"])
            elif operation == "workspace_list":
                result = {"entries": self._list(arguments)}
            else:
                self._remove(arguments)
        except OSError as error:
            fail(stream, error)
        else:
            body = fast_json.encode(result)
            fits = len(body) <= request["result_bytes"]
            stream.end(frames.RETURNED if fits else frames.LARGE_RESULT, body * fits)
        finally:
            upload.discard()

    def store(self, upload: Upload, folder: str, *, follow: bool = True) -> None:
        """Move the files to their places. One that is replaced keeps its mode. Raises OSError."""
        if upload.error:
            raise upload.error
        self._real_folders.clear()
        for parent, (waiting, checksums) in sorted(upload.folders.items()):
            prefix = f"{parent}/" if parent else ""
            executable = {last for last in checksums if prefix + last in upload.executable}
            if _is_missing(target := self._real_folder(os.path.join(layout.WORK, folder, parent))):
                # The files of a new folder are all allowed, or none is.
                self._resolve(folder, prefix + min(checksums))
                _move_folder(waiting, target, executable)
                while checksums:
                    last, checksum = checksums.popitem()
                    self._folder.acknowledge(f"{target}/{last}", checksum)
            for last in list(checksums):
                path, old = self._find(folder, prefix + last, follow=follow)
                _move_file(f"{waiting}/{last}", path, old, last in executable, check=follow)
                self._folder.acknowledge(path, checksums.pop(last))
                if old and stat.S_ISLNK(old.st_mode):
                    self._real_folders.clear()

    def _link(self, folder: str, links: dict[str, str]) -> None:
        for name, target in links.items():
            self._real_folders.clear()
            path, old = self._find(folder, name, follow=False)
            # The tool would follow it. Where ".." leads depends on links that can be made later.
            if self._confined and (target.startswith("/") or ".." in target.split("/")):
                message = 'Here a link\'s target must be a relative path without ".."'
                raise OSError(errno.EACCES, message, path)
            _make_parent(path)
            _mode_to_replace(path, old, check=False)
            work_folder.discard(path)
            os.symlink(_without_nul(target), path)
            self._folder.acknowledge(path, None)

    def _get(self, stream: Stream, arguments: dict[str, Any], room: int) -> Iterator[None]:
        found = {}
        for name in arguments["paths"]:
            path, status = self._find(arguments.get("folder", ""), name, also=layout.OUTPUT)
            status = status or os.lstat(path)  # This raises the cause.
            if stat.S_ISDIR(status.st_mode):
                raise _error(errno.EISDIR, path)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            if (room := room - status.st_size) < 0:
                raise OSError(errno.EFBIG, "The files are larger than one call returns", path)
            found[name] = path, status
        for name, (path, status) in found.items():
            for data in work_folder.chunks(os.fsencode(path), status.st_size):
                stream.send(frames.FILE, name.encode() + b"\0", data)
                yield
            if status.st_mode & stat.S_IXUSR:
                stream.send(frames.EXECUTABLE, name.encode())

    def _list(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        root = self._resolve("", arguments.get("path", ""))
        entries = []
        pending = [""]
        while pending:
            prefix = pending.pop()
            try:
                names = os.listdir(os.path.join(root, prefix))
            except OSError:
                if prefix:  # It is listed itself, though what it holds cannot be.
                    continue
                raise
            for name in names:
                try:
                    entry = _describe(root, prefix + name)
                except OSError:  # It has just been removed.
                    continue
                entries.append(entry)
                is_open = not os.path.join(root, prefix, name, "").startswith(_CLOSED)
                if entry["kind"] == "folder" and arguments.get("recursive") and is_open:
                    pending.append(f"{prefix}{name}/")
            if len(entries) > _MAX_ENTRIES:
                message = f"It holds over {_MAX_ENTRIES:,} entries, so list its folders one by one"
                raise OSError(errno.E2BIG, message, root)
        return sorted(entries, key=lambda entry: entry["path"])

    def _remove(self, arguments: dict[str, Any]) -> None:
        import shutil

        for name in arguments["paths"]:
            self._real_folders.clear()
            path = self._resolve("", name, follow=False)
            if _WORK.startswith(path.rstrip("/") + "/"):
                raise OSError(errno.EINVAL, "The work folder itself cannot be removed", path)
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
            elif arguments.get("recursive"):
                try:
                    shutil.rmtree(path)
                except RecursionError:
                    raise OSError(errno.ELOOP, "Its folders are nested too deeply", path) from None
            else:
                os.rmdir(path)
            self._folder.forget(path)

    def _resolve(self, folder: str, name: str, *, follow: bool = True) -> str:
        return self._find(folder, name, follow=follow)[0]

    def _real_folder(self, path: str) -> str:
        """It is empty for the root."""
        if path not in self._real_folders:
            self._real_folders[path] = os.path.realpath(_without_nul(f"{path}/")).rstrip("/")
        return self._real_folders[path]

    def _find(
        self, folder: str, name: str, *, follow: bool = True, also: str = ""
    ) -> tuple[str, os.stat_result | None]:
        """The real path, and what is there. Without `follow`, a link at its end is not followed."""
        given = _without_nul(os.path.join(layout.WORK, folder, name)).rstrip("/")
        parent, _, last = given.rpartition("/")
        status = _status(path := f"{self._real_folder(parent)}/{last}")
        if last in (".", "..") or (follow and status and stat.S_ISLNK(status.st_mode)):
            status = _status(path := os.path.realpath(path))
        if f"{path}/".startswith(_CLOSED):
            raise _error(errno.EACCES, given)
        if self._confined and not f"{path}/".startswith((_WORK, f"{also or layout.WORK}/")):
            raise OSError(errno.EACCES, "It is outside the work folder", given)
        return path, status


def fail(stream: Stream, error: OSError) -> None:
    code = errno.errorcode.get(error.errno or 0, "EIO")
    place = f": {os.fsdecode(error.filename)!r}" if error.filename else ""
    message = f"{code}: {error.strerror}{place}.".encode(errors="backslashreplace")
    stream.end(frames.FAILED, message, hits=frames.HIT_SCRATCH * (error.errno == errno.ENOSPC))


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:  # Whatever uses the path then meets the same error.
        return None


def _is_missing(folder: str) -> bool:
    try:
        os.lstat(folder or "/")
    except OSError as error:  # For any other cause, whatever uses the folder then fails.
        return error.errno == errno.ENOENT
    return False


def _make_parent(path: str) -> None:
    if _is_missing(folder := path.rpartition("/")[0]):
        os.makedirs(folder)


def _move_folder(waiting: str, path: str, executable: set[str]) -> None:
    """A new folder takes one rename, however many files it has."""
    try:
        for name in executable:
            os.chmod(f"{waiting}/{name}", 0o755)
        _make_parent(path)
        os.rename(waiting, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _move_file(
    waiting: str, path: str, old: os.stat_result | None, executable: bool, *, check: bool
) -> None:
    try:
        if (mode := _mode_to_replace(path, old, check=check) | 0o111 * executable) != 0o644:
            os.chmod(waiting, mode)
        try:
            os.replace(waiting, path)
        except FileNotFoundError:  # A link has led to a folder that is not there yet.
            _make_parent(path)
            os.replace(waiting, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _mode_to_replace(path: str, status: os.stat_result | None, *, check: bool) -> int:
    """The mode for a new file that takes the place of what has this status."""
    if not status:
        return 0o644
    if stat.S_ISDIR(status.st_mode):
        raise _error(errno.EISDIR, path)
    if check and not os.access(path, os.W_OK):
        raise _error(errno.EACCES, path)
    return stat.S_IMODE(status.st_mode) if stat.S_ISREG(status.st_mode) else 0o644


def _describe(root: str, name: str) -> dict[str, Any]:
    status = os.lstat(path := os.path.join(root, name))
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    return {
        "path": _text(name),
        "kind": kind,
        "size": status.st_size if kind == "file" else 0,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
        "target": _text(os.readlink(path)) if kind == "link" else "",
    }


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _without_nul(path: str) -> str:
    if "\0" in path:
        raise OSError(errno.EINVAL, "A path cannot hold a NUL character", path)
    return path


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
