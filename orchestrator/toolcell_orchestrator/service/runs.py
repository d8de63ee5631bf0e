"""The RPCs of toolcell.v1.Agent. The runtime accepts a caller before anything else is looked at."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import grpc

from toolcell import AsyncClient, RpcError
from toolcell.telemetry import on_behalf_of
from toolcell.v1 import agent_pb2 as api
from toolcell_orchestrator.agent import AsyncAgent
from toolcell_orchestrator.service import replies
from toolcell_orchestrator.serving import Served, admit, continuing

# Past the agent's own time budget, only a caller that does not read can still hold a run's place.
_READING_SECONDS = 60

Context = Any  # grpc.aio.ServicerContext, whose stubs leave out much of it.


class Runs:
    def __init__(
        self, agents: Mapping[str, AsyncAgent], runtime: str, max_runs: int, own_user: bool
    ) -> None:
        self._agents = agents
        self._runtime = runtime
        self._max_runs = max_runs
        self._own_user = own_user
        self._running: list[str | None] = []
        """The token of each run under way."""
        self.idle = asyncio.Event()
        self.idle.set()

    async def ListAgents(
        self, request: api.ListAgentsRequest, context: Context
    ) -> api.ListAgentsResponse:
        listing = api.ListAgentsResponse()
        async with self._acting(context):
            for name, agent in sorted(self._agents.items()):
                listing.agents.add(name=name, description=agent.settings.description)
        return listing

    async def Run(self, request: api.RunRequest, context: Context) -> None:
        async with self._acting(context) as (served, client):
            agent, prompt = self._agent(request.agent).using(client), _prompt(request)
            conversation = request.conversation_id or None
            events = agent.stream(prompt, conversation=conversation, facts=dict(request.facts))
            seconds = agent.settings.max_seconds + _READING_SECONDS
            with self._place(served.token):
                try:
                    async with aclosing(events), asyncio.timeout(seconds):
                        async for event in events:
                            await context.write(replies.reply(event, agent.settings.name))
                except Exception as error:
                    raise replies.mid_run(error) from error

    @asynccontextmanager
    async def _acting(self, context: Context) -> AsyncIterator[tuple[Served, AsyncClient]]:
        metadata = dict(context.invocation_metadata())
        try:
            served = Served.named_in(metadata, own_user=self._own_user)
            async with served.client(self._runtime) as client:
                await admit(client)
                with continuing(metadata), on_behalf_of(served.token):
                    yield served, client
        except grpc.aio.BaseError:
            pass  # The caller has gone.
        except Exception as error:
            await replies.abort(context, error)

    def _agent(self, name: str) -> AsyncAgent:
        if not name and len(self._agents) == 1:
            [name] = self._agents
        if name in self._agents:
            return self._agents[name]
        known = ", ".join(sorted(self._agents))
        if not name:
            raise _malformed(f"Name an agent: one of {known}.")
        message = f"There is no agent {name[:100]!r}. The agents: {known}."
        raise RpcError(grpc.StatusCode.NOT_FOUND, message, "AGENT_NOT_FOUND")

    @contextmanager
    def _place(self, token: str | None) -> Iterator[None]:
        # Some places are kept for those with no run, so that one caller cannot shut out the rest.
        kept = self._max_runs // 8 if token in self._running else 0
        if len(self._running) >= self._max_runs - kept:
            message = f"The service has {len(self._running)} runs under way. Retry shortly."
            raise RpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "TOO_MANY_RUNS", 1.0)
        self._running.append(token)
        self.idle.clear()
        try:
            yield
        finally:
            self._running.remove(token)
            if not self._running:
                self.idle.set()


def _prompt(request: api.RunRequest) -> str | None:
    if request.resume:
        if not request.conversation_id or request.facts:
            raise _malformed("resume needs a conversation_id, and takes no facts.")
        return None
    if not request.prompt.strip():
        raise _malformed("Give a prompt, or resume with a conversation_id.")
    return request.prompt


def _malformed(message: str) -> RpcError:
    return RpcError(grpc.StatusCode.INVALID_ARGUMENT, message, "MALFORMED_REQUEST")
