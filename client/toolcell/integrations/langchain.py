"""Toolcell's tools for LangChain and LangGraph: `create_agent(model, toolcell_tools(client))`."""

from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import Field
from typing_extensions import Unpack

from toolcell.client import Client
from toolcell.integrations.toolbox import Reply, Toolbox, ToolboxOptions, request_id_from
from toolcell.requests import CallOptions


def toolcell_tools(
    client: Client, *, pause: bool = True, **options: Unpack[ToolboxOptions]
) -> list[BaseTool]:
    """The tools that `client` may call.

    A call that needs approval interrupts the graph. Resuming it, with any value, waits for the
    approver's decision. With `pause=False`, or outside a graph, the tool waits at once.
    """
    toolbox = Toolbox(client, **options)
    return [
        _ToolcellTool(
            name=name,
            description=tool.description,
            args_schema=tool.input_schema,
            toolbox=toolbox,
            pause=pause,
        )
        for name, tool in toolbox.tools.items()
    ]


class _ToolcellTool(BaseTool):
    """One tool. LangGraph runs it again on resuming, and its request id then finds the call."""

    toolbox: Toolbox = Field(exclude=True, repr=False)
    pause: bool

    def _to_args_and_kwargs(
        self, tool_input: Any, tool_call_id: str | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # As keywords, a tool's argument named `config` or `run_manager` would be overwritten.
        return (tool_input, tool_call_id), {}

    def _run(self, arguments: Any, tool_call_id: str | None, config: RunnableConfig) -> Any:
        wait, options = self._plan(arguments, tool_call_id, config)
        reply = self.toolbox.run(self.name, arguments, wait=wait, **options)
        if reply.pending:
            _interrupt(reply)
            reply = self.toolbox.run(self.name, arguments, **options)
        return self._to_message(reply, tool_call_id)

    async def _arun(self, arguments: Any, tool_call_id: str | None, config: RunnableConfig) -> Any:
        wait, options = self._plan(arguments, tool_call_id, config)
        reply = await self.toolbox.arun(self.name, arguments, wait=wait, **options)
        if reply.pending:
            _interrupt(reply)
            reply = await self.toolbox.arun(self.name, arguments, **options)
        return self._to_message(reply, tool_call_id)

    def _plan(
        self, arguments: Any, tool_call_id: str | None, config: RunnableConfig
    ) -> tuple[bool, CallOptions]:
        """Whether to wait through approval, and the call's options."""
        settings = config.get("configurable", {})
        thread = str(settings.get("thread_id", ""))
        options = CallOptions(model_call_id=tool_call_id, conversation_id=thread)
        # It names one run of one node, and stays the same when that is retried or resumed.
        task = settings.get("checkpoint_ns")
        if not (task and tool_call_id):
            return True, options
        options["request_id"] = request_id_from(task, tool_call_id, self.name, arguments)
        # A graph that has no thread cannot be resumed.
        return not (self.pause and thread), options

    def _to_message(self, reply: Reply, tool_call_id: str | None) -> ToolMessage | str:
        if tool_call_id is None:
            return reply.text
        return ToolMessage(
            reply.text,
            name=self.name,
            tool_call_id=tool_call_id,
            status="error" if reply.failed else "success",
            artifact={"toolcell": reply.metadata},
        )


def _interrupt(reply: Reply) -> None:
    """Pauses the graph. When the graph is resumed, this returns instead."""
    from langgraph.types import interrupt  # An application without graphs may not have it.

    interrupt({"toolcell": reply.metadata})
