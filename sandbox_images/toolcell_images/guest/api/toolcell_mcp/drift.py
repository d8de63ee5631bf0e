"""Compares the tools that a server lists with those that were accepted."""

from __future__ import annotations

import difflib
import json

from .transport import Json

_CONTRACT_KEYS = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")
_MAX_DIFF_CHARACTERS = 4000


def contract_of(tool: Json) -> Json:
    """The parts of a tool's definition that a reviewer accepts."""
    return {key: tool[key] for key in _CONTRACT_KEYS if tool.get(key) is not None}


def differences(accepted: dict[str, Json], listed: dict[str, Json]) -> dict[str, str]:
    """A diff for each tool that has changed or gone, by its name in Toolcell."""
    diffs = {}
    for name, before in accepted.items():
        now = contract_of(listed.get(before["name"], {}))
        if now == before:
            continue
        lines = difflib.unified_diff(_lines(before), _lines(now), "accepted", "server", lineterm="")
        if diff := "\n".join(lines):
            diffs[name] = diff[:_MAX_DIFF_CHARACTERS] if now else "The server no longer lists it."
    return diffs


def _lines(tool: Json) -> list[str]:
    return json.dumps(_in_order(tool), indent=2, sort_keys=True).splitlines()


def _in_order(value: object, key: str = "") -> object:
    """Sorts the lists that are sets, which some servers order differently at each start."""
    if isinstance(value, dict):
        return {name: _in_order(item, name) for name, item in value.items()}
    if isinstance(value, list):
        items = [_in_order(item) for item in value]
        return sorted(items, key=json.dumps) if key in ("required", "enum", "type") else items
    return value
