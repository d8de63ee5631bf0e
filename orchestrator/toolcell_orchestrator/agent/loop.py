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
from toolcell.local_files import LocalFiles
from toolcell_orchestrator.agent.budget import Budget
from toolcell_orchestrator.agent.model_caller import ModelCaller
from toolcell_orchestrator.context.compaction import format_facts, format_files
from toolcell_orchestrator.context.conversation import Conversation, Fact
from toolcell_orchestrator.core import spans
from toolcell_orchestrator.core.errors import ConversationError, ErrorKind, ModelError
from toolcell_orchestrator.core.events import Event, PendingApproval, RunResult, StopReason
from toolcell_orchestrator.core.messages import (
    Finish,
    Reply,
    Results,
    T,
    ToolCall,
    ToolResult,
    UserMessage,
    error_result,
)
from toolcell_orchestrator.core.settings import AgentSettings
from toolcell_orchestrator.models.adapters.base import TOOL_CHOICES
from toolcell_orchestrator.models.model import Model
from toolcell_orchestrator.models.repair import repair
from toolcell_orchestrator.tools import local
from toolcell_orchestrator.tools.answer_type import AnswerType
from toolcell_orchestrator.tools.executor import ToolExecutor
from toolcell_orchestrator.tools.local import ResultOrPending

_CLEANUP_SECONDS = 10
_INTERRUPTED = "The run was stopped before this call finished. It may have done part of its work."
_WITHDRAWN = "The user moved on while this call waited for approval, so it was cancelled."


class AgentModels:
    """The model and fallback of an agent and of each delegate. All the agent's runs share them."""

    def __init__(self, settings: AgentSettings, http_client: httpx2.AsyncClient | None) -> None:
        self.settings = settings
        self.candidates = [Model(s, http_client) for s in (settings, settings.fallback) if s]
        self.delegates = [AgentModels(delegate, http_client) for delegate in settings.delegates]

    async def close(self) -> None:
        for model in self.candidates:
            await model.transport.close()
        for delegate in self.delegates:
            await delegate.close()


@dataclass(frozen=True)
class _Stop:
    """Why the loop stopped, and the answer if there is one."""

    reason: StopReason
    detail: str = ""
    text: str = ""
    output: Any = None
    pending: tuple[PendingApproval, ...] = ()


def _cut_off(reply: Reply) -> _Stop:
    detail = f"The reply was cut off ({reply.finish_reason}). Raise max_output_tokens."
    return _Stop(StopReason.OUTPUT_LIMIT, detail, reply.text)


def _work_done(conversation: Conversation) -> str:
    """Lists a failed delegate's calls, so that its delegator does not repeat them unknowingly."""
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


class AgentRun(Generic[T]):
    """One run of an agent on a conversation. `_run_turns` is the loop itself."""

    def __init__(
        self,
        models: AgentModels,
        client: AsyncClient,
        conversation: Conversation,
        emit: Callable[[Event], None],
        *,
        output: type[T] | None = None,
        files: LocalFiles | None = None,
        parent: "AgentRun[Any] | None" = None,
    ) -> None:
        self._models, self._client, self._conversation = models, client, conversation
        self._emit = emit
        self._files = files if files and files.names else None
        self._settings = settings = models.settings
        self._answer_type = AnswerType(output) if output is not None else None
        self._answer_tool = ""
        self._budget: Budget = Budget(settings, parent._budget if parent else None)
        self._tools: ToolExecutor = ToolExecutor(
            settings, client, conversation, emit, parent._tools if parent else None
        )
        self._model_caller = ModelCaller(
            settings, models.candidates, conversation, self._tools, emit, self._budget.spend
        )

    async def execute(self, prompt: str | None, facts: Mapping[str, str]) -> RunResult[T]:
        """Runs until the loop stops. Without a prompt, it resumes the conversation."""
        conversation, name = self._conversation, self._settings.name
        attributes = {
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": conversation.id if conversation.stored else None,
        }
        with spans.operation("invoke_agent", name, attributes) as span:
            stop = await self._run_with_deadline(prompt, facts)
            span.set_attribute("toolcell.agent.stop_reason", stop.reason.value)
            if stop.reason not in (StopReason.COMPLETED, StopReason.PENDING_APPROVAL):
                spans.mark_failed(span, stop.reason.value)
        context = span.get_span_context()
        return RunResult(
            stop.reason,
            stop.detail,
            stop.text,
            stop.output,
            self._budget.usage,
            self._budget.turns,
            conversation.id if conversation.stored else "",
            f"{context.trace_id:032x}" if context.is_valid else "",
            list(stop.pending),
            dict(self._tools.made_files.files),
            sorted(self._tools.made_files.omitted),
        )

    async def _run_with_deadline(self, prompt: str | None, facts: Mapping[str, str]) -> _Stop:
        seconds = self._settings.max_seconds
        try:
            async with asyncio.timeout(seconds) as deadline:
                await self._set_up_tools()
                stop = await self._run_turns(prompt, facts)
        except BaseException as error:
            timed_out = isinstance(error, TimeoutError) and deadline.expired()
            # An error during clean-up must not hide the original one.
            with suppress(RpcError, ConversationError, TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    if timed_out or isinstance(error, asyncio.CancelledError):
                        await self._tools.cancel_open_calls(_INTERRUPTED)
                    await self._clean_up(paused=False, has_result=timed_out)
            if not timed_out:
                raise
            return _Stop(StopReason.TIME_BUDGET, f"The run took {seconds:g} s (max_seconds).")
        await self._clean_up(paused=bool(stop.pending), has_result=True)
        return stop

    async def _set_up_tools(self) -> None:
        tools, choice = self._tools, self._settings.tool_choice
        await tools.open(self._model_caller.model.adapter.dialect, has_files=bool(self._files))
        for models in self._models.delegates:
            tools.add(local.delegate(models.settings, partial(self._delegate, models)))
        if self._conversation.multi_turn:
            tools.add(local.remember(self._conversation, self._settings.context_tokens))
        if self._answer_type:
            self._answer_tool = tools.add(local.final_answer(self._answer_type))
        if choice not in TOOL_CHOICES and choice not in tools:
            raise ConfigError(f"tool_choice {choice!r} is not auto, required, none or a tool.")

    async def _clean_up(self, *, paused: bool, has_result: bool) -> None:
        conversation = self._conversation
        self._tools.close()
        conversation.stored |= paused
        await conversation.save(self._client)
        if has_result:
            await self._tools.made_files.fetch_the_rest(conversation.workspace_id)
        if not (paused or conversation.multi_turn):
            for workspace_id in conversation.workspace_ids.values():
                # If this fails, the runtime closes the workspace at its idle limit.
                with suppress(RpcError):
                    await self._client.close_workspace(workspace_id)

    async def _run_turns(self, prompt: str | None, facts: Mapping[str, str]) -> _Stop:
        if prompt is not None:
            if await self._call_tools():
                await self._tools.cancel_open_calls(_WITHDRAWN)
            if self._files:
                self._add_user_message(await self._tools.workspaces.give(self._files, self._tools))
            self._add_prompt(prompt, facts)
            await self._conversation.save(self._client)
        while True:
            if pending := await self._call_tools():
                detail = f"Waiting for approval of {', '.join(p.tool for p in pending)}."
                return _Stop(StopReason.PENDING_APPROVAL, detail, pending=tuple(pending))
            if stop := self._stop_if_answered():
                return stop
            if exhausted := self._budget.exhausted():
                return _Stop(*exhausted)
            if stop := await self._call_model():
                return stop

    def _add_prompt(self, prompt: str, facts: Mapping[str, str]) -> None:
        conversation = self._conversation
        if changed := {k: v for k, v in facts.items() if conversation.facts.get(k, "") != v}:
            for key, value in changed.items():
                conversation.add(Fact(key, value))
            self._add_user_message(UserMessage(format_facts(changed), note=True))
        self._add_user_message(UserMessage(prompt))

    def _add_user_message(self, message: UserMessage) -> None:
        conversation = self._conversation
        if conversation.messages and isinstance(conversation.messages[-1], Results):
            # Mistral refuses a user's message straight after a tool's.
            conversation.add(Reply("(My turn ended here.)"))
        conversation.add(message)

    async def _call_tools(self) -> list[PendingApproval]:
        if not self._conversation.open_calls:
            return []
        await self._conversation.save(self._client)
        pending = await self._tools.run_open_calls(self._model_caller.window)
        if not pending:
            self._budget.record_steps((c.name, c.arguments, r.text) for c, r in self._last_step())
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

    async def _call_model(self) -> _Stop | None:
        choice = self._settings.tool_choice
        # A choice that forces a call would never let the model answer, so it holds for one turn.
        if choice not in ("auto", "none") and self._has_results():
            choice = "auto"
        try:
            reply = await self._model_caller.next_reply(choice)
        except ModelError as error:
            if error.kind is not ErrorKind.CONTEXT:
                raise
            return _Stop(StopReason.CONTEXT_FULL, f"The request does not fit: {error}")
        self._budget.turns += 1

        if reply.finish is Finish.REFUSED:
            detail = f"The model or its provider declined ({reply.finish_reason})."
            return _Stop(StopReason.REFUSED, detail, reply.text)
        empty = not (reply.calls or reply.text.strip())
        if reply.finish is Finish.LENGTH and empty:
            # Providers refuse an empty turn, so it stays out of the history.
            return _cut_off(reply)
        if reply.finish is Finish.MALFORMED:
            self._send_note(f"Your last reply was not a valid tool call. Try again. {reply.text}")
        elif reply.finish is Finish.DONE and empty:
            self._send_note("Your last reply was empty. Call a tool, or give your answer.")
        else:
            repair(reply, self._conversation.used_ids)
            for call in reply.calls:
                if choice == "none":
                    call.problem = "Tools are turned off. Answer without them."
                elif call.name == self._answer_tool and len(reply.calls) > 1:
                    call.problem = "Give the answer alone, once you have seen the other results."
            await self._tools.prepare(reply.calls, self._model_caller.model.adapter.dialect)
            self._conversation.add(reply)
        return None

    def _send_note(self, note: str) -> None:
        self._add_user_message(UserMessage(note.strip(), note=True))
        self._budget.record_steps(())

    def _stop_if_answered(self) -> _Stop | None:
        """Looks for an answer in the history, so that resuming a finished run gives it again."""
        last, answer_type = self._conversation.messages[-1], self._answer_type
        output: T | None
        for call, result in self._last_step():
            if answer_type and call.name == self._answer_tool and not result.failed:
                output = answer_type.from_arguments(call.arguments)
                return _Stop(StopReason.COMPLETED, text=call.arguments, output=output)
        if not isinstance(last, Reply) or last.finish is Finish.PAUSED:
            return None
        if last.finish is Finish.LENGTH:
            return _cut_off(last)
        try:
            output = answer_type.from_text(last.text) if answer_type else None
        except ValueError:
            self._send_note(f"Give your answer by calling {self._answer_tool}.")
            return None
        return _Stop(StopReason.COMPLETED, text=last.text, output=output)

    async def _delegate(self, models: AgentModels, call: ToolCall, task: str) -> ResultOrPending:
        # Named after the call, so that a resumed run finds the delegate where it stopped.
        if self._conversation.stored:
            conversation = await Conversation.load(self._client, call.request_id)
        else:
            conversation = Conversation()
            conversation.id = call.request_id
        prompt = None if conversation.messages else task
        if prompt and (lent := self._tools.workspaces_with_files()):
            conversation.add(UserMessage(format_files(lent.file_names), note=True))
        run = AgentRun[None](models, self._client, conversation, self._emit, parent=self)
        try:
            result = await run.execute(prompt, {})
        except (ModelError, ConfigError, RpcError) as error:
            return error_result(call, "TOOL_ERROR", f"{error} {_work_done(conversation)}".strip())
        if result.pending:
            return result.pending
        if not result.completed:
            parts = (result.detail, result.text, _work_done(conversation))
            return error_result(call, result.stop_reason.value, " ".join(filter(None, parts)))
        return ToolResult(call.id, result.text)
