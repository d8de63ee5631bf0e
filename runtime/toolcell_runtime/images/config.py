"""The `[images]` section."""

from importlib.resources import files
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.sections import ConfigPath, Section
from toolcell_runtime.images import packages, requirements

SOURCES = Path(str(files("toolcell_images")))
DATA_TOOL = SOURCES / "optional/run_python_data"
SCRIPT_FOLDER = SOURCES / "tools/run_script"
CODING_IMAGE = SOURCES / "optional/coding_image"
EDITING_TOOLS = SOURCES / "optional/editing"


class ImagesConfig(Section):
    base: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """A Debian-based image with `python3` to build on, such as your mirror of the official one. If
    it cannot be had, the build fails. If unset, the official slim image is tried, then a bootstrap
    from Debian's packages."""
    debian_mirror: str | None = Field(None, pattern=r"^(https?|file|copy)://\S+$")
    """Bootstraps the base image from this Debian mirror, without trying a registry. It cannot be
    combined with `base`."""
    npm_registry: str | None = Field(None, pattern=r"^https?://[^\s@]+$")
    """The registry that npm packages come from. If unset, it is npm's own."""
    data: bool = False
    """Serves `run_python_data`, which has pandas, scipy, matplotlib and fonts, and reads and writes
    Excel and Parquet files. `run_script` gets the same libraries."""
    coding: bool = False
    """Adds git, pip, a compiler and the usual commands to the code tools. Also serves `view_file`,
    `search_files`, `edit_file` and `write_file`."""
    pip: tuple[str, ...] = ()
    """Python packages to add to the code tools, such as `["sympy", "polars==1.9.0"]`."""
    apt: tuple[str, ...] = ()
    """Debian packages to add to the code tools, such as `["graphviz"]`."""
    lock: ConfigPath | None = None
    """The file in which `toolcell build --push` lists the published images. If set, the runtime
    reads this file instead of asking Docker. Use it on Kubernetes."""
    build_seconds: float = Field(1800, gt=0, le=86_400)
    """The longest that one image's build, pull or wheel download may take."""
    build_memory_mib: int = Field(4096, ge=64)
    """The memory limit of a build's containers."""

    @field_validator("pip", "apt")
    @classmethod
    def _names_packages(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        parse = requirements.parse if info.field_name == "pip" else packages.parse_apt
        try:
            return parse("\n".join(names), Path("item"))
        except SetupError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _has_one_root(self) -> Self:
        if self.base and self.debian_mirror:
            raise ValueError("`base` leaves `debian_mirror` unused. Remove one of them")
        return self

    def optional_tools(self) -> list[Path]:
        """The folders of the built-in tools that this section turns on."""
        return [DATA_TOOL] * self.data + [EDITING_TOOLS] * self.coding
