"""Reads a folder that an untrusted author wrote, and packs and hashes it reproducibly."""

import hashlib
import io
import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB

MAX_ENTRIES = 20_000
MAX_DEPTH = 32

_EXCLUDED = re.compile(
    r"\.(git|hg|svn|env.*|\w+_cache|hypothesis|idea|vscode|DS_Store|dockerignore|#.*)"
    r"|__pycache__|toolcell\.toml|.*(\.pyc|\.sw[op]|~)"
)


class File(NamedTuple):
    data: bytes
    executable: bool = False


def is_excluded(path: str) -> bool:
    """Whether the file belongs to an editor, version control, Python or the operator."""
    return bool(_EXCLUDED.fullmatch(path.rpartition("/")[2]))


def read_folder(
    folder: Path, *, max_bytes: int, remedy: str, skip: Callable[[str], bool] = is_excluded
) -> dict[str, File]:
    """Reads files by relative path. Follows symbolic links only within the folder."""
    root = os.path.realpath(folder)
    files = {}
    remaining = max_bytes
    try:
        for count, (name, path) in enumerate(_walk(root, root, "", skip)):
            if count == MAX_ENTRIES:
                raise SetupError(f"{folder} has over {MAX_ENTRIES} files and folders. {remedy}")
            if path is None:
                continue
            files[name] = _read(path, remaining + 1)
            remaining -= len(files[name].data)
            if remaining < 0:
                raise SetupError(f"{folder} passes {max_bytes // MIB} MiB at {name}. {remedy}")
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    return files


def _walk(
    root: str, folder: str, prefix: str, skip: Callable[[str], bool]
) -> Iterator[tuple[str, str | None]]:
    """Each entry's relative name, with its real path if it is not a folder."""
    if prefix.count("/") > MAX_DEPTH:
        raise SetupError(
            f"{root} has folders over {MAX_DEPTH} deep, or a loop of links, at {prefix[:80]}."
        )
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        name, path = prefix + entry.name, entry.path
        if skip(name):
            continue
        if entry.is_symlink():
            path = os.path.realpath(path)
            if os.path.commonpath([root, path]) != root:
                raise SetupError(
                    f"{entry.path} is a link that leads out of the tool's folder. "
                    "Copy the file into the folder instead."
                )
        if not entry.is_dir():
            yield name, path
        elif not os.path.exists(os.path.join(path, "pyvenv.cfg")):
            yield name, None
            yield from _walk(root, path, name + "/", skip)


def _read(path: str, max_bytes: int) -> File:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
        status = os.fstat(stream.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise SetupError(f"{path} is not a regular file. Remove it from the tool's folder.")
        return File(
            stream.read(min(max_bytes, status.st_size)), bool(status.st_mode & stat.S_IXUSR)
        )


def pack(files: Mapping[str, File]) -> bytes:
    """A tar that depends on nothing but the names, the contents and what is executable."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, file in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(file.data)
            member.mode = 0o755 if file.executable else 0o644
            archive.addfile(member, io.BytesIO(file.data))
    return buffer.getvalue()


def fingerprint(*parts: str | bytes) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return whole.hexdigest()


def content_tag(kind: str, *parts: str | bytes) -> str:
    """An image tag that changes whenever one of the image's inputs does."""
    return f"toolcell/{kind}:{fingerprint(*parts)[:24]}"
