"""Which settings restrict what may run, so that losing them would allow more. Pure."""

from collections.abc import Mapping
from typing import Any

# These only add abilities or tune the runtime. Any other key counts as a restriction, so that a
# new one is safe before anybody thinks of it.
_UNRESTRICTING = {
    *("agents", "images", "oidc", "queue", "secrets", "server", "telemetry"),
    *("tool_folders", "upstreams", "workspaces"),
}
_IN_SANDBOX = ("engine", "runtime")
_IN_GRANT = ("limits", "max_concurrency", "pin", "requires_approval")


def restrictions(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The restricting settings, by dotted key. `settings` need not have been validated."""
    found = {key: value for key, value in settings.items() if key not in _UNRESTRICTING}
    found |= _picked("sandbox", found.pop("sandbox", None), _IN_SANDBOX)
    for section in ("grants", "servers"):
        if isinstance(grants := found.pop(section, None), dict):
            for name, grant in grants.items():
                found |= _picked(f"{section}.{name}", grant, _IN_GRANT)
    return {key: value for key, value in found.items() if value}


def restriction_names(settings: Mapping[str, Any]) -> set[str]:
    """Names alone, since another release may have recorded the same values in another form."""
    rules = {f"rule {rule['name']}" for rule in settings.get("rules", ())}
    return rules | (restrictions(settings).keys() - {"rules"})


def _picked(name: str, table: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {f"{name}.{key}": table.get(key) for key in keys} if isinstance(table, dict) else {}
