"""Toolcell's tools for the OpenAI Agents SDK: `Agent(name, tools=ToolcellTools(client))`.

The SDK can pause only before a tool runs. So for a tool that may need approval, the runtime is
asked first whether this call does. Only such a call is sent early, since it cannot run by itself.
Every other call is sent after the SDK's guardrails and hooks, like any tool's.
"""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from agents import FunctionTool, RunContextWrapper, RunState, ToolApprovalItem
from agents.tool_context import ToolContext
from typing_extensions import Unpack

from toolcell.client import Client
from toolcell.errors import RpcError
from toolcell.integrations._job import in_thread, with_retries
from toolcell.integrations.toolbox import Toolbox, ToolboxOptions, request_id_from
from toolcell.results import Call, Outcome, Tool
from toolcell.v1.runtime_pb2 import NeedsApprovalRequest
from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub

_RANDOM_PART = re.compile(r"[A-Za-z0-9]{12}")


class ToolcellTools(list[FunctionTool]):
    """The tools that `client` may call, as a list of the SDK's function tools.

    A call that needs approval interrupts the run. Approving that interruption does not approve
    the call: the resumed run waits for the approver's decision. With `pause=False`, it waits at
    once.
    """

    def __init__(
        self, client: Client, *, pause: bool = True, **options: Unpack[ToolboxOptions]
    ) -> None:
        self._toolbox = Toolbox(client, **options)
        self._runtime = client.service(ToolRuntimeStub)
        super().__init__(self._function_tool(tool, pause) for tool in self._toolbox.tools.values())

    async def call_for(self, item: ToolApprovalItem) -> Call | None:
        """The call that an interruption stands for. None if Toolcell has nothing to approve."""
        return await self._request_approval(item.name or "", item.arguments or "", item.call_id)

    async def reject(self, state: RunState[Any, Any], item: ToolApprovalItem) -> None:
        """Withdraws the call. If it has already run, the model is told its result instead."""
        call = None
        if request_id := _request_id(item.name or "", item.arguments or "", item.call_id or ""):
            try:
                cancel = partial(self._toolbox.client.cancel_call, request_id=request_id)
                call = await in_thread(partial(with_retries, cancel))
            except RpcError as error:
                if error.code is not grpc.StatusCode.NOT_FOUND:
                    raise
        if call and call.outcome is not Outcome.CANCELLED:
            state.approve(item)
        else:
            state.reject(item)

    def _function_tool(self, tool: Tool, pause: bool) -> FunctionTool:
        async def invoke(context: ToolContext[Any], arguments: str) -> str:
            call_id = context.tool_call_id
            resumed = context.is_tool_approved(tool.name, call_id)
            reply = await self._toolbox.arun(
                tool.name,
                arguments,
                request_id=_request_id(tool.name, arguments, call_id) if resumed else None,
                model_call_id=call_id,
            )
            return reply.text

        async def needs_approval(_: RunContextWrapper[Any], values: Any, call_id: str) -> bool:
            # Input guardrails run after the pause, by when an approver could have run the call.
            if function_tool.tool_input_guardrails:
                return False
            return await self._request_approval(tool.name, json.dumps(values), call_id) is not None

        function_tool: FunctionTool = FunctionTool(
            name=tool.name,
            description=tool.description,
            params_json_schema=tool.input_schema,
            on_invoke_tool=invoke,
            strict_json_schema=False,
            needs_approval=needs_approval if pause and tool.may_need_approval else False,
        )
        return function_tool

    async def _request_approval(
        self, name: str, arguments: str, call_id: str | None
    ) -> Call | None:
        """Sends the call if it needs approval, or finds it if it was sent before."""
        request_id = _request_id(name, arguments, call_id or "")
        if name not in self._toolbox.tools or not request_id:
            return None
        question = NeedsApprovalRequest(
            tool=name, arguments_json=arguments, dialect=self._toolbox.dialect.to_proto()
        )
        ask = partial(with_retries, partial(self._runtime.NeedsApproval, question))
        if not (await in_thread(ask)).needs_approval:
            return None
        reply = await self._toolbox.arun(
            name, arguments, wait=False, request_id=request_id, model_call_id=call_id
        )
        return reply.call


def _request_id(name: str, arguments: str, call_id: str) -> str | None:
    """The id by which a resumed run finds its call, from the id that the model gave it.

    Some model servers number their calls, as in "call_0". Such an id would find the call of
    another run, so there is none for it, and the run waits for approval without pausing.
    """
    if not _RANDOM_PART.search(call_id.replace(name, "")):
        return None
    with suppress(ValueError):
        arguments = json.loads(arguments)
    return request_id_from(call_id, name, arguments)
