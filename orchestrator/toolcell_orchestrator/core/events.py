"""The events that a run emits, and its result. An event's `agent` names the agent or delegate."""

import enum
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from toolcell import Call
from toolcell.saving import save_files
from toolcell_orchestrator.core.messages import T, Usage


class StopReason(enum.StrEnum):
    """Why a run ended. docs/reference/agents.md says what to do about each."""

    COMPLETED = "COMPLETED"
    PENDING_APPROVAL = "PENDING_APPROVAL"
    TURN_BUDGET = "TURN_BUDGET"
    TOKEN_BUDGET = "TOKEN_BUDGET"
    TIME_BUDGET = "TIME_BUDGET"
    REPEATING = "REPEATING"
    REFUSED = "REFUSED"
    OUTPUT_LIMIT = "OUTPUT_LIMIT"
    CONTEXT_FULL = "CONTEXT_FULL"


@dataclass(frozen=True)
class PendingApproval:
    """A call that waits for a person. `call_id` is the id that approvers see."""

    call_id: str
    tool: str
    arguments: str
    reason: str
    script_call_id: str = ""
    """The call of the script that made this call, if one did. `arguments` are then the script's."""


@dataclass(frozen=True)
class RunResult(Generic[T]):
    """How a run ended. It is also the last event of a stream."""

    stop_reason: StopReason
    # The reason in a sentence. Empty when the run completed.
    detail: str
    # The model's final text, which may be partial.
    text: str
    # The typed answer, if one was asked for and the run completed.
    output: T | None
    # Includes the tokens of summaries and delegates.
    usage: Usage
    turns: int
    # Empty unless the conversation is stored. A paused one always is.
    conversation_id: str
    trace_id: str
    pending: list[PendingApproval] = field(default_factory=list)
    # What the run's calls made or changed, by path in the work folder.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    # The paths of those that were too large or too many to return, or could not be fetched.
    omitted_files: list[str] = field(default_factory=list)

    @property
    def completed(self) -> bool:
        return self.stop_reason is StopReason.COMPLETED

    def save_files(self, folder: str | os.PathLike[str]) -> dict[str, Path]:
        """Saves `files`, and returns where each one is. A name that is taken gets a number."""
        return save_files(self.files, Path(folder))


@dataclass(frozen=True)
class TextDelta:
    """A piece of the model's text. A reply that is not streamed arrives as one piece."""

    agent: str
    text: str


@dataclass(frozen=True)
class ToolStarted:
    agent: str
    id: str
    tool: str
    arguments: str


@dataclass(frozen=True)
class ToolFinished:
    agent: str
    id: str
    tool: str
    outcome: str
    # What the model is told.
    text: str
    # The whole call, with its output and files. None if the runtime did not answer it.
    call: Call | None


@dataclass(frozen=True)
class Retrying:
    """A request failed and is made again, to `model`. Discard the text of the turn so far."""

    agent: str
    model: str
    reason: str
    delay_seconds: float


@dataclass(frozen=True)
class Compacted:
    """Older turns were replaced by a summary."""

    agent: str
    summary: str


Event = TextDelta | ToolStarted | ToolFinished | Retrying | Compacted | RunResult[Any]
