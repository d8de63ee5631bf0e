"""What a restore means for credentials, and the Restores service with which it is confirmed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from toolcell.v1 import restores_pb2 as api
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.credentials.tokens import TokenIssuer, TokenRecord
from toolcell_runtime.policy.authentication import DISABLED_CALLER, DISABLED_TOOL, ROTATION, TOKEN
from toolcell_runtime.policy.config import LOCAL_OPERATOR

if TYPE_CHECKING:
    from toolcell_runtime.store import State, Store
    from toolcell_runtime.store.state import Records

Authenticate = Callable[[Any, Mapping[str, str]], Caller]

_ACTOR = "(restore)"


def unless_restored(authenticate: Authenticate, store: "Store") -> Authenticate:
    """After a restore any token or caller may be one that was shut out, so admit only the host."""

    def admit(context: Any, metadata: Mapping[str, str]) -> Caller:
        caller = authenticate(context, metadata)
        if caller.name != LOCAL_OPERATOR:
            store.restores.refuse_if_holding()
        return caller

    return admit


async def reapply(state: "State", later: "Records") -> None:
    """Revokes, shortens and disables again what had been by `later`. It gives nothing back."""
    issuer, restored = TokenIssuer(state), await state.all()
    for token_id, token in (await issuer.all()).items():
        if token_id not in later.get(TOKEN, {}):
            await issuer.revoke(token, _ACTOR)
        elif "replaced_by" not in token and (rotation := later.get(ROTATION, {}).get(token_id)):
            await state.put(ROTATION, token_id, rotation, actor=_ACTOR)
    for kind in (DISABLED_CALLER, DISABLED_TOOL):
        for name, record in later.get(kind, {}).items():
            if name not in restored.get(kind, {}):
                await state.put(kind, name, record, actor=_ACTOR)


class Restores:
    descriptor = api.DESCRIPTOR.services_by_name["Restores"]

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._tokens = TokenIssuer(store.state)

    async def ReportRestore(
        self, request: api.ReportRestoreRequest, caller: Caller
    ) -> api.ReportRestoreResponse:
        await self._store.restores.report(caller.actor, reapply)
        return api.ReportRestoreResponse()

    async def GetRestore(
        self, request: api.GetRestoreRequest, caller: Caller
    ) -> api.GetRestoreResponse:
        restore, tokens = await self._unconfirmed()
        return api.GetRestoreResponse(token_ids=list(tokens), **restore)

    async def ConfirmRestore(
        self, request: api.ConfirmRestoreRequest, caller: Caller
    ) -> api.ConfirmRestoreResponse:
        _, tokens = await self._unconfirmed()
        revoked = {} if request.keep_tokens else tokens
        for token in revoked.values():
            await self._tokens.revoke(token, caller.actor)
        await self._store.restores.confirm(caller.actor, {"keep_tokens": request.keep_tokens})
        return api.ConfirmRestoreResponse(revoked_token_ids=list(revoked))

    async def _unconfirmed(self) -> tuple[Mapping[str, Any], dict[str, TokenRecord]]:
        """The restore, and the tokens that came back with it."""
        tokens = await self._tokens.all()
        if (restore := self._store.restores.unconfirmed) is None:
            message = "The store has no restore that awaits confirmation."
            raise RequestError(ErrorCode.FAILED_PRECONDITION, "NOT_RESTORED", message)
        noticed = restore["noticed_unix_nano"]
        return restore, {id_: t for id_, t in tokens.items() if t["create_unix_nano"] < noticed}
