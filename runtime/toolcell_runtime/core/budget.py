"""A limit on the bytes that all callers together make a runtime hold."""

from collections import Counter

from toolcell_runtime.core.errors import overloaded


class Budget:
    """One caller can take half of it. `reason` and `message` are those of a refusal.

    A reservation is neither counted nor refused until it is larger than `uncounted`.
    """

    def __init__(self, max_bytes: int, reason: str, message: str, uncounted: int = 0) -> None:
        self.uncounted = uncounted
        self._max_bytes = max_bytes
        self._refusal = reason, message
        self._held: Counter[str] = Counter()

    def reserving(self, caller: str) -> "Reservation":
        return Reservation(self, caller)

    def require_room(self, caller: str, size: int) -> None:
        if max(self._held.total() + size, 2 * (self._held[caller] + size)) > self._max_bytes:
            raise overloaded(*self._refusal)

    def count(self, caller: str, size: int) -> None:
        """Counts bytes that cannot be refused. A negative size gives them back."""
        self._held[caller] += size
        if not self._held[caller]:
            del self._held[caller]


class Reservation:
    """A context manager. Calling it counts more bytes as held until it ends, or refuses them."""

    def __init__(self, budget: Budget, caller: str) -> None:
        self._budget = budget
        self._caller = caller
        self._size = self._counted = 0

    def __call__(self, size: int) -> None:
        if self._size + size > self._budget.uncounted:
            more = self._size + size - self._counted
            self._budget.require_room(self._caller, more)
            self._budget.count(self._caller, more)
            self._counted += more
        self._size += size

    def release(self) -> None:
        if self._counted:
            self._budget.count(self._caller, -self._counted)
        self._size = self._counted = 0

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
