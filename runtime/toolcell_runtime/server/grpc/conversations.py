"""The Conversations service: the histories that orchestrators keep in the store."""

from toolcell.v1 import conversations_pb2 as pb
from toolcell_runtime.calls.quotas.quotas import Quotas
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.paging import LATEST, MAX_PAGE, Position, from_token, page_size, to_token
from toolcell_runtime.store import ConversationLog
from toolcell_runtime.store.conversations import stored_size


class Conversations:
    descriptor = pb.DESCRIPTOR.services_by_name["Conversations"]

    def __init__(self, log: ConversationLog, quotas: Quotas) -> None:
        self._log = log
        self._quotas = quotas

    async def AppendConversation(
        self, request: pb.AppendConversationRequest, caller: Caller
    ) -> pb.AppendConversationResponse:
        name, start = request.conversation_id, request.expected_length
        entries = list(request.entries)
        size = stored_size(entries)
        try:
            self._quotas.require_conversation_room(caller.account, size, is_new=not start)
        except RequestError:
            # Its first reply was lost, and a refusal would say that it had not been stored.
            if await self._log.is_latest_append(caller, name, start, entries):
                return pb.AppendConversationResponse(length=start + len(entries))
            raise
        length = await self._log.append(caller, name, start, entries)
        self._quotas.meter.count_stored(caller, size)
        return pb.AppendConversationResponse(length=length)

    async def ReadConversation(
        self, request: pb.ReadConversationRequest, caller: Caller
    ) -> pb.ReadConversationResponse:
        count, token = page_size(request.page_size, MAX_PAGE), request.page_token
        start = from_token(token, tuple[Position])[0] if token else request.skip
        entries, length = await self._log.read(caller, request.conversation_id, start, count)
        end = start + len(entries)
        return pb.ReadConversationResponse(
            entries=entries,
            next_page_token=to_token(end) if start < end < length else "",
            length=length,
        )

    async def ListConversations(
        self, request: pb.ListConversationsRequest, caller: Caller
    ) -> pb.ListConversationsResponse:
        count, token = page_size(request.page_size), request.page_token
        before = from_token(token, tuple[Position, bytes]) if token else (LATEST, b"")
        found = await self._log.recent(caller, before, count + 1)
        return pb.ListConversationsResponse(
            conversations=[conversation for _, conversation in found[:count]],
            next_page_token=to_token(*found[count - 1][0]) if len(found) > count else "",
        )

    async def DeleteConversation(
        self, request: pb.DeleteConversationRequest, caller: Caller
    ) -> pb.DeleteConversationResponse:
        await self._log.delete(caller, request.conversation_id)
        return pb.DeleteConversationResponse()
