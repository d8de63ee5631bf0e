"""Agent, the blocking interface. It runs AsyncAgent on its own thread, so it works in notebooks."""

import asyncio
import threading
from collections.abc import Awaitable, Generator
from typing import Any, Self, Unpack

from toolcell import AsyncClient
from toolcell.endpoint import Credentials
from toolcell_orchestrator.agent.async_agent import AsyncAgent, RunOptions
from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core.events import Event, RunResult
from toolcell_orchestrator.core.messages import T
from toolcell_orchestrator.core.settings import AgentSettings, named_settings

_CLEANUP_SECONDS = 15


def _take_credentials(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: keywords.pop(key) for key in Credentials.__annotations__.keys() & keywords}


class Agent:
    """A blocking AsyncAgent. In place of `client`, it takes the keywords of toolcell.Client."""

    def __init__(
        self,
        model: str | AgentSettings | None = None,
        *,
        address: str | None = None,
        **settings: Any,
    ) -> None:
        if "client" in settings:
            raise TypeError("Agent makes its own client: give it address= and token= instead.")
        credentials = _take_credentials(settings)
        self._owner = AsyncAgent(model, **settings)
        self.settings = self._owner.settings
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def connect() -> AsyncAgent:
            return self._owner.using(AsyncClient(address, **credentials))

        try:
            self._agent = self._wait(connect())
        except BaseException:
            self._stop()
            raise

    @classmethod
    def named(cls, name: str, *, address: str | None = None, **overrides: Any) -> Self:
        """The agent under [agents.NAME] in toolcell.toml."""
        credentials = _take_credentials(overrides)
        return cls(named_settings(name, **overrides), address=address, **credentials)

    def conversation(self, conversation_id: str) -> Conversation:
        return self._wait(self._agent.conversation(conversation_id))

    def run(
        self, prompt: str, *, output: type[T] | None = None, **options: Unpack[RunOptions]
    ) -> RunResult[T]:
        return self._wait(self._agent.run(prompt, output=output, **options))

    def resume(
        self, conversation: Conversation | str, *, output: type[T] | None = None
    ) -> RunResult[T]:
        return self._wait(self._agent.resume(conversation, output=output))

    def stream(
        self, prompt: str | None, *, output: type[Any] | None = None, **options: Unpack[RunOptions]
    ) -> Generator[Event]:
        events = self._agent.stream(prompt, output=output, **options)
        try:
            while event := self._wait(anext(events, None)):
                yield event
        finally:
            if not self._loop.is_closed():
                self._wait(events.aclose())

    def close_workspace(self, conversation: Conversation) -> None:
        self._wait(self._agent.close_workspace(conversation))

    def _wait(self, work: Awaitable[T]) -> T:
        ended = threading.Event()

        async def watched() -> T:
            try:
                return await work
            finally:
                ended.set()

        future = asyncio.run_coroutine_threadsafe(watched(), self._loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            # The run needs a moment to cancel its calls and store its history.
            future.cancel()
            ended.wait(_CLEANUP_SECONDS)
            raise

    def close(self) -> None:
        if not self._loop.is_closed():
            # A stream that was left unfinished cancels its calls while it still has a client.
            self._wait(self._loop.shutdown_asyncgens())
            self._wait(self._agent.client.close())
            self._stop()

    def _stop(self) -> None:
        self._wait(self._owner.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
