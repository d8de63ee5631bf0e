"""Run a model's tool loop against a Toolcell runtime. See docs/agents.md."""

from toolcell_orchestrator.agent import AsyncAgent
from toolcell_orchestrator.blocking import Agent
from toolcell_orchestrator.conversation import Conversation
from toolcell_orchestrator.errors import ConversationError, ModelError
from toolcell_orchestrator.events import (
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
from toolcell_orchestrator.messages import Usage
from toolcell_orchestrator.settings import DEFAULT_INSTRUCTIONS, AgentSettings, ModelSettings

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
