"""The building blocks of toolcell.toml. Each subsystem declares its own section with them."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Section(BaseModel):
    """A misspelt key is an error, since ignoring it could leave a guard off."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


def beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    return folder / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(beside_config)]
"""A path that, when relative, is taken from the folder of toolcell.toml."""
