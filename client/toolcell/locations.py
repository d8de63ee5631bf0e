"""Where Toolcell keeps its state and its sockets."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolcell.errors import ConfigError

# sun_path holds 104 bytes on macOS and 108 on Linux, with the terminator.
_MAX_SOCKET_FOLDER_BYTES = 80
# gRPC parses an address as a comma-separated list of URIs.
_NOT_IN_AN_ADDRESS = frozenset("%?#,")


def home() -> Path:
    """The state folder: TOOLCELL_HOME, else the platform's."""
    if named := os.environ.get("TOOLCELL_HOME"):
        return Path(named).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("toolcell")


def socket_folder(state: Path) -> Path:
    """The folder for this state folder's sockets. Only this user can enter it."""
    if sys.platform == "win32":
        raise ConfigError(
            "A runtime cannot run on Windows itself, so there is no local one to connect to. "
            "Give its address as HOST:PORT, or set TOOLCELL_ADDRESS."
        )
    folder = state / "run"
    if len(bytes(folder)) > _MAX_SOCKET_FOLDER_BYTES or _NOT_IN_AN_ADDRESS & set(str(folder)):
        name = hashlib.sha256(bytes(state.resolve())).hexdigest()[:16]
        folder = Path(f"/tmp/toolcell-{os.getuid()}-{name}")
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise ConfigError(
            f"Cannot use {error.filename} for Toolcell's state: {error.strerror}. "
            "Set TOOLCELL_HOME to a folder that you can write."
        ) from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(
            f"{folder} must be a folder that you own and that nobody else can enter, since its "
            "socket takes calls without a token. Remove it, or run chmod 700 on it."
        )
    return folder


def default_socket(state: Path) -> Path:
    return socket_folder(state) / "runtime.sock"


@contextmanager
def lock_socket(socket: Path, remedy: str) -> Iterator[Path]:
    """Locks a socket's path, since gRPC would replace a socket that another process serves."""
    if sys.platform == "win32":
        raise ConfigError("Toolcell's servers do not run on Windows.")
    import fcntl

    with socket.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another process already serves {socket}. Stop it, or {remedy}."
            raise ConfigError(message) from None
        yield socket
