"""One adapter for each model API. Adapters do no I/O: they turn messages into JSON and back."""

from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.adapters.anthropic_messages import AnthropicMessages
from toolcell_orchestrator.models.adapters.base import ApiAdapter
from toolcell_orchestrator.models.adapters.openai_chat import OpenAIChat
from toolcell_orchestrator.models.adapters.openai_responses import OpenAIResponses
from toolcell_orchestrator.models.adapters.react import ReAct

_ADAPTERS: dict[str, type[ApiAdapter]] = {
    "openai": OpenAIResponses,
    "openai-chat": OpenAIChat,
    "anthropic": AnthropicMessages,
}


def adapter_for(settings: ModelSettings) -> ApiAdapter:
    adapter = _ADAPTERS[settings.api](settings)
    return ReAct(adapter) if settings.react else adapter
