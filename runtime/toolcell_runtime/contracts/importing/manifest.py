"""The note that `toolcell add` leaves in a tool's folder, for the next import and for `check`."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

FILE_NAME = ".import.json"
_MAX_BYTES = 16 * 2**20


class Manifest(BaseModel):
    importer: str
    files: list[str] = []
    """What the importer wrote. Importing again replaces these, and keeps all other files."""
    sources: dict[str, str] = {}
    """The SHA-256 of each file that was copied in, by its path relative to the tool's folder."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        try:
            return cls.model_validate_json(_read(folder / FILE_NAME))
        except ValidationError:
            return None

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(
            self.model_dump_json(indent=2, exclude_defaults=True) + "\n"
        )

    def changed_sources(self, folder: Path) -> list[Path]:
        """A source that is gone does not count: the copy may be all that is wanted."""
        paths = {(folder / name).resolve(): digest for name, digest in self.sources.items()}
        return [path for path in paths if path.is_file() and digest_of(path) != paths[path]]


def digest_of(path: Path) -> str:
    """The same for either kind of line ending, which version control may change."""
    return hashlib.sha256(_read(path).replace(b"\r\n", b"\n")).hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _MAX_BYTES else b""
    except OSError:
        return b""
