"""Decides which tools a model is offered, and runs the calls that it makes."""

import asyncio
import dataclasses
import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc
from msgspec.structs import replace

from toolcell import AsyncClient, Call, ConfigError, Dialect, Outcome, RpcError, Tool
from toolcell.retries import IN_DOUBT, retry_delay
from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core import spans
from toolcell_orchestrator.core.events import Event, PendingApproval, ToolFinished, ToolStarted
from toolcell_orchestrator.core.messages import ToolCall, ToolResult, ToolSpec, error_result
from toolcell_orchestrator.core.settings import RUN_SCRIPT, AgentSettings
from toolcell_orchestrator.core.truncation import truncate_text
from toolcell_orchestrator.observation.results import to_tool_result, truncate_result
from toolcell_orchestrator.tools import code_mode, local, scripts
from toolcell_orchestrator.tools.code_mode import CodeMode
from toolcell_orchestrator.tools.local import LocalTool, ResultOrPending
from toolcell_orchestrator.tools.made_files import MadeFiles
from toolcell_orchestrator.tools.search import ToolSearch
from toolcell_orchestrator.tools.workspaces import MAIN, RAN_WITHOUT_WORKSPACE, Workspaces

_MIN_RESULT_CHARS = 400
_OUTCOME_UNKNOWN = (
    "The outcome of this call could not be fetched, so it may have run. Check before you repeat it."
)
_NOT_CANCELLED = (
    "The runtime could not be asked to cancel this call, so it may have run, or may still run. "
    "Check before you repeat it."
)


class ToolExecutor:
    """The runtime's tools and the local tools of one run.

    Each call gets a result in the conversation, or stays open while it waits for approval. A retry
    sends the same request id, so no call runs twice.
    """

    def __init__(
        self,
        settings: AgentSettings,
        client: AsyncClient,
        conversation: Conversation,
        emit: Callable[[Event], None],
        parent: "ToolExecutor | None" = None,
    ) -> None:
        self._settings, self._client, self._conversation = settings, client, conversation
        self._emit = emit
        self.made_files: MadeFiles = parent.made_files if parent else MadeFiles(client)
        self.workspaces = Workspaces(client, conversation)
        # A delegate works on the user's files where its delegator keeps them.
        self._lent: Workspaces | None = parent.workspaces_with_files() if parent else None
        self._served: dict[str, Tool] = {}
        self._listings: dict[Dialect, dict[str, Tool]] = {}
        self._runtime_tools: dict[str, Tool] = {}
        self._local_tools: dict[str, LocalTool] = {}
        self._search: ToolSearch | None = None
        self._search_tool = ""
        self._code_mode: CodeMode | None = None
        self._call_tool = ""
        self._read_tool = ""
        self._waiting: dict[str, list[PendingApproval]] = {}
        self._warming: dict[str, asyncio.Task[None]] = {}
        # The ids of calls that may have been sent, here or by an earlier run, with no answer yet.
        self._may_have_run = {call.id for call in conversation.open_calls}
        self._result_chars = settings.max_result_chars

    async def open(self, dialect: Dialect, *, has_files: bool) -> None:
        settings, conversation = self._settings, self._conversation
        self._runtime_tools = tools = await self._list_tools(dialect)
        usable = tools
        if has_files or conversation.file_names:
            served = self._served or {t.name: t for t in await self._client.list_tools(dialect)}
            usable = {name: tool for name, tool in served.items() if _can_use(settings, name)}
        self.workspaces.plan(usable, settings.workspace, has_files=has_files)
        self._read_tool = self.add(local.read_result(conversation, self._client, tools))
        if settings.code_mode:
            await self._open_code_mode()
        elif len(tools) > settings.max_tools:
            self._search = ToolSearch(tools, settings.max_tools)
            self._search_tool = self.add(local.search_tools(self._search))

    async def _open_code_mode(self) -> None:
        # Scripts write plain arguments, whatever the model's own dialect is.
        tools = await self._list_tools(Dialect.PLAIN)
        shared = [name for name, tool in tools.items() if self._is_in_main_workspace(tool)]
        self._code_mode = mode = CodeMode(tools, shared, self._settings.max_tools)
        if mode.needs_search:
            self._search_tool = self.add(local.search_functions(mode))
        if mode.needs_call_tool:
            self._call_tool = self._free_name(code_mode.CALL_TOOL)

    def _is_in_main_workspace(self, tool: Tool) -> bool:
        return self._workspaces_of(tool).key_of(tool) == MAIN

    def add(self, tool: LocalTool) -> str:
        """Adds a local tool and returns its name, prefixed with `_` if that name is taken."""
        name = self._free_name(tool.name)
        self._local_tools[name] = tool
        return name

    def _free_name(self, name: str) -> str:
        while name in self:
            name = f"_{name}"
        return name

    def __contains__(self, name: object) -> bool:
        is_call_tool = bool(self._call_tool) and name == self._call_tool
        return name in self._runtime_tools or name in self._local_tools or is_call_tool

    async def _list_tools(self, dialect: Dialect) -> dict[str, Tool]:
        if dialect not in self._listings:
            # An agent that has none of the runtime's tools can run without the runtime.
            given = self._settings.tool_names
            listed = await self._client.list_tools(dialect) if given != () else []
            self._served = served = {tool.name: tool for tool in listed}
            if self._settings.code_mode and RUN_SCRIPT not in served:
                raise ConfigError(code_mode.NOT_SERVED)
            names = served if given is None else given
            for name in [*names, *filter(None, [self._settings.workspace or None])]:
                if name not in served:
                    hint = _suggest(name, [*served])
                    raise ConfigError(f"No tool named {name!r} is served to this caller.{hint}")
            self._listings[dialect] = {name: served[name] for name in names}
        return self._listings[dialect]

    async def offered(self, dialect: Dialect, strict: bool) -> list[ToolSpec]:
        tools = await self._list_tools(dialect)
        mode, shown = self._code_mode, set(tools)
        if mode:
            shown = mode.ordinary_tools
        elif self._search:
            shown = self._search.recently_found(self._conversation, self._search_tool)
        specs = []
        for name, tool in tools.items():
            if mode and name == RUN_SCRIPT:
                description = mode.script_description(self._search_tool)
                specs.append(ToolSpec(name, description, tool.input_schema, strict))
            elif name in shown or name == self._settings.tool_choice:
                specs.append(ToolSpec(name, tool.description, tool.input_schema, strict))
        if self._call_tool:
            about = code_mode.CALL_TOOL_DESCRIPTION, code_mode.CALL_TOOL_SCHEMA
            specs.append(ToolSpec(self._call_tool, *about))
        return specs + [
            ToolSpec(name, tool.description, tool.schema)
            for name, tool in self._local_tools.items()
            if name != self._read_tool or self._conversation.truncated
        ]

    def warm(self, name: str) -> None:
        """Asks the runtime to prepare a sandbox while the model is still writing the arguments."""
        tool = self._runtime_tools.get(name)
        needs_sandbox = tool and not self._workspaces_of(tool).is_open(tool)
        if needs_sandbox and name not in self._warming:
            self._warming[name] = asyncio.create_task(self._warm(name))

    async def _warm(self, name: str) -> None:
        # This is only a hint. The call itself will report any error.
        with suppress(RpcError):
            await self._client.warm(name)
        del self._warming[name]

    def close(self) -> None:
        for task in self._warming.values():
            task.cancel()

    async def prepare(self, calls: Sequence[ToolCall], dialect: Dialect) -> None:
        """Sets each call's dialect and workspace, so that they are stored before it is sent."""
        for call in calls:
            call.dialect = dialect.value
            if (tool := self._runtime_tools.get(self._unwrapped(call).name)) and not call.problem:
                workspaces = self._workspaces_of(tool)
                try:
                    call.workspace_id = await workspaces.id_for(tool)
                    if call.workspace_id and workspaces.key_of(tool) == MAIN:
                        await self.made_files.watch(call.workspace_id)
                except RpcError as error:
                    call.problem = f"No workspace could be opened, so nothing ran: {error}"

    def _unwrapped(self, call: ToolCall) -> ToolCall:
        """The call that `call_tool` stands for. The history keeps what the model wrote."""
        if (
            not self._code_mode
            or not self._call_tool
            or call.name != self._call_tool
            or call.problem
        ):
            return call
        try:
            name, arguments = self._code_mode.direct_call(call.arguments)
        except ValueError as error:
            return replace(call, problem=str(error))
        return replace(call, name=name, arguments=arguments, dialect=Dialect.PLAIN.value)

    def _workspaces_of(self, tool: Tool) -> Workspaces:
        return self._lent if self._lent and self._lent.key_of(tool) == MAIN else self.workspaces

    def workspaces_with_files(self) -> Workspaces | None:
        """This run's workspaces or its delegator's, whichever hold files of the user's."""
        return self.workspaces if self._conversation.file_names else self._lent

    async def run_open_calls(self, context_tokens: int) -> list[PendingApproval]:
        """Runs the open calls. Returns those that wait for a person, which stay open."""
        calls = [self._unwrapped(call) for call in self._conversation.open_calls]
        # Even at a token a character, one turn's results take at most a quarter of the window.
        share = max(_MIN_RESULT_CHARS, context_tokens // 4 // len(calls))
        self._result_chars = min(self._settings.max_result_chars, share)
        self._waiting = {}
        # Calls in a workspace build on each other, so they keep the model's order.
        ordered = [call for call in calls if call.workspace_id or not self._settings.parallel_calls]
        if len(calls) == 1:
            await self._run_call(calls[0])
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._run_in_order(ordered))
                    for call in calls:
                        if call not in ordered:
                            group.create_task(self._run_call(call))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [pending for call in calls for pending in self._waiting.get(call.id, ())]

    async def _run_in_order(self, calls: Sequence[ToolCall]) -> None:
        """A call that waits for approval holds back those after it."""
        for call in calls:
            await self._run_call(call)
            if call.id in self._waiting:
                return

    async def _run_call(self, call: ToolCall) -> None:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.provider_id,
        }
        with spans.operation("execute_tool", call.name, attributes) as span:
            self._emit(ToolStarted(self._settings.name, call.id, call.name, call.arguments))
            result, ran = await self._dispatch(call)
            if isinstance(result, list):
                self._waiting[call.id] = result
                return
            self._record(call, result, ran)
            if result.failed:
                spans.mark_failed(span, result.outcome)

    async def _dispatch(self, call: ToolCall) -> tuple[ResultOrPending, Call | None]:
        """Runs one call. The second value is the runtime's answer, if there was one."""

        def failed(outcome: str, message: object) -> tuple[ToolResult, None]:
            text = truncate_text(str(message), self._result_chars)
            return error_result(call, outcome, text), None

        if call.name not in self:
            # The runtime may serve it to this caller, but this agent was not given it.
            hint = _suggest(call.name, [*self._runtime_tools, *self._local_tools])
            return failed("UNKNOWN_TOOL", f"No tool is named {call.name!r}.{hint}")
        if call.problem:
            return failed("NOT_RUN", call.problem)
        try:
            if call.name in self._local_tools:
                result = await self._local_tools[call.name].run(call, self._result_chars)
                if isinstance(result, ToolResult):
                    result = truncate_result(result, self._result_chars, self._read_tool)
                return result, None
            ran = await self._call_runtime(call)
            if call.name == RUN_SCRIPT and ran.outcome is Outcome.PENDING_APPROVAL:
                self._may_have_run.add(call.id)
                ran, pending = await scripts.follow(self._client, ran, call.arguments)
                if pending:
                    return pending, ran
        except ValueError as error:
            return failed("INVALID_ARGUMENTS", error)
        except RpcError as error:
            if call.id in self._may_have_run:
                # Told only of the last error, the model would do the work again.
                return failed("UNKNOWN", f"{_OUTCOME_UNKNOWN} ({error})")
            return failed(error.code.name, error)
        if ran.workspace_ended:
            self._workspaces_of(self._runtime_tools[call.name]).forget(call.workspace_id)
        if ran.outcome is Outcome.PENDING_APPROVAL:
            return [PendingApproval(ran.call_id, call.name, call.arguments, ran.error or "")], ran
        return self._to_tool_result(call, ran), ran

    async def _call_runtime(self, call: ToolCall) -> Call:
        retries = 0
        # The runtime knows the caller's rights, but not that this agent was given fewer tools.
        script_tools = self._settings.tool_names if call.name == RUN_SCRIPT else None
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
                    script_tools=script_tools,
                )
            except RpcError as error:
                if error.code in IN_DOUBT:
                    self._may_have_run.add(call.id)
                # The request id makes a repeat safe even if the first attempt ran.
                if (delay := retry_delay(error, retries)) is None:
                    raise
            await asyncio.sleep(delay)
            retries += 1

    def _to_tool_result(self, call: ToolCall, ran: Call) -> ToolResult:
        tool = self._runtime_tools.get(ran.tool)
        if tool and ran.sandbox_id and not call.workspace_id and self._is_in_main_workspace(tool):
            ran = dataclasses.replace(ran, notes=[*ran.notes, RAN_WITHOUT_WORKSPACE])
        return to_tool_result(call.id, ran, tool, self._result_chars, self._read_tool)

    def _record(self, call: ToolCall, result: ToolResult, ran: Call | None) -> None:
        self._conversation.add(result)
        if ran:
            self.made_files.add(ran, call.workspace_id)
        agent = self._settings.name
        self._emit(ToolFinished(agent, call.id, call.name, result.outcome, result.text, ran))

    async def cancel_open_calls(self, why: str) -> None:
        """Cancels them and gives each a result, as providers refuse a history that lacks one."""
        calls = self._conversation.open_calls
        ended: dict[str, Call | None] = {}

        async def cancel(call: ToolCall) -> None:
            try:
                if call.name not in self._local_tools:
                    ended[call.id] = await self._client.cancel_call(request_id=call.request_id)
                    return
                for pending in self._waiting.get(call.id, ()):
                    await self._client.cancel_call(pending.script_call_id or pending.call_id)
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
                    self._record(call, error_result(call, "UNKNOWN", _NOT_CANCELLED), None)
                elif ran and ran.outcome not in (Outcome.CANCELLED, Outcome.RUNNING):
                    self._record(call, self._to_tool_result(call, ran), ran)
                else:
                    self._record(call, error_result(call, "CANCELLED", why), ran)


def _can_use(settings: AgentSettings, name: str) -> bool:
    """Whether the agent or one of its delegates is given this tool."""
    own = settings.tool_names is None or name in settings.tool_names
    return own or any(_can_use(delegate, name) for delegate in settings.delegates)


def _suggest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=5, cutoff=0)
    return f" The nearest are: {', '.join(close)}." if close else ""
