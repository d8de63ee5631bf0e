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
    """Identifies the accepted image."""
    contract: str
    """The digest of the accepted contract."""
    code: str
    """The digest of the accepted code."""


def _folder_source(source: str, info: ValidationInfo) -> str:
    if source.startswith("claim:"):
        return source
    return str(TypeAdapter(ConfigPath).validate_python(source, context=info.context))


FolderSource = Annotated[str, StringConstraints(min_length=1), AfterValidator(_folder_source)]
"""An absolute path on the host, or "claim:NAME" for a Kubernetes volume claim."""


class SharedGrant(EgressGrant):
    folders: dict[Name, FolderSource] = Field(default_factory=dict)
    """Folders to mount read-only at `/data/NAME`, by name. Each is a path on the host or, on
    Kubernetes, a volume claim written as `"claim:CLAIM"`."""
    limits: Limits = Limits()
    """Raises or lowers this tool's limits. Keys that are left out come from `[limits]`."""
    environment: dict[VariableName, str] = Field(default_factory=dict)
    """Environment variables for the tool. The ledger records them unencrypted, so never put a
    secret here."""
    retries: int = Field(0, ge=0, le=10)
    """How many more times to run the tool after a transient error. Set it only for a tool that is
    safe to repeat."""
    fallback: Name | Literal[""] = ""
    """A tool to call with the same arguments if the error is still transient after the retries.
    That call is checked like any other."""
    min_warm: int = Field(0, ge=0, le=1000)
    """How many warm sandboxes to keep ready for this tool at all times."""
    max_concurrency: int | None = Field(None, ge=1)
    """The most calls of this tool that run at once on each replica. Other tools' calls do not wait
    behind them."""
    build_network: bool = False
    """Lets the build of the tool's Dockerfile use the network."""
    requires_approval: bool | None = None
    """`true` makes every call wait for approval, and `false` waives the contract's request for it.
    If unset, the contract decides, and a tool that changes a workspace's files also waits if the
    workspace's own tool always does."""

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


class Grant(SharedGrant):
    server: Name | Literal[""] = ""
    """The name of a `[servers.NAME]` table, which supplies each key that this grant leaves out."""
    pin: Pin | Literal[False] | None = None
    """The version of the tool that this grant is for, as written by `toolcell accept`. `false`
    applies the grant to whatever is in the tool's folder. Required except for built-in tools."""

    @field_validator("pin", mode="before")
    @classmethod
    def _pin_is_written_by_accept(cls, pin: object) -> object:
        if not (pin is None or pin is False or isinstance(pin, dict | Pin)):
            raise ValueError("let `toolcell accept` write it, or put false for a tool of your own")
        return pin


class CatalogConfig(PolicyConfig):
    """All that loading the tools reads. Roles and rules say which tools are guarded."""

    servers: dict[Name, SharedGrant] = Field(default_factory=dict)
    """What all the tools of the imported MCP server or HTTP API of this name may use."""
    grants: dict[Name, Grant] = Field(default_factory=dict)
    """What the tool of this name may use. A tool with no grant has no network, secret or folder."""
    tool_folders: tuple[ConfigPath, ...] = ()
    """Where your tools are. Each entry is a tool folder, or a folder of tool folders."""
    limits: Limits = Limits()
    """The default limits of each call."""
    images: ImagesConfig = ImagesConfig()
    """How sandbox images are built and found."""

    @field_validator("grants")
    @classmethod
    def _take_from_servers(cls, grants: dict[str, Grant], info: ValidationInfo) -> dict[str, Grant]:
        if (servers := info.data.get("servers")) is None:  # That section has an error of its own.
            return grants
        return {name: _with_shared(name, grant, servers) for name, grant in grants.items()}


def _with_shared(name: str, grant: Grant, servers: dict[str, SharedGrant]) -> Grant:
    if not grant.server:
        return grant
    if (shared := servers.get(grant.server)) is None:
        raise ValueError(f"[grants.{name}] names [servers.{grant.server}], which is missing")
    keys = shared.model_fields_set - grant.model_fields_set
    return grant.model_copy(update={key: getattr(shared, key) for key in keys})
