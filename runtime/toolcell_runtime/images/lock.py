"""The lock file: lists published images, for a runtime that has no Docker engine to ask."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from toolcell_runtime.core.atomic import replacing
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.layers import BuiltImage

REMEDY = "Run `toolcell build --push REPOSITORY`, and deploy the lock file that it writes."


class Lock(BaseModel):
    version: Literal[1]
    images: dict[str, BuiltImage]
    """By local tag, which is a hash of what went into the image."""
    earlier_sources: dict[str, str] = {}
    """Maps images in earlier locks to their source images. Pins and waiting calls name them."""

    def sources(self) -> dict[str, str]:
        listed = {built.image: built.source for built in self.images.values() if built.source}
        return self.earlier_sources | listed


def read_lock(path: Path) -> Lock:
    try:
        return Lock.model_validate_json(path.read_bytes())
    except OSError as error:
        raise SetupError(
            f"Cannot read [images] lock, {path}: {error.strerror}. {REMEDY}"
        ) from error
    except ValidationError as error:
        raise SetupError(
            f"{path} is not an image lock that this release reads. {REMEDY}"
        ) from error


def write_lock(path: Path, images: Mapping[str, BuiltImage], earlier: Lock | None = None) -> None:
    lock = Lock(version=1, images=dict(sorted(images.items())))
    if earlier:
        lock.earlier_sources = dict(sorted(earlier.sources().items() - lock.sources().items()))
    try:
        with replacing(path, mode=0o644) as file:
            file.write(f"{lock.model_dump_json(indent=2)}\n".encode())
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
