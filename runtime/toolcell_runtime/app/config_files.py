"""The files that a runtime is configured by, and how a change in them is noticed.

Changes are found by looking at the files, which works on every file system and mount.
"""

import asyncio
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from toolcell import configuration
from toolcell_runtime import images
from toolcell_runtime.app import config as configs
from toolcell_runtime.app.config import Config
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import Egress
from toolcell_runtime.server.ports import Ports

Stamps = dict[str, tuple[int, int, int, int] | None]

_SKIPPED = ("__pycache__", "node_modules")
_QUIET_SECONDS = 1.0
_READS = 10


class ConfigFiles:
    """toolcell.toml, and the secrets, certificates and tool folders that it names.

    The reloader replaces `config` and `egress` when it puts a change in force.
    """

    def __init__(self, path: Path | None, config: Config, home: Path) -> None:
        self.path = path
        self.config = config
        self.home = home
        self.egress = Egress(Config())
        self.ports = Ports(config.server)
        self._last_read: Stamps | None = None

    def mask(self, data: bytes) -> bytes:
        return self.egress.mask(data)

    def private(self) -> list[Path]:
        """The configuration, secrets and certificates, which no sandbox may be shown."""
        files = [*self.egress.watched_files(), *self.ports.files()]
        files += [each.token_file for each in self.config.oidc if each.token_file]
        return [self.path, *files] if self.path else files

    def look(self) -> Stamps:
        paths = [*images.watched_files(self.home, self.config.images), *self.config.tool_folders]
        return self.look_at_settings() | stamps(paths)

    def look_at_settings(self) -> Stamps:
        """The part of `look` that is quick, however large the tool folders are."""
        paths = self.private()
        if not self.path and (appeared := configuration.find()):
            paths.append(appeared)
        return stamps(paths)

    def note_finished(self) -> None:
        """The operator says that toolcell.toml is whole as it is now, so `read` need not wait."""
        self._last_read = stamps([self.path] if self.path else [])

    async def read(self) -> Config:
        """Waits until the file stops changing: half of it can parse, without its last rules."""
        self.path = self.path or configuration.find()
        paths = [self.path] if self.path else []
        for _ in range(_READS):
            before = stamps(paths)
            if self._last_read not in (None, before):
                await asyncio.sleep(_QUIET_SECONDS)
            config = await asyncio.to_thread(configs.load, self.path)
            if stamps(paths) == before:
                break
        else:
            raise SetupError(f"{self.path} keeps changing.")
        self._last_read = before
        # A shell leaves an empty file while, or after failing, to write it. All rules would go.
        if self.config.model_fields_set and not config.model_fields_set:
            raise SetupError(
                f"{self.path} has no settings. If that is meant, run `toolcell adopt` and restart."
            )
        return config


def stamps(paths: Iterable[Path]) -> Stamps:
    """Enough about each file, and each file under each folder, to tell that it has changed."""
    return {file: _stamp(file) for path in paths for file in _files(path)}


def _files(path: Path) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
        return
    top = str(path)
    # A tool's folder may itself be a link. Deeper links are not followed, so there is no cycle.
    linked = [entry.path for entry in os.scandir(top) if entry.is_symlink() and entry.is_dir()]
    for root in (top, *linked):
        for folder, folders, files in os.walk(root):
            if folder != root and "pyvenv.cfg" in files:  # No tool is sent a virtual environment.
                folders[:], files = [], ["pyvenv.cfg"]
            folders[:] = [name for name in folders if name[0] != "." and name not in _SKIPPED]
            yield from (f"{folder}/{name}" for name in files)


def _stamp(file: str) -> tuple[int, int, int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
