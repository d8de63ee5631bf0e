"""Checks that a folder of the host is safe to mount in a sandbox."""

import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from toolcell_runtime.core.errors import SetupError

_KERNEL = (Path("/proc"), Path("/sys"), Path("/dev"))

ProtectedPaths = Callable[[], Iterable[Path]]


def check_folder(source: str | Path, protected: Iterable[Path]) -> Path:
    """The folder's real path, or SetupError. Blocks for as long as listing all of it takes.

    `protected` is the state folder, and the files that hold settings, keys and secrets.
    """
    folder = Path(source).resolve()

    def refuse(why: str) -> SetupError:
        return SetupError(f"The folder {source} cannot be granted: {why}")

    if not folder.is_dir():
        raise refuse("there is no such folder.")
    for own in map(Path.resolve, protected):
        if folder.is_relative_to(own) or own.is_relative_to(folder):
            raise refuse(f"it overlaps {own}, which is Toolcell's own. Grant a folder outside it.")
    if any(folder.is_relative_to(place) for place in _KERNEL):
        raise refuse("it is one of the kernel's file systems.")
    pending = [str(folder)]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                        # A read-only mount does not stop anyone writing to one of these.
                        kind = "socket" if stat.S_ISSOCK(entry.stat().st_mode) else "pipe or device"
                        raise refuse(f"it holds the {kind} {entry.path}, a way out of the sandbox.")
        except FileNotFoundError:
            continue
        except PermissionError as error:
            # A sandbox can enter a folder that others may enter, even one that we cannot list.
            if os.stat(error.filename).st_mode & stat.S_IXOTH:
                raise refuse(f"{error.filename} cannot be listed, so cannot be checked.") from None
    return folder
