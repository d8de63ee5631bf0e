"""A queue in which callers take turns, so that one caller's burst does not delay another's call."""

from collections import deque
from typing import Generic, TypeVar

_T = TypeVar("_T")


class RoundRobin(Generic[_T]):
    """Gives each caller's oldest item in turn."""

    def __init__(self) -> None:
        self._by_caller: dict[str, deque[_T]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, caller: str, item: _T) -> None:
        self._by_caller.setdefault(caller, deque()).append(item)
        self._length += 1

    def pop(self) -> _T:
        caller = next(iter(self._by_caller))
        items = self._by_caller.pop(caller)
        if len(items) > 1:
            self._by_caller[caller] = items
        self._length -= 1
        return items.popleft()

    def remove(self, caller: str, item: _T) -> None:
        self._by_caller[caller].remove(item)
        if not self._by_caller[caller]:
            del self._by_caller[caller]
        self._length -= 1
