"""Local tools: those that the orchestrator runs itself, without the runtime or a sandbox."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from toolcell import AsyncClient, Tool, report
from toolcell_orchestrator.context.conversation import Conversation, Fact
from toolcell_orchestrator.core.events import PendingApproval
from toolcell_orchestrator.core.messages import Json, ToolCall, ToolResult, to_json
from toolcell_orchestrator.core.settings import AgentSettings
from toolcell_orchestrator.tools import search
from toolcell_orchestrator.tools.answer_type import AnswerType
from toolcell_orchestrator.tools.code_mode import CodeMode

ResultOrPending = ToolResult | list[PendingApproval]
Delegation = Callable[[ToolCall, str], Awaitable[ResultOrPending]]


@dataclass(frozen=True)
class LocalTool:
    name: str
    description: str
    schema: Json
    # Takes the call and the most characters to answer in. Raises ValueError for bad arguments.
    run: Callable[[ToolCall, int], Awaitable[ResultOrPending]]


def _object(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _string(description: str) -> Json:
    return {"type": "string", "description": description}


def check_facts(facts: Mapping[str, str], context_tokens: int) -> None:
    """Facts are never summarised, so they may take only a small share of the window."""
    limit = context_tokens // 4
    if (size := len(to_json(facts).encode())) > limit:
        raise ValueError(f"The facts would take {size} bytes, and at most {limit} are kept.")


class _Remember(msgspec.Struct):
    key: Annotated[str, msgspec.Meta(min_length=1)]
    value: str | int | float


def remember(conversation: Conversation, context_tokens: int) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        given = msgspec.json.decode(call.arguments, type=_Remember)
        fact = Fact(given.key, str(given.value))
        if fact.value:
            check_facts({**conversation.facts, fact.key: fact.value}, context_tokens)
        conversation.add(fact)
        return ToolResult(call.id, to_json({"remembered" if fact.value else "forgot": fact.key}))

    schema = _object(key=_string("A short name."), value=_string("The fact. Empty to forget it."))
    description = "Store a fact that you will need much later, such as an id or an order number."
    return LocalTool("remember", description, schema, run)


class _ReadResult(msgspec.Struct):
    id: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


def read_result(
    conversation: Conversation, client: AsyncClient, tools: Mapping[str, Tool]
) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        given = msgspec.json.decode(call.arguments, type=_ReadResult, strict=False)
        if given.id not in conversation.truncated:
            raise ValueError("No shortened result has that id. Copy it from the result's note.")
        truncated = conversation.truncated[given.id]
        if not (text := truncated.full_text):
            # The ledger has the whole result, so the conversation holds no second copy.
            earlier = await client.get_call(truncated.call_id)
            text = report(earlier, tools.get(earlier.tool))
        if given.offset >= len(text):
            raise ValueError(f"What is kept of that result has only {len(text)} characters.")
        end = min(len(text), given.offset + limit - 100)
        rest = f"Read on from offset {end}." if end < len(text) else "That is the end."
        heading = f"Characters {given.offset} to {end} of {len(text)}. {rest}"
        return ToolResult(call.id, f"{heading}\n{text[given.offset : end]}")

    schema = _object(
        id=_string("The id in the shortened result's note."),
        offset={"type": "integer", "description": "The character to start at, from 0."},
    )
    return LocalTool("read_result", "Read a page of a result that was shortened.", schema, run)


def search_tools(tools: search.ToolSearch) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        if not (found := tools.find(search.query_of(call.arguments))):
            return ToolResult(call.id, search.NOTHING_FOUND)
        return ToolResult(call.id, to_json({"tools_you_can_now_call": found}))

    description = f"Find tools, so that you can call them. {tools.overview}"
    return LocalTool(search.NAME, description, search.SCHEMA, run)


def search_functions(code_mode: CodeMode) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        return ToolResult(call.id, code_mode.search(search.query_of(call.arguments), limit))

    return LocalTool(search.NAME, code_mode.search_description, search.SCHEMA, run)


class _Delegate(msgspec.Struct):
    task: Annotated[str, msgspec.Meta(pattern=r"\S")]


def delegate(specialist: AgentSettings, delegation: Delegation) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        return await delegation(call, msgspec.json.decode(call.arguments, type=_Delegate).task)

    schema = _object(task=_string("The whole task. The agent sees nothing of this conversation."))
    description = f"Hand a task to the {specialist.name} agent. {specialist.description}".strip()
    return LocalTool(f"ask_{specialist.name}", description, schema, run)


def final_answer(answer: AnswerType[Any]) -> LocalTool:
    async def run(call: ToolCall, limit: int) -> ResultOrPending:
        answer.from_arguments(call.arguments)
        return ToolResult(call.id, to_json({"accepted": True}))

    description = "Give your final answer. Call this once, alone, when you have all that you need."
    return LocalTool("final_answer", description, answer.schema, run)
