"""Creates, rotates, suspends and revokes callers' tokens in the store's shared state."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.credentials.expiry import DAY_SECONDS
from toolcell_runtime.credentials.operator import new_token
from toolcell_runtime.policy.access import (
    DISABLED_CALLER,
    DISABLED_TOOL,
    ROTATION,
    SUSPENSION,
    TOKEN,
    Records,
    token_hash,
    token_records,
)
from toolcell_runtime.store import State

log = logging.getLogger(__name__)

MAX_TOKENS = 10_000
DEFAULT_LIFETIME_SECONDS = 90 * DAY_SECONDS
DEFAULT_OVERLAP_SECONDS = DAY_SECONDS
# By then every call and workspace that the token began has ended, so deleting it ends none.
KEEP_EXPIRED_SECONDS = 90 * DAY_SECONDS

_RESTORE = "(restore)"
"""The actor of what is done again after a restore."""

TokenRecord = Mapping[str, Any]


class TokenIssuer:
    """Makes every change to tokens. It reads the store each time, which replicas share."""

    def __init__(self, state: State) -> None:
        self._state = state

    async def all(self) -> dict[str, TokenRecord]:
        return token_records(await self._state.all())

    async def get(self, token_id: str) -> TokenRecord:
        if (token := (await self.all()).get(token_id)) is None:
            # Not quoted, since it may be the secret itself.
            message = "No token has that id. `toolcell tokens list` shows the ids."
            raise RequestError(ErrorCode.NOT_FOUND, "TOKEN_NOT_FOUND", message)
        return token

    async def create(
        self, caller: str, lifetime_seconds: float | None, actor: str
    ) -> tuple[TokenRecord, str]:
        """Returns the token's record and its secret. With no lifetime, it never expires."""
        await self._make_room(actor)
        token_id, secret, now = secrets.token_hex(6), new_token(), time.time_ns()
        record = {
            "sha256": token_hash(secret),
            "caller": caller,
            "creator": actor,
            "create_unix_nano": now,
            "expire_unix_nano": now + int(lifetime_seconds * 1e9) if lifetime_seconds else 0,
        }
        await self._state.put(TOKEN, token_id, record, actor=actor)
        return {**record, "token_id": token_id}, secret

    async def retire(
        self, old: TokenRecord, successor_id: str, overlap_seconds: float, actor: str
    ) -> TokenRecord:
        """Make a rotated token expire after the overlap, unless it expires sooner anyway.

        This is a record of its own. Rewriting the token's would undo a revocation made meanwhile.
        """
        end = time.time_ns() + int(overlap_seconds * 1e9)
        rotation = {
            "replaced_by": successor_id,
            "expire_unix_nano": min(end, old["expire_unix_nano"] or end),
        }
        await self._state.put(ROTATION, old["token_id"], rotation, actor=actor)
        return {**old, **rotation}

    async def revoke(self, token: TokenRecord, actor: str) -> None:
        await self._state.delete(TOKEN, token["token_id"], actor=actor)
        if "replaced_by" in token:
            await self._state.delete(ROTATION, token["token_id"], actor=actor)
        if "suspend_unix_nano" in token:
            await self._state.delete(SUSPENSION, token["token_id"], actor=actor)

    async def suspend_removed(self, is_removed: Callable[[str], bool]) -> None:
        """Suspend removed callers' tokens, so that whoever gets such a name next inherits none.

        The removal may be a mistake, so the tokens are kept and an operator can reinstate them.
        """
        while tokens := [
            token
            for token in (await self.all()).values()
            if is_removed(token["caller"]) and "suspend_unix_nano" not in token
        ]:
            for token in tokens:
                token_id, mark = token["token_id"], {"suspend_unix_nano": time.time_ns()}
                await self._state.put(SUSPENSION, token_id, mark, actor="(caller removed)")
                log.warning(
                    "The caller %s is gone from toolcell.toml, so its token is suspended. To undo "
                    "that, put the caller back and run `toolcell tokens reinstate %s`.",
                    token["caller"],
                    token_id,
                )

    async def reinstate(self, token: TokenRecord, actor: str) -> None:
        if not await self._state.delete(SUSPENSION, token["token_id"], actor=actor):
            message = f"The token {token['token_id']} is not suspended."
            raise RequestError(ErrorCode.FAILED_PRECONDITION, "NOT_SUSPENDED", message)

    async def _make_room(self, actor: str) -> None:
        tokens = await self.all()
        if len(tokens) < MAX_TOKENS:
            return
        long_ago = time.time_ns() - KEEP_EXPIRED_SECONDS * 10**9
        stale = next((t for t in tokens.values() if 0 < t["expire_unix_nano"] < long_ago), None)
        if stale is None:
            message = f"There are {MAX_TOKENS:,} tokens. Revoke some."
            raise RequestError(ErrorCode.RESOURCE_EXHAUSTED, "TOO_MANY_TOKENS", message)
        await self.revoke(stale, actor)


async def reapply(state: State, later: Mapping[str, Records]) -> None:
    """Repeats the revocations, rotations, suspensions and disablings in `later` after a restore.

    It only takes access away.
    """
    issuer, restored = TokenIssuer(state), await state.all()
    for token_id, token in (await issuer.all()).items():
        if token_id not in later.get(TOKEN, {}):
            await issuer.revoke(token, _RESTORE)
        elif "replaced_by" not in token and (rotation := later.get(ROTATION, {}).get(token_id)):
            await state.put(ROTATION, token_id, rotation, actor=_RESTORE)
    for kind in (SUSPENSION, DISABLED_CALLER, DISABLED_TOOL):
        for name, record in later.get(kind, {}).items():
            if name not in restored.get(kind, {}):
                await state.put(kind, name, record, actor=_RESTORE)
