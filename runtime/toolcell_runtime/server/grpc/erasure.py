"""The Erasure service, with which an operator erases a person."""

import asyncio

from toolcell.v1 import erasure_pb2 as api
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.policy.callers import check_end_user
from toolcell_runtime.policy.config import LOCAL_AGENT
from toolcell_runtime.store.erasure.eraser import Eraser


class Erasure:
    descriptor = api.DESCRIPTOR.services_by_name["Erasure"]

    def __init__(self, eraser: Eraser, live: LiveSnapshot) -> None:
        self._eraser = eraser
        self._live = live
        self.running = TaskSet()

    async def PreviewErasure(
        self, request: api.PreviewErasureRequest, caller: Caller
    ) -> api.PreviewErasureResponse:
        data = await self._eraser.preview(_checked(request.end_user), self._callers())
        return api.PreviewErasureResponse(data=data)

    async def ErasePerson(
        self, request: api.ErasePersonRequest, caller: Caller
    ) -> api.ErasePersonResponse:
        name = _checked(request.end_user)
        disabled = self._live.current.policy.access.disabled_callers
        erasure = self._eraser.erase(name, caller.actor, self._callers(), disabled)
        # A client that hangs up must not leave the person half erased, and refused meanwhile.
        return await asyncio.shield(self.running.start(erasure))

    def _callers(self) -> list[str]:
        return [LOCAL_AGENT, *self._live.current.policy.config.callers]


def _checked(end_user: str) -> str:
    if not end_user:
        raise malformed("Name the end user to erase.")
    return check_end_user(end_user)
