"""Drives one model adapter over a real socket, without a runtime."""

from toolcell_orchestrator.conversation import Conversation
from toolcell_orchestrator.messages import ToolResult, ToolSpec, UserMessage
from toolcell_orchestrator.model import Model
from toolcell_orchestrator.repair import repair
from toolcell_orchestrator.settings import ModelSettings
from toolcell_orchestrator.transcript import Transcript
from toolcell_orchestrator.wires.base import Listener

TOOL = ToolSpec("lookup", "Looks up.", {"type": "object", "properties": {}})


class Exchange:
    """A conversation with the scripted server in which the test plays the loop's part."""

    def __init__(self, server, model, http_client, tools=(TOOL,), **settings):
        self.model = Model(ModelSettings(model=model, base_url=server.url, **settings), http_client)
        self.transcript = Transcript(self.model.wire, "Be brief.", tools)
        self.conversation = Conversation()
        self.conversation.add(UserMessage("Go."))
        self.heard, self.named = [], []

    async def ask(self, tool_choice="auto"):
        self.transcript.catch_up(self.conversation.messages)
        listener = Listener(self.heard.append, self.named.append)
        reply = await self.model.complete(self.transcript, tool_choice, listener)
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
