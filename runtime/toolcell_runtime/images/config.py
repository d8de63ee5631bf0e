"""The `[images]` section."""

from importlib.resources import files
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from toolcell_runtime.core.sections import ConfigPath, Section

SOURCES = Path(str(files("toolcell_images")))
DATA_TOOL = SOURCES / "optional/run_python_data"


class ImagesConfig(Section):
    base: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """A Debian-based image with Python. Default: the official slim image, else a bootstrap."""
    debian_mirror: str | None = Field(None, pattern=r"^(https?|file|copy)://\S+$")
    """Where the bootstrap gets its packages. Setting it chooses the bootstrap."""
    data: bool = False
    """Serve run_python_data, which has numpy, pandas and matplotlib."""
    lock: ConfigPath | None = None
    """Where `toolcell build --push` lists the images. If set, the runtime reads only this."""
    build_seconds: float = Field(1800, gt=0, le=86_400)
    build_memory_mib: int = Field(4096, ge=64)

    @model_validator(mode="after")
    def _has_one_root(self) -> Self:
        if self.base and self.debian_mirror:
            raise ValueError("`base` leaves `debian_mirror` unused. Remove one of them")
        return self

    def optional_tools(self) -> list[Path]:
        """The folders of the built-in tools that this section turns on."""
        return [DATA_TOOL] if self.data else []
