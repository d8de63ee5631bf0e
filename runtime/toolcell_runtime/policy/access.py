"""The tokens that operators have issued and what they have disabled, as the store holds them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# The kinds of record in the store's shared state.
TOKEN = "token"
ROTATION = "token_rotation"
SUSPENSION = "token_suspension"
DISABLED_TOOL = "disabled_tool"
DISABLED_CALLER = "disabled_caller"

REVOKED = "An operator has revoked the token that this call came with."

Records = Mapping[str, Mapping[str, Any]]


def token_hash(token: str) -> str:
    """A token is 256 random bits, so a plain hash is enough to store it by."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def token_records(state: Mapping[str, Records]) -> dict[str, Mapping[str, Any]]:
    """Each token by its id.

    One that was rotated has `replaced_by`, and the rotation's expiry. One whose caller was removed
    has `suspend_unix_nano`.
    """
    rotations, suspensions = state.get(ROTATION, {}), state.get(SUSPENSION, {})
    return {
        token_id: {
            **record,
            **rotations.get(token_id, {}),
            **suspensions.get(token_id, {}),
            "token_id": token_id,
        }
        for token_id, record in state.get(TOKEN, {}).items()
    }


@dataclass(frozen=True)
class AccessState:
    """What operators have done by command, as every replica sees it."""

    tokens_by_hash: Records = field(default_factory=dict)
    token_ids: frozenset[str] = frozenset()
    disabled_tools: frozenset[str] = frozenset()
    disabled_callers: frozenset[str] = frozenset()
    suspended_token_ids: frozenset[str] = frozenset()

    @classmethod
    def of(cls, state: Mapping[str, Records]) -> Self:
        by_hash = {record["sha256"]: record for record in token_records(state).values()}
        kinds = TOKEN, DISABLED_TOOL, DISABLED_CALLER, SUSPENSION
        return cls(by_hash, *(frozenset(state.get(kind, ())) for kind in kinds))

    def is_disabled(self, caller: str, service: str) -> bool:
        """Whether the caller is disabled, or the service that acts for it."""
        return caller in self.disabled_callers or service in self.disabled_callers
