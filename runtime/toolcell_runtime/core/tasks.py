"""Keeps background tasks alive, since the event loop holds only weak references to them."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")


class TaskSet(set[asyncio.Task[Any]]):
    """The tasks that one owner has started and that have not ended."""

    def start(
        self, work: Coroutine[Any, Any, _T], context: Context | None = None
    ) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, context=context)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def cancel(self) -> None:
        """Cancel them all, and wait until they have ended."""
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)
