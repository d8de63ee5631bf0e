"""Drives one model adapter over a real socket, without a runtime."""

from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core.messages import ToolResult, ToolSpec, UserMessage
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.adapters.base import StreamObserver
from toolcell_orchestrator.models.model import Model
from toolcell_orchestrator.models.repair import repair
from toolcell_orchestrator.models.transcript import Transcript

TOOL = ToolSpec("lookup", "Looks up.", {"type": "object", "properties": {}})


class Exchange:
    """A conversation with the scripted server in which the test plays the loop's part."""

    def __init__(self, server, model, http_client, tools=(TOOL,), **settings):
        self.model = Model(ModelSettings(model=model, base_url=server.url, **settings), http_client)
        self.transcript = Transcript(self.model.adapter, "Be brief.", tools)
        self.conversation = Conversation()
        self.conversation.add(UserMessage("Go."))
        self.heard, self.named = [], []

    async def ask(self, tool_choice="auto"):
        self.transcript.update(self.conversation.messages)
        observer = StreamObserver(self.heard.append, self.named.append)
        reply = await self.model.complete(self.transcript, tool_choice, observer)
        repair(reply, self.conversation.used_ids)
        self.conversation.add(reply)
        return reply

    def answer(self, **result):
        """Give each open call a result, or else say something."""
        calls = self.conversation.open_calls
        for call in calls:
            self.conversation.add(ToolResult(call.id, "{}", **result))
        if not calls:
            self.conversation.add(UserMessage("Go on."))
