"""AsyncAgent, the asyncio interface to the agent loop."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, Self, TypedDict, Unpack

import httpx2

from toolcell import AsyncClient
from toolcell.local_files import GivenFiles, LocalFiles
from toolcell_orchestrator.agent.loop import AgentModels, AgentRun
from toolcell_orchestrator.context.conversation import Conversation, MultiTurn, Workspace
from toolcell_orchestrator.core.errors import ConversationError
from toolcell_orchestrator.core.events import Event, RunResult
from toolcell_orchestrator.core.messages import T, fix_surrogates
from toolcell_orchestrator.core.settings import (
    AgentSettings,
    agent_settings,
    named_settings,
    with_overrides,
)
from toolcell_orchestrator.tools.local import check_facts


class RunOptions(TypedDict, total=False):
    conversation: Conversation | str | None
    """What the run continues. An id names a stored conversation, and starts it if it is new."""
    facts: Mapping[str, str] | None
    """Kept word for word however long the conversation grows. An empty value forgets one."""
    files: GivenFiles | None
    """For the workspace: paths of files and folders, or a mapping from names to bytes or Paths."""


class AsyncAgent:
    """A model with the runtime's tools. Any number of runs can share one, at the same time.

    `model` is "openai:NAME", "openai-chat:NAME" or "anthropic:NAME" (default TOOLCELL_MODEL), and
    the other keywords are the fields of AgentSettings. The agent has the rights of `client`
    (default: the local runtime), and closes only what it opened itself.
    """

    def __init__(
        self,
        model: str | AgentSettings | None = None,
        *,
        client: AsyncClient | None = None,
        http_client: httpx2.AsyncClient | None = None,
        **settings: Any,
    ) -> None:
        base = dict(model) if isinstance(model, AgentSettings) else {"model": model}
        self.settings = agent_settings(with_overrides(base, settings))
        self._models = AgentModels(self.settings, http_client)
        self._client = client
        self._owns_client, self._owns_models = client is None, True

    @classmethod
    def named(cls, name: str, *, client: AsyncClient | None = None, **overrides: Any) -> Self:
        """The agent under [agents.NAME] in toolcell.toml."""
        return cls(named_settings(name, **overrides), client=client)

    def using(self, client: AsyncClient) -> Self:
        """This agent with another caller's rights. It shares the connections to the models."""
        other = copy.copy(self)
        other._client, other._owns_client, other._owns_models = client, False, False
        return other

    @property
    def client(self) -> AsyncClient:
        # Made on first use, because a channel belongs to the loop that is running.
        self._client = self._client or AsyncClient()
        return self._client

    async def conversation(self, conversation_id: str) -> Conversation:
        """Loads a stored conversation once, so that each run given it need not load it again."""
        return await Conversation.load(self.client, conversation_id)

    async def run(
        self, prompt: str, *, output: type[T] | None = None, **options: Unpack[RunOptions]
    ) -> RunResult[T]:
        """Answers the prompt. Check `completed`: a budget or an approval can end a run first."""
        return await self._run(prompt, output, lambda event: None, **options)

    async def resume(
        self, conversation: Conversation | str, *, output: type[T] | None = None
    ) -> RunResult[T]:
        """Goes on with a run that paused, ran out of budget or was killed. No call runs twice."""
        return await self._run(None, output, lambda event: None, conversation=conversation)

    async def stream(
        self, prompt: str | None, *, output: type[Any] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event]:
        """`run` as events, the last of which is the RunResult. With no prompt it is `resume`.

        Closing the generator cancels the run and its calls.
        """
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self._run(prompt, output, events.put_nowait, **options))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            yield task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _run(
        self,
        prompt: str | None,
        output: type[T] | None,
        emit: Callable[[Event], None],
        *,
        conversation: Conversation | str | None = None,
        facts: Mapping[str, str] | None = None,
        files: GivenFiles | None = None,
    ) -> RunResult[T]:
        if prompt is not None and not prompt.strip():
            raise ConversationError("The prompt is empty.")
        if prompt is None and (files or facts):
            raise ConversationError("Files and facts can only be given with a prompt.")
        try:
            given = await asyncio.to_thread(LocalFiles.find, files) if files else None
        except (OSError, ValueError) as error:
            raise ConversationError(f"The files could not be given to the agent. {error}") from None
        multi_turn = conversation is not None and prompt is not None
        if isinstance(conversation, str):
            conversation = await self.conversation(conversation)
        conversation = conversation or Conversation()
        if prompt is None and not conversation.messages:
            raise ConversationError(f"There is no conversation {conversation.id!r} to resume.")
        if conversation.running:
            raise ConversationError("A conversation takes one run at a time.")
        facts = fix_surrogates({str(key): str(value) for key, value in (facts or {}).items()})
        try:
            check_facts(
                {**conversation.facts, **facts} if facts else {}, self.settings.context_tokens
            )
        except ValueError as error:
            raise ConversationError(str(error)) from None

        if multi_turn and not conversation.multi_turn:
            conversation.add(MultiTurn())
        run = AgentRun(self._models, self.client, conversation, emit, output=output, files=given)
        conversation.running = True
        try:
            return await run.execute(fix_surrogates(prompt), facts)
        finally:
            conversation.running = False

    async def close_workspace(self, conversation: Conversation) -> None:
        """Destroys the conversation's workspaces now, with their files."""
        for key, workspace_id in list(conversation.workspace_ids.items()):
            await self.client.close_workspace(workspace_id)
            conversation.add(Workspace("", key))
            await conversation.save(self.client)

    async def close(self) -> None:
        if self._owns_models:
            await self._models.close()
        if self._owns_client and self._client:
            await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
