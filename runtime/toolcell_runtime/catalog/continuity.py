"""Finds the changes to a tool that void an approval which was asked for before them.

Those are changes to the author's work or to what the tool can access. Limits may change, and so may
Toolcell itself, which provides the supervisor in every image and the built-in tools.
"""

import json
from typing import Any

from toolcell.v1 import record_pb2
from toolcell_runtime.images import ImagesConfig, source_of

_ACCESS_KEYS = ("hosts", "networks", "secrets", "folders", "environment", "upstreams")


def what_changed(
    before: record_pb2.ToolVersion,
    now: record_pb2.ToolVersion,
    source: str,
    config: ImagesConfig,
    *,
    built_in: bool,
) -> list[str]:
    """The parts that differ. `source` is the source image of `now`. It may ask the engine."""
    changed = []
    if not built_in:
        if before.contract_digest != now.contract_digest:
            changed.append("contract")
        if before.code_digest != now.code_digest:
            changed.append("code")
        elif source and before.image != now.image and source_of(before.image, config) != source:
            changed.append("image")
    old, new = _access(before.grant_json), _access(now.grant_json)
    return changed + [f"granted {key}" for key in new if old[key] != new[key]]


def _access(grant_json: str) -> dict[str, Any]:
    grant = json.loads(grant_json)
    return {key: _unordered(grant.get(key) or None) for key in _ACCESS_KEYS}


def _unordered(value: Any) -> Any:
    """The order of a list, such as an upstream's methods, changes nothing about access."""
    if isinstance(value, dict):
        return {key: _unordered(each) for key, each in value.items()}
    return set(value) if isinstance(value, list) else value
