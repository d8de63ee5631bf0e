"""The parts of toolcell.toml that say which tools there are, and what each is given."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from toolcell_runtime.core.limits import Limits
from toolcell_runtime.core.sections import ConfigPath, Name, Section, VariableName
from toolcell_runtime.egress.config import EgressGrant
from toolcell_runtime.images import ImagesConfig
from toolcell_runtime.policy import PolicyConfig


class Pin(Section):
    image: str
    contract: str
    code: str


def _folder_source(source: str, info: ValidationInfo) -> str:
    if source.startswith("claim:"):
        return source
    return str(TypeAdapter(ConfigPath).validate_python(source, context=info.context))


FolderSource = Annotated[str, StringConstraints(min_length=1), AfterValidator(_folder_source)]
"""An absolute path on the host, or "claim:NAME" for a Kubernetes volume claim."""


class Grant(EgressGrant):
    folders: dict[Name, FolderSource] = Field(default_factory=dict)
    limits: Limits = Limits()
    """Only the keys that were written count. `granted` lays them over the defaults."""
    environment: dict[VariableName, str] = Field(default_factory=dict)
    retries: int = Field(0, ge=0, le=10)
    fallback: Name | Literal[""] = ""
    min_warm: int = Field(0, ge=0, le=1000)
    max_concurrency: int | None = Field(None, ge=1)
    build_network: bool = False
    requires_approval: bool | None = None
    """None leaves it to the contract."""
    pin: Pin | Literal[False] | None = None

    @field_validator("environment")
    @classmethod
    def _leaves_the_broker_alone(cls, environment: dict[str, str]) -> dict[str, str]:
        for name, value in environment.items():
            if name.upper().startswith("TOOLCELL_") or name.upper().endswith("_PROXY"):
                raise ValueError(f"{name} is for Toolcell to set")
            if "\0" in value:
                raise ValueError(f"{name} holds a NUL character")
            if re.search(r"://[^/@:\s]*:[^/@\s]+@|[?&]password=", value):
                raise ValueError(
                    f"{name} holds a password, which the ledger would record. Put it under "
                    '[secrets], and add secrets = ["NAME"] to the grant'
                )
        return environment

    @field_validator("pin", mode="before")
    @classmethod
    def _pin_is_written_by_accept(cls, pin: object) -> object:
        if not (pin is None or pin is False or isinstance(pin, dict | Pin)):
            raise ValueError("let `toolcell accept` write it, or put false for a tool of your own")
        return pin


class CatalogConfig(PolicyConfig):
    """All that loading the tools reads. Roles and rules say which tools are guarded."""

    grants: dict[Name, Grant] = Field(default_factory=dict)
    tool_folders: tuple[ConfigPath, ...] = ()
    limits: Limits = Limits()
    images: ImagesConfig = ImagesConfig()
