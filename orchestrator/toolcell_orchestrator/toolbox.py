"""The tools of one run: which of them the model is shown, and how its calls are answered."""

import asyncio
import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from toolcell import AsyncClient, Call, ConfigError, Dialect, Outcome, RpcError, Tool
from toolcell_orchestrator import own_tools, router, spans
from toolcell_orchestrator.conversation import Conversation, Workspace
from toolcell_orchestrator.events import Event, PendingApproval, ToolFinished, ToolStarted
from toolcell_orchestrator.messages import ToolCall, ToolResult, ToolSpec, failure
from toolcell_orchestrator.observation import observe, within
from toolcell_orchestrator.own_tools import Answered, OwnTool
from toolcell_orchestrator.settings import AgentSettings
from toolcell_orchestrator.shortening import clip

_ATTEMPTS = 4
_MAX_WAIT_SECONDS = 10
_MIN_RESULT_CHARS = 400
_LOST = (
    "The outcome of this call could not be fetched, so it may have run. Check before you repeat it."
)
_NOT_CANCELLED = (
    "The runtime could not be asked to cancel this call, so it may have run, or may still run. "
    "Check before you repeat it."
)
# Errors that do not say whether the runtime carried out the request.
_IN_DOUBT = (
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.DATA_LOSS,
)
_NOTHING_RAN = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)


class Toolbox:
    def __init__(
        self,
        settings: AgentSettings,
        client: AsyncClient,
        conversation: Conversation,
        emit: Callable[[Event], None],
    ) -> None:
        self._settings, self._client, self._conversation = settings, client, conversation
        self._emit = emit
        self._listings: dict[Dialect, dict[str, Tool]] = {}
        self._tools: dict[str, Tool] = {}
        self._own: dict[str, OwnTool] = {}
        self._groups: dict[str, list[str]] = {}
        self._reader = ""
        self._waiting: dict[str, list[PendingApproval]] = {}
        self._warming: dict[str, asyncio.Task[None]] = {}
        # An earlier run may have sent these, whatever the runtime answers now.
        self._resumed = {call.id for call in conversation.open_calls}
        self._result_chars = settings.max_result_chars

    async def open(self, dialect: Dialect) -> None:
        settings, conversation = self._settings, self._conversation
        self._tools = await self._listing(dialect)
        self._reader = self.add(own_tools.read_result(conversation, self._client, self._tools))
        if len(self._tools) > settings.max_tools:
            self._groups = router.categories(self._tools.values(), settings.max_tools)
            self.add(own_tools.choose_category(conversation, self._groups))

    def add(self, tool: OwnTool) -> str:
        """Returns the name that it goes by, which gives way to a tool of the user's."""
        name = tool.name
        while name in self._tools or name in self._own:
            name = f"_{name}"
        self._own[name] = tool
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._tools or name in self._own

    async def _listing(self, dialect: Dialect) -> dict[str, Tool]:
        if dialect not in self._listings:
            served = {tool.name: tool for tool in await self._client.list_tools(dialect)}
            names = served if self._settings.tools is None else self._settings.tools
            for name in [*names, *filter(None, [self._settings.workspace])]:
                if name not in served:
                    hint = _nearest(name, [*served])
                    raise ConfigError(f"No tool named {name!r} is served to this caller.{hint}")
            self._listings[dialect] = {name: served[name] for name in names}
        return self._listings[dialect]

    async def offered(self, dialect: Dialect, strict: bool) -> list[ToolSpec]:
        tools = await self._listing(dialect)
        names = list(tools)
        if self._groups:
            chosen = self._conversation.categories[-router.OPEN_CATEGORIES :]
            shown = {name for category in chosen for name in self._groups.get(category, ())}
            names = [name for name in names if name in shown or name == self._settings.tool_choice]
        specs = [ToolSpec(n, tools[n].description, tools[n].input_schema, strict) for n in names]
        return specs + [
            ToolSpec(name, tool.description, tool.schema)
            for name, tool in self._own.items()
            if name != self._reader or self._conversation.shortened
        ]

    def warm(self, name: str) -> None:
        """Has a sandbox readied while the model is still writing the arguments."""
        if name in self._tools and name != self._settings.workspace and name not in self._warming:
            self._warming[name] = asyncio.create_task(self._warm(name))

    async def _warm(self, name: str) -> None:
        # It is a hint. Whatever is wrong, the call itself will say.
        with suppress(RpcError):
            await self._client.warm(name)
        del self._warming[name]

    def close(self) -> None:
        for task in self._warming.values():
            task.cancel()

    async def prepare(self, calls: Sequence[ToolCall], dialect: Dialect) -> None:
        """Fixes all that the runtime will be sent, so that it can be stored first."""
        for call in calls:
            call.dialect = dialect.value
            if call.name == self._settings.workspace and not call.problem:
                try:
                    if not self._conversation.workspace_id:
                        opened = await self._client.open_workspace(call.name)
                        self._conversation.add(Workspace(opened))
                    call.workspace_id = self._conversation.workspace_id
                except RpcError as error:
                    call.problem = f"No workspace could be opened, so nothing ran: {error}"

    async def answer_open_calls(self, context_tokens: int) -> list[PendingApproval]:
        """Runs the open calls. Returns those that wait for a person, which stay open."""
        calls = self._conversation.open_calls
        # Even at a token a character, one turn's results take at most a quarter of the window.
        share = max(_MIN_RESULT_CHARS, context_tokens // 4 // len(calls))
        self._result_chars = min(self._settings.max_result_chars, share)
        self._waiting = {}
        # Calls in a workspace build on each other, so they keep the model's order.
        ordered = [call for call in calls if call.workspace_id or not self._settings.parallel_calls]
        if len(calls) == 1:
            await self._answer(calls[0])
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._answer_in_order(ordered))
                    for call in calls:
                        if call not in ordered:
                            group.create_task(self._answer(call))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [pending for call in calls for pending in self._waiting.get(call.id, ())]

    async def _answer_in_order(self, calls: Sequence[ToolCall]) -> None:
        """A call that waits for approval holds back those after it."""
        for call in calls:
            await self._answer(call)
            if call.id in self._waiting:
                return

    async def _answer(self, call: ToolCall) -> None:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.provider_id,
        }
        with spans.operation("execute_tool", call.name, attributes) as span:
            self._emit(ToolStarted(self._settings.name, call.id, call.name, call.arguments))
            answered, ran = await self._dispatch(call)
            if isinstance(answered, list):
                self._waiting[call.id] = answered
                return
            self._record(call, answered, ran)
            if answered.failed:
                spans.mark_failed(span, answered.outcome)

    async def _dispatch(self, call: ToolCall) -> tuple[Answered, Call | None]:
        if call.name not in self:
            # The runtime may serve it to this caller, but this agent was not given it.
            hint = _nearest(call.name, [*self._tools, *self._own])
            return failure(call, "UNKNOWN_TOOL", f"No tool is named {call.name!r}.{hint}"), None
        if call.problem:
            return failure(call, "NOT_RUN", call.problem), None
        try:
            if call.name in self._own:
                answered = await self._own[call.name].run(call, self._result_chars)
                if isinstance(answered, ToolResult):
                    answered = within(answered, self._result_chars, self._reader)
                return answered, None
            ran = await self._execute(call)
        except ValueError as error:
            return failure(call, "INVALID_ARGUMENTS", clip(str(error), self._result_chars)), None
        except RpcError as error:
            if call.name in self._own and call.id in self._resumed:
                # A delegate that could not be loaded may have made calls in the earlier run.
                return failure(call, "UNKNOWN", _LOST), None
            return failure(call, error.code.name, clip(str(error), self._result_chars)), None
        if call.workspace_id and ran.workspace_ended:
            self._conversation.add(Workspace(""))
        if ran.outcome is Outcome.PENDING_APPROVAL:
            return [PendingApproval(ran.call_id, call.name, call.arguments, ran.error or "")], ran
        return self._observe(call, ran), ran

    async def _execute(self, call: ToolCall) -> Call:
        attempt, may_have_run = 1, call.id in self._resumed
        while True:
            try:
                return await self._client.call(
                    call.name,
                    call.arguments,
                    dialect=call.dialect,
                    request_id=call.request_id,
                    workspace=call.workspace_id,
                    conversation_id=self._conversation.id,
                    model_call_id=call.provider_id,
                )
            except RpcError as error:
                # The request id makes a repeat safe even if the first attempt ran.
                transient = error.code in (*_NOTHING_RAN, *_IN_DOUBT)
                may_have_run |= error.code in _IN_DOUBT
                delay = error.retry_after or 0.25 * 2**attempt
                if not transient or attempt == _ATTEMPTS or delay > _MAX_WAIT_SECONDS:
                    if may_have_run:
                        # Told only of the last refusal, the model would do the work again.
                        raise RpcError(grpc.StatusCode.UNKNOWN, f"{_LOST} ({error})") from error
                    raise
            await asyncio.sleep(delay)
            attempt += 1

    def _observe(self, call: ToolCall, ran: Call) -> ToolResult:
        return observe(call.id, ran, self._tools.get(ran.tool), self._result_chars, self._reader)

    def _record(self, call: ToolCall, result: ToolResult, ran: Call | None) -> None:
        self._conversation.add(result)
        agent = self._settings.name
        self._emit(ToolFinished(agent, call.id, call.name, result.outcome, result.text, ran))

    async def abandon_open_calls(self, why: str) -> None:
        """Ends them, and gives each a result: providers refuse a history with a call unanswered."""
        calls = self._conversation.open_calls
        ended: dict[str, Call | None] = {}

        async def cancel(call: ToolCall) -> None:
            try:
                if call.name not in self._own:
                    ended[call.id] = await self._client.cancel_call(request_id=call.request_id)
                    return
                for pending in self._waiting.get(call.id, ()):
                    await self._client.cancel_call(pending.call_id)
            except RpcError as error:
                if error.code is not grpc.StatusCode.NOT_FOUND:
                    return
            ended[call.id] = None

        try:
            await asyncio.gather(*map(cancel, calls))
        finally:
            for call in calls:
                ran = ended.get(call.id)
                if call.id not in ended:
                    self._record(call, failure(call, "UNKNOWN", _NOT_CANCELLED), None)
                elif ran and ran.outcome not in (Outcome.CANCELLED, Outcome.RUNNING):
                    self._record(call, self._observe(call, ran), ran)
                else:
                    self._record(call, failure(call, "CANCELLED", why), ran)


def _nearest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=5, cutoff=0)
    return f" The nearest are: {', '.join(close)}." if close else ""
