"""What a restore means for credentials, and the Restores service with which it is confirmed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import grpc

from toolcell.v1 import restores_pb2 as api
from toolcell_runtime.errors import Refusal
from toolcell_runtime.policy.caller import Caller
from toolcell_runtime.policy.config import LOCAL_OPERATOR
from toolcell_runtime.policy.identity import DISABLED_CALLER, DISABLED_TOOL, TOKEN
from toolcell_runtime.store.restores import UNCONFIRMED

if TYPE_CHECKING:
    from toolcell_runtime.store import State, Store
    from toolcell_runtime.store.state import Records

Authenticate = Callable[[Any, Mapping[str, str]], Caller]


def store_restored() -> Refusal:
    return Refusal(grpc.StatusCode.FAILED_PRECONDITION, "STORE_RESTORED", UNCONFIRMED)


def unless_restored(authenticate: Authenticate, store: "Store") -> Authenticate:
    """After a restore any token or caller may be one that was shut out, so admit only the host."""

    def admit(context: Any, metadata: Mapping[str, str]) -> Caller:
        caller = authenticate(context, metadata)
        if store.restores.holding and caller.name != LOCAL_OPERATOR:
            raise store_restored()
        return caller

    return admit


async def reapply(state: "State", later: "Records") -> None:
    """Revokes, shortens and disables again what had been by `later`. It gives nothing back."""
    restored = await state.all()
    for token_id, record in restored.get(TOKEN, {}).items():
        if (newer := later.get(TOKEN, {}).get(token_id)) is None:
            await state.delete(TOKEN, token_id, actor="")
        elif newer != record:
            await state.put(TOKEN, token_id, newer, actor="")
    for kind in (DISABLED_CALLER, DISABLED_TOOL):
        for name, record in later.get(kind, {}).items():
            if name not in restored.get(kind, {}):
                await state.put(kind, name, record, actor="")


class Restores:
    descriptor = api.DESCRIPTOR.services_by_name["Restores"]

    def __init__(self, store: "Store") -> None:
        self._store = store

    async def GetRestore(
        self, request: api.GetRestoreRequest, caller: Caller
    ) -> api.GetRestoreResponse:
        restore, tokens = await self._unconfirmed()
        return api.GetRestoreResponse(token_ids=tokens, **restore)

    async def ConfirmRestore(
        self, request: api.ConfirmRestoreRequest, caller: Caller
    ) -> api.ConfirmRestoreResponse:
        _, tokens = await self._unconfirmed()
        revoked = [] if request.keep_tokens else tokens
        for token_id in revoked:
            await self._store.state.delete(TOKEN, token_id, actor=caller.actor)
        await self._store.restores.confirm(caller.actor, {"keep_tokens": request.keep_tokens})
        return api.ConfirmRestoreResponse(revoked_token_ids=revoked)

    async def _unconfirmed(self) -> tuple[Mapping[str, Any], list[str]]:
        """The restore, and the ids of the tokens that came back with it."""
        tokens = (await self._store.state.all()).get(TOKEN, {})
        if (restore := self._store.restores.unconfirmed) is None:
            message = "The store has no restore that awaits confirmation."
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, "NOT_RESTORED", message)
        noticed = restore["noticed_unix_nano"]
        return restore, [id_ for id_, each in tokens.items() if each["create_unix_nano"] < noticed]
