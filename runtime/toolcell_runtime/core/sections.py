"""The building blocks of toolcell.toml. Each subsystem declares its own section with them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    StringConstraints,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    """A misspelt key is an error, since ignoring it could leave a guard off."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _takes_no_boolean_for_a_number(cls, given: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        """Pydantic would read `prometheus_port = true` as port 1."""
        value = parse(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("write a number, not true or false")
        return value


def beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    return folder / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(beside_config)]
"""A path that, when relative, is taken from the folder of toolcell.toml."""
