"""Lists of the images that each project has used, so that pruning one project spares the others.

A project is a state folder and a toolcell.toml together. The lists are in the user's cache folder,
since projects share a Docker engine and nothing else. A project's list only grows, until that
project prunes.
"""

import fcntl
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from pydantic import BaseModel, ValidationError

from toolcell import configuration
from toolcell_runtime.core.atomic import replacing
from toolcell_runtime.images.folder import fingerprint

_log = logging.getLogger(__name__)


class Project(BaseModel):
    home: Path
    config: Path | None
    images: set[str] = set()
    """Their ids."""

    @classmethod
    def current(cls, home: Path) -> "Project":
        config = configuration.find()
        project = cls(home=home.resolve(), config=config and config.resolve())
        return _read(project.file) or project

    @property
    def file(self) -> Path:
        return _folder() / f"{fingerprint(bytes(self.home), bytes(self.config or b''))[:32]}.json"

    @property
    def exists(self) -> bool:
        return self.home.exists() and (self.config is None or self.config.exists())


def all_projects() -> list[Project]:
    return list(filter(None, map(_read, _folder().glob("*.json"))))


def note_used(home: Path, images: Collection[str]) -> None:
    if Project.current(home).images.issuperset(images):
        return
    try:
        with _changing(home) as project:
            project.images.update(images)
    except OSError as error:
        _log.warning("`toolcell prune` cannot be told which images this project uses: %s", error)


def note_unused(home: Path, images: Collection[str]) -> None:
    with _changing(home) as project:
        project.images.difference_update(images)


@contextmanager
def _changing(home: Path) -> Iterator[Project]:
    _folder().mkdir(parents=True, exist_ok=True)
    with (_folder() / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A command and a runtime may both be here.
        yield (project := Project.current(home))
        with replacing(project.file) as file:
            file.write(project.model_dump_json().encode())


def _read(path: Path) -> Project | None:
    with suppress(OSError, ValidationError):
        return Project.model_validate_json(path.read_bytes())
    return None


def _folder() -> Path:
    return platformdirs.user_cache_path("toolcell") / "projects"
