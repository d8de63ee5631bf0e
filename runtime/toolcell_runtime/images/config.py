"""The `[images]` section."""

from pydantic import Field

from toolcell_runtime.sections import Section


class ImagesConfig(Section):
    base: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """A Debian-based image with Python. Default: the official slim image, else a bootstrap."""
    debian_mirror: str | None = Field(None, pattern=r"^(https?|file|copy)://\S+$")
    """Where the bootstrap gets its packages. Setting it chooses the bootstrap."""
    build_seconds: float = Field(1800, gt=0, le=86_400)
    build_memory_mib: int = Field(4096, ge=64)
