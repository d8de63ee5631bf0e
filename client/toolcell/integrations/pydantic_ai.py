"""Toolcell's tools for Pydantic AI: `Agent(model, toolsets=[ToolcellToolset(client)])`."""

import asyncio
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import (
    AbstractToolset,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDefinition,
    ToolFailed,
    ToolReturn,
    ToolsetTool,
)
from typing_extensions import Unpack

from toolcell.client import Client
from toolcell.integrations.toolbox import Reply, Toolbox, ToolboxOptions, request_id_from

# The runtime validates the arguments, and its errors are written for the model.
_ANY_OBJECT = TypeAdapter(dict[str, Any]).validator


class ToolcellToolset(AbstractToolset[Any]):
    """The tools that `client` may call.

    A call that needs approval is deferred, and `results_for` fetches its result. With
    `pause=False`, the run waits for the decision instead.
    """

    def __init__(
        self,
        client: Client,
        *,
        pause: bool = True,
        id: str = "toolcell",
        **options: Unpack[ToolboxOptions],
    ) -> None:
        self._toolbox, self._pause, self._id = Toolbox(client, **options), pause, id
        # Calls in a workspace build on each other, so they keep the model's order.
        self._sequential = bool(options.get("workspace"))

    @property
    def id(self) -> str:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=name,
                    description=tool.description,
                    parameters_json_schema=tool.input_schema,
                    strict=False,
                    sequential=self._sequential,
                ),
                max_retries=ctx.max_retries,
                args_validator=_ANY_OBJECT,
            )
            for name, tool in self._toolbox.tools.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> ToolReturn:
        step = (ctx.run_id, ctx.run_step, ctx.tool_call_id)
        reply = await self._toolbox.arun(
            name,
            tool_args,
            wait=not self._pause,
            request_id=request_id_from(*step, name, tool_args) if all(step) else None,
            model_call_id=ctx.tool_call_id,
            conversation_id=ctx.conversation_id,
        )
        if reply.pending:
            # Not ApprovalRequired: the decision is an approver's, and not the application's.
            raise CallDeferred(metadata={"toolcell": {**reply.metadata, "toolset": self.id}})
        if isinstance(result := _to_result(reply), ToolFailed):
            raise result
        return result

    async def results_for(self, requests: DeferredToolRequests) -> DeferredToolResults:
        """Waits until this toolset's deferred calls have ended. Others' requests are left out."""
        call_ids = {
            model_call_id: pending["call_id"]
            for model_call_id, metadata in requests.metadata.items()
            if (pending := metadata.get("toolcell")) and pending["toolset"] == self.id
        }
        replies = await asyncio.gather(*map(self._toolbox.outcome_of, call_ids.values()))
        return DeferredToolResults(calls=dict(zip(call_ids, map(_to_result, replies), strict=True)))


def _to_result(reply: Reply) -> ToolReturn | ToolFailed:
    if reply.failed:
        return ToolFailed(reply.text)
    return ToolReturn(reply.text, metadata={"toolcell": reply.metadata})
