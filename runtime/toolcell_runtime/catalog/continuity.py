"""Whether a call that waited for approval is still the call that was asked for.

It is while the author's work and all that the tool can reach are the same. Limits may change, and
so may Toolcell itself, which brings the supervisor in every image and the built-in tools.
"""

import json
from typing import Any

from toolcell.v1 import record_pb2
from toolcell_runtime.images import ImagesConfig, source_of

_REACH = ("hosts", "networks", "secrets", "folders", "environment")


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
    reach_before, reach_now = _reach(before.grant_json), _reach(now.grant_json)
    return changed + [f"granted {key}" for key in reach_now if reach_before[key] != reach_now[key]]


def _reach(grant_json: str) -> dict[str, Any]:
    grant = json.loads(grant_json)
    reach = {key: grant.get(key) or None for key in _REACH}
    reach["upstreams"] = {name: each["url"] for name, each in grant.get("upstreams", {}).items()}
    return {key: set(value) if isinstance(value, list) else value for key, value in reach.items()}
