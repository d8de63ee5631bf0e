"""A limit on the bytes that all callers together make a runtime hold."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from toolcell_runtime.core.errors import overloaded


class Budget:
    """One caller can take half of it. `reason` and `message` are those of a refusal."""

    def __init__(self, max_bytes: int, reason: str, message: str) -> None:
        self._max_bytes = max_bytes
        self._refusal = reason, message
        self._held: Counter[str] = Counter()

    @contextmanager
    def reserving(self, caller: str) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts bytes as held until the block ends, or refuses them."""
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            if max(self._held.total() + size, 2 * (self._held[caller] + size)) > self._max_bytes:
                raise overloaded(*self._refusal)
            self.count(caller, size)
            taken += size

        try:
            yield take
        finally:
            self.count(caller, -taken)

    def count(self, caller: str, size: int) -> None:
        """Counts bytes that cannot be refused. A negative size gives them back."""
        self._held[caller] += size
