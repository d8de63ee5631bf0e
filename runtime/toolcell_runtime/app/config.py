"""toolcell.toml as the runtime reads it."""

import difflib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from toolcell import configuration
from toolcell_runtime.calls.config import CallsConfig
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress import EgressConfig
from toolcell_runtime.sandbox import SandboxConfig
from toolcell_runtime.store import StoreConfig
from toolcell_runtime.telemetry import TelemetryConfig

READ_AT_START = ("sandbox", "store", "telemetry")


class Config(CallsConfig, CatalogConfig, EgressConfig):
    sandbox: SandboxConfig = SandboxConfig()
    """The container engine and the pool of warm sandboxes. A change needs a restart."""
    store: StoreConfig = StoreConfig()
    """The database, its keys and how long data is kept. A change needs a restart."""
    telemetry: TelemetryConfig = TelemetryConfig()
    """Metrics and logs. Export is set by the `OTEL_*` variables. A change needs a restart."""


def load(path: Path | None) -> Config:
    if path is None:
        return Config()
    return from_values(configuration.read(path), path)


def from_values(values: dict[str, Any], path: Path) -> Config:
    """The configuration that a file at `path` would be, if it held these values."""
    values = {key: value for key, value in values.items() if key != "agents"}  # The orchestrator's.
    try:
        return Config.model_validate(values, context={"folder": path.absolute().parent})
    except ValidationError as invalid:
        faults = "".join(f"\n  {_describe(error)}" for error in invalid.errors()[:20])
        raise SetupError(f"{path} has faults:{faults}") from None


def _describe(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    name = str(error["loc"][-1])
    known = _keys(Config, error["loc"][:-1])
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"{key}: there is no such key. Did you mean {close[0]}?"
    if name in Config.model_fields:
        return f"{key}: {name} is a top-level key. Move it above the first [table]."
    return f"{key}: there is no such key. The keys here are {', '.join(known)}."


def _keys(shape: Any, path: tuple[int | str, ...]) -> list[str]:
    """The keys that the section at `path` takes."""
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        if not path:
            return list(shape.model_fields)
        field = shape.model_fields.get(str(path[0]))
        return _keys(field.annotation, path[1:]) if field else []
    # A table or list uses up one step of the path; a union does not.
    inner = getattr(shape, "__args__", ())
    rest = path[1:] if getattr(shape, "__origin__", None) in (dict, list, tuple) else path
    return [key for each in inner for key in _keys(each, rest)]
