"""One adapter per wire API. Adapters do no I/O: they turn messages into JSON and back."""

from toolcell_orchestrator.settings import ModelSettings
from toolcell_orchestrator.wires.anthropic_messages import AnthropicMessages
from toolcell_orchestrator.wires.base import Wire
from toolcell_orchestrator.wires.openai_chat import OpenAIChat
from toolcell_orchestrator.wires.openai_responses import OpenAIResponses
from toolcell_orchestrator.wires.react import ReAct

_WIRES: dict[str, type[Wire]] = {
    "openai": OpenAIResponses,
    "openai-chat": OpenAIChat,
    "anthropic": AnthropicMessages,
}


def wire_for(settings: ModelSettings) -> Wire:
    wire = _WIRES[settings.api](settings)
    return ReAct(wire) if settings.react else wire
