"""The loop: ask the model, run its calls, and again, until it answers or something stops it.

Two rules hold however a run ends:
- A reply is stored, with each call's request id, before any of its calls is sent.
- No message follows a call that has no result.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Generic

import httpx2

from toolcell import AsyncClient, ConfigError, RpcError
from toolcell_orchestrator import own_tools, spans
from toolcell_orchestrator.answer import AnswerType
from toolcell_orchestrator.asking import Asker
from toolcell_orchestrator.budget import Budget
from toolcell_orchestrator.compaction import state_facts
from toolcell_orchestrator.conversation import Conversation, Fact
from toolcell_orchestrator.errors import ConversationError, Fault, ModelError
from toolcell_orchestrator.events import Event, PendingApproval, RunResult, StopReason
from toolcell_orchestrator.messages import (
    Finish,
    Reply,
    Results,
    T,
    ToolCall,
    ToolResult,
    UserMessage,
    failure,
)
from toolcell_orchestrator.model import Model
from toolcell_orchestrator.repair import repair
from toolcell_orchestrator.settings import AgentSettings
from toolcell_orchestrator.toolbox import Toolbox
from toolcell_orchestrator.wires.base import TOOL_CHOICES

_CLEANUP_SECONDS = 10
_INTERRUPTED = "The run was stopped before this call finished. It may have done part of its work."
_WITHDRAWN = "The user moved on while this call waited for approval, so it was cancelled."


class Team:
    """An agent's models and its delegates', whose connections outlive any one run."""

    def __init__(self, settings: AgentSettings, http_client: httpx2.AsyncClient | None) -> None:
        self.settings = settings
        self.models = [Model(s, http_client) for s in (settings, settings.fallback) if s]
        self.delegates = [Team(delegate, http_client) for delegate in settings.delegates]

    async def close(self) -> None:
        for model in self.models:
            await model.endpoint.close()
        for delegate in self.delegates:
            await delegate.close()


@dataclass(frozen=True)
class _Ending:
    reason: StopReason
    detail: str = ""
    text: str = ""
    output: Any = None
    pending: tuple[PendingApproval, ...] = ()


def _cut_off(reply: Reply) -> _Ending:
    detail = f"The reply was cut off ({reply.finish_reason}). Raise max_output_tokens."
    return _Ending(StopReason.OUTPUT_LIMIT, detail, reply.text)


def _work_done(conversation: Conversation) -> str:
    """What a delegate that failed had done. Without it, its delegator would ask for all again."""
    calls = [
        f"{call.name} {call.arguments} ({result.outcome})"
        for reply, answers in pairwise(conversation.messages)
        if isinstance(reply, Reply) and isinstance(answers, Results)
        for call, result in zip(reply.calls, answers.results, strict=True)
    ]
    calls += (f"{call.name} {call.arguments} (UNKNOWN)" for call in conversation.open_calls)
    if conversation.segment:
        calls.insert(0, "earlier calls that were summarised")
    if not calls:
        return ""
    return f"The agent had made these calls, and asking again may repeat them: {'; '.join(calls)}"


class Run(Generic[T]):
    def __init__(
        self,
        team: Team,
        client: AsyncClient,
        conversation: Conversation,
        emit: Callable[[Event], None],
        *,
        output: type[T] | None = None,
        parent: Budget | None = None,
    ) -> None:
        self._team, self._client, self._conversation = team, client, conversation
        self._emit = emit
        self._settings = settings = team.settings
        self._answer_type = AnswerType(output) if output is not None else None
        self._answer_tool = ""
        self._budget = Budget(settings, parent)
        self._toolbox = Toolbox(settings, client, conversation, emit)
        self._asker = Asker(
            settings, team.models, conversation, self._toolbox, emit, self._budget.spend
        )

    async def execute(self, prompt: str | None, facts: Mapping[str, str]) -> RunResult[T]:
        """Without a prompt, goes on from where the conversation stopped."""
        conversation, name = self._conversation, self._settings.name
        attributes = {
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": conversation.id if conversation.stored else None,
        }
        with spans.operation("invoke_agent", name, attributes) as span:
            ending = await self._within_time(prompt, facts)
            span.set_attribute("toolcell.agent.stop_reason", ending.reason.value)
            if ending.reason not in (StopReason.COMPLETED, StopReason.PENDING_APPROVAL):
                spans.mark_failed(span, ending.reason.value)
        context = span.get_span_context()
        return RunResult(
            ending.reason,
            ending.detail,
            ending.text,
            ending.output,
            self._budget.usage,
            self._budget.turns,
            conversation.id if conversation.stored else "",
            f"{context.trace_id:032x}" if context.is_valid else "",
            list(ending.pending),
        )

    async def _within_time(self, prompt: str | None, facts: Mapping[str, str]) -> _Ending:
        seconds = self._settings.max_seconds
        try:
            async with asyncio.timeout(seconds) as deadline:
                await self._equip()
                ending = await self._turns(prompt, facts)
        except BaseException as error:
            timed_out = isinstance(error, TimeoutError) and deadline.expired()
            # What went wrong first is what the caller needs to hear.
            with suppress(RpcError, ConversationError, TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    if timed_out or isinstance(error, asyncio.CancelledError):
                        await self._toolbox.abandon_open_calls(_INTERRUPTED)
                    await self._put_away(paused=False)
            if not timed_out:
                raise
            return _Ending(StopReason.TIME_BUDGET, f"The run took {seconds:g} s (max_seconds).")
        await self._put_away(paused=bool(ending.pending))
        return ending

    async def _equip(self) -> None:
        toolbox, choice = self._toolbox, self._settings.tool_choice
        await toolbox.open(self._asker.model.wire.dialect)
        for team in self._team.delegates:
            toolbox.add(own_tools.delegate(team.settings, partial(self._delegate, team)))
        if self._conversation.lasting:
            toolbox.add(own_tools.remember(self._conversation, self._settings.context_tokens))
        if self._answer_type:
            self._answer_tool = toolbox.add(own_tools.final_answer(self._answer_type))
        if choice not in TOOL_CHOICES and choice not in toolbox:
            raise ConfigError(f"tool_choice {choice!r} is not auto, required, none or a tool.")

    async def _put_away(self, *, paused: bool) -> None:
        conversation = self._conversation
        self._toolbox.close()
        conversation.stored |= paused
        await conversation.save(self._client)
        if conversation.workspace_id and not (paused or conversation.lasting):
            # If this fails, its idle limit ends it.
            with suppress(RpcError):
                await self._client.close_workspace(conversation.workspace_id)

    async def _turns(self, prompt: str | None, facts: Mapping[str, str]) -> _Ending:
        if prompt is not None:
            if await self._call_tools():
                await self._toolbox.abandon_open_calls(_WITHDRAWN)
            self._hear(prompt, facts)
            await self._conversation.save(self._client)
        while True:
            if pending := await self._call_tools():
                detail = f"Waiting for approval of {', '.join(p.tool for p in pending)}."
                return _Ending(StopReason.PENDING_APPROVAL, detail, pending=tuple(pending))
            if ending := self._conclusion():
                return ending
            if exhausted := self._budget.exhausted():
                return _Ending(*exhausted)
            if ending := await self._ask_model():
                return ending

    def _hear(self, prompt: str, facts: Mapping[str, str]) -> None:
        conversation = self._conversation
        if changed := {k: v for k, v in facts.items() if conversation.facts.get(k, "") != v}:
            for key, value in changed.items():
                conversation.add(Fact(key, value))
            self._tell(UserMessage(state_facts(changed), note=True))
        self._tell(UserMessage(prompt))

    def _tell(self, message: UserMessage) -> None:
        conversation = self._conversation
        if conversation.messages and isinstance(conversation.messages[-1], Results):
            # Mistral refuses a user's message straight after a tool's.
            conversation.add(Reply("(My turn ended here.)"))
        conversation.add(message)

    async def _call_tools(self) -> list[PendingApproval]:
        if not self._conversation.open_calls:
            return []
        await self._conversation.save(self._client)
        pending = await self._toolbox.answer_open_calls(self._asker.window)
        if not pending:
            self._budget.note_steps((c.name, c.arguments, r.text) for c, r in self._last_step())
        return pending

    def _last_step(self) -> list[tuple[ToolCall, ToolResult]]:
        match self._conversation.messages[-2:]:
            case [Reply(calls=calls), Results(results)]:
                return list(zip(calls, results, strict=True))
        return []

    def _has_results(self) -> bool:
        """Whether any call has been answered since the user last spoke."""
        for message in reversed(self._conversation.messages):
            if isinstance(message, Results):
                return True
            if isinstance(message, UserMessage) and not message.note:
                return False
        # A summary has replaced the user's message, so the run is well under way.
        return True

    async def _ask_model(self) -> _Ending | None:
        choice = self._settings.tool_choice
        # A choice that forces a call would never let the model answer, so it holds for one turn.
        if choice not in ("auto", "none") and self._has_results():
            choice = "auto"
        try:
            reply = await self._asker.next_reply(choice)
        except ModelError as error:
            if error.fault is not Fault.CONTEXT:
                raise
            return _Ending(StopReason.CONTEXT_FULL, f"The request does not fit: {error}")
        self._budget.turns += 1

        if reply.finish is Finish.REFUSED:
            detail = f"The model or its provider declined ({reply.finish_reason})."
            return _Ending(StopReason.REFUSED, detail, reply.text)
        empty = not (reply.calls or reply.text.strip())
        if reply.finish is Finish.LENGTH and empty:
            # Providers refuse an empty turn, so it stays out of the history.
            return _cut_off(reply)
        if reply.finish is Finish.MALFORMED:
            self._correct(f"Your last reply was not a valid tool call. Try again. {reply.text}")
        elif reply.finish is Finish.DONE and empty:
            self._correct("Your last reply was empty. Call a tool, or give your answer.")
        else:
            repair(reply, self._conversation.used_ids)
            for call in reply.calls:
                if choice == "none":
                    call.problem = "Tools are turned off. Answer without them."
                elif call.name == self._answer_tool and len(reply.calls) > 1:
                    call.problem = "Give the answer alone, once you have seen the other results."
            await self._toolbox.prepare(reply.calls, self._asker.model.wire.dialect)
            self._conversation.add(reply)
        return None

    def _correct(self, note: str) -> None:
        self._tell(UserMessage(note.strip(), note=True))
        self._budget.note_steps(())

    def _conclusion(self) -> _Ending | None:
        """Reads the end of the history, so that a finished run that is resumed ends the same."""
        last, answer_type = self._conversation.messages[-1], self._answer_type
        output: T | None
        for call, result in self._last_step():
            if answer_type and call.name == self._answer_tool and not result.failed:
                output = answer_type.from_arguments(call.arguments)
                return _Ending(StopReason.COMPLETED, text=call.arguments, output=output)
        if not isinstance(last, Reply) or last.finish is Finish.PAUSED:
            return None
        if last.finish is Finish.LENGTH:
            return _cut_off(last)
        try:
            output = answer_type.from_text(last.text) if answer_type else None
        except ValueError:
            self._correct(f"Give your answer by calling {self._answer_tool}.")
            return None
        return _Ending(StopReason.COMPLETED, text=last.text, output=output)

    async def _delegate(self, team: Team, call: ToolCall, task: str) -> own_tools.Answered:
        # Named after the call, so that a resumed run finds the delegate where it stopped.
        if self._conversation.stored:
            conversation = await Conversation.load(self._client, call.request_id)
        else:
            conversation = Conversation()
            conversation.id = call.request_id
        run: Run[None] = Run(team, self._client, conversation, self._emit, parent=self._budget)
        try:
            result = await run.execute(None if conversation.messages else task, {})
        except (ModelError, ConfigError, RpcError) as error:
            return failure(call, "TOOL_ERROR", f"{error} {_work_done(conversation)}".strip())
        if result.pending:
            return result.pending
        if not result.completed:
            parts = (result.detail, result.text, _work_done(conversation))
            return failure(call, result.stop_reason.value, " ".join(filter(None, parts)))
        return ToolResult(call.id, result.text)
