"""The Restores service, with which an operator reports and confirms a restore."""

from collections.abc import Mapping
from typing import Any

from toolcell.v1 import restores_pb2 as api
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import (
    failed_precondition,
)
from toolcell_runtime.credentials.tokens import TokenIssuer, TokenRecord, reapply
from toolcell_runtime.store import Store


class Restores:
    descriptor = api.DESCRIPTOR.services_by_name["Restores"]

    def __init__(self, store: Store) -> None:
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
            raise failed_precondition("NOT_RESTORED", message)
        noticed = restore["noticed_unix_nano"]
        return restore, {id_: t for id_, t in tokens.items() if t["create_unix_nano"] < noticed}
