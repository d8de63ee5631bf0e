"""Run a model's tool loop against a Toolcell runtime. See docs/guides/agents.md."""

from toolcell_orchestrator.agent.async_agent import AsyncAgent
from toolcell_orchestrator.agent.sync_agent import Agent
from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core.errors import ConversationError, ModelError
from toolcell_orchestrator.core.events import (
    Compacted,
    Event,
    PendingApproval,
    Retrying,
    RunResult,
    StopReason,
    TextDelta,
    ToolFinished,
    ToolStarted,
)
from toolcell_orchestrator.core.messages import Usage
from toolcell_orchestrator.core.settings import DEFAULT_INSTRUCTIONS, AgentSettings, ModelSettings

__all__ = [
    "DEFAULT_INSTRUCTIONS",
    "Agent",
    "AgentSettings",
    "AsyncAgent",
    "Compacted",
    "Conversation",
    "ConversationError",
    "Event",
    "ModelError",
    "ModelSettings",
    "PendingApproval",
    "Retrying",
    "RunResult",
    "StopReason",
    "TextDelta",
    "ToolFinished",
    "ToolStarted",
    "Usage",
]
