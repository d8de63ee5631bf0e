"""Implements the RPCs of toolcell.v1.Agent."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import grpc

from toolcell import AsyncClient, RpcError
from toolcell.local_files import LocalFiles
from toolcell.requests import Executable
from toolcell.telemetry import on_behalf_of
from toolcell.v1 import agent_pb2 as api
from toolcell_orchestrator.agent.async_agent import AsyncAgent
from toolcell_orchestrator.servers.agent_service import responses
from toolcell_orchestrator.servers.auth import Caller, check_access, continue_trace, malformed

# How long after the agent's time budget a caller may take to read the remaining responses.
_READING_SECONDS = 60

Context = Any  # grpc.aio.ServicerContext, whose stubs leave out much of it.


class AgentServicer:
    """Runs agents for callers, at most `max_runs` at once. The runtime checks each token first."""

    def __init__(
        self, agents: Mapping[str, AsyncAgent], runtime: str, max_runs: int, allow_local: bool
    ) -> None:
        self._agents = agents
        self._runtime = runtime
        self._max_runs = max_runs
        self._allow_local = allow_local
        self._running: list[str | None] = []
        """The `Caller.holder` of each run under way."""
        self.idle = asyncio.Event()
        self.idle.set()

    async def ListAgents(
        self, request: api.ListAgentsRequest, context: Context
    ) -> api.ListAgentsResponse:
        listing = api.ListAgentsResponse()
        async with self._as_caller(context):
            for name, agent in sorted(self._agents.items()):
                listing.agents.add(name=name, description=agent.settings.description)
        return listing

    async def Run(self, request: api.RunRequest, context: Context) -> None:
        async with self._as_caller(context) as (caller, client):
            agent, prompt = self._agent(request.agent).using(client), _prompt(request)
            conversation = request.conversation_id or None
            events = agent.stream(
                prompt, conversation=conversation, facts=dict(request.facts), files=_files(request)
            )
            seconds = agent.settings.max_seconds + _READING_SECONDS
            with self._run_slot(caller.holder):
                try:
                    async with aclosing(events), asyncio.timeout(seconds):
                        async for event in events:
                            for response in responses.to_responses(event, agent.settings.name):
                                await context.write(response)
                except Exception as error:
                    raise responses.to_rpc_error(error) from error

    @asynccontextmanager
    async def _as_caller(self, context: Context) -> AsyncIterator[tuple[Caller, AsyncClient]]:
        metadata = dict(context.invocation_metadata())
        try:
            caller = Caller.from_headers(metadata, allow_local=self._allow_local)
            async with caller.client(self._runtime) as client:
                await check_access(client)
                with continue_trace(metadata), on_behalf_of(caller.token, caller.end_user):
                    yield caller, client
        except grpc.aio.BaseError:
            pass  # The caller has gone.
        except Exception as error:
            await responses.abort(context, error)

    def _agent(self, name: str) -> AsyncAgent:
        if not name and len(self._agents) == 1:
            [name] = self._agents
        if name in self._agents:
            return self._agents[name]
        known = ", ".join(sorted(self._agents))
        if not name:
            raise malformed(f"Name an agent: one of {known}.")
        message = f"There is no agent {name[:100]!r}. The agents: {known}."
        raise RpcError(grpc.StatusCode.NOT_FOUND, message, "AGENT_NOT_FOUND")

    @contextmanager
    def _run_slot(self, holder: str | None) -> Iterator[None]:
        # Some slots are reserved for callers with no run, so that one caller cannot take them all.
        reserved = self._max_runs // 8 if holder in self._running else 0
        if len(self._running) >= self._max_runs - reserved:
            message = f"The service has {len(self._running)} runs under way. Retry shortly."
            raise RpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "TOO_MANY_RUNS", 1.0)
        self._running.append(holder)
        self.idle.clear()
        try:
            yield
        finally:
            self._running.remove(holder)
            if not self._running:
                self.idle.set()


def _files(request: api.RunRequest) -> dict[str, bytes]:
    files = {f.path: Executable(f.content) if f.executable else f.content for f in request.files}
    if len(files) < len(request.files):
        raise malformed("Two of the files have the same path.")
    try:
        LocalFiles.find(files)
    except ValueError as error:
        raise malformed(str(error)[:1000]) from None
    return files


def _prompt(request: api.RunRequest) -> str | None:
    if request.resume:
        if not request.conversation_id or request.facts or request.files:
            raise malformed("resume needs a conversation_id, and takes no facts or files.")
        return None
    if not request.prompt.strip():
        raise malformed("Give a prompt, or resume with a conversation_id.")
    return request.prompt
