"""Enforces a run's limits on turns, tokens and repetition."""

from collections.abc import Hashable, Iterable

from toolcell_orchestrator.core.events import StopReason
from toolcell_orchestrator.core.messages import Usage
from toolcell_orchestrator.core.settings import AgentSettings


class Budget:
    """What one run has used. A delegate's tokens also count against its parent's budget."""

    def __init__(self, settings: AgentSettings, parent: "Budget | None" = None) -> None:
        self._settings, self._parent = settings, parent
        self.usage = Usage()
        self.turns = 0
        self._seen: set[int] = set()
        self._stale_turns = 0

    def spend(self, usage: Usage) -> None:
        self.usage += usage
        if self._parent:
            self._parent.spend(usage)

    def record_steps(self, steps: Iterable[Hashable]) -> None:
        """Records a turn's calls with their results. A turn with no new pair made no progress.

        This catches a cycle of any length, but not polling whose results change.
        """
        known = len(self._seen)
        self._seen.update(map(hash, steps))
        self._stale_turns = 0 if len(self._seen) > known else self._stale_turns + 1

    def exhausted(self) -> tuple[StopReason, str] | None:
        if self._stale_turns >= self._settings.max_repeats:
            detail = f"The model did nothing new for {self._stale_turns} turns (max_repeats)."
            return StopReason.REPEATING, detail
        if self.turns >= self._settings.max_turns:
            return StopReason.TURN_BUDGET, f"The run took {self.turns} turns (max_turns)."
        return self._out_of_tokens()

    def _out_of_tokens(self) -> tuple[StopReason, str] | None:
        used, limit = self.usage.total_tokens, self._settings.max_tokens
        if limit and used >= limit:
            return StopReason.TOKEN_BUDGET, f"The run used {used} tokens of {limit} (max_tokens)."
        return self._parent._out_of_tokens() if self._parent else None
