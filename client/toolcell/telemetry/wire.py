"""The limits and encoding of reported spans, shared by the reporter and the runtime."""

import json
from collections.abc import Mapping

MAX_SPANS = 256
MAX_SPAN_BYTES = 4096
MAX_TEXT = 256

CONTENT = frozenset(
    {
        "gen_ai.input.messages",
        "gen_ai.output.messages",
        "gen_ai.system_instructions",
        "gen_ai.tool.definitions",
        "gen_ai.tool.call.arguments",
        "gen_ai.tool.call.result",
    }
)
"""Attributes that are never reported, since spans are not redacted or erased as the ledger is."""


def as_text(attributes: Mapping[str, object]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=repr)
        for key, value in attributes.items()
    }
