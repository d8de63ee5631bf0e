"""Decides how many warm sandboxes each tool should have. Pure: counts in, targets out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MIN_WARM_PRIORITY = math.inf
HINT_PRIORITY = 1e6
# A new sandbox must have over this many times the priority of those it evicts, added together.
# Without a margin, two tools in similar use would evict each other's sandboxes forever.
EVICTION_MARGIN = 2


class ToolCounts(NamedTuple):
    current: int
    """Its sandboxes that are ready or starting, less those that calls are waiting for."""
    ready: int
    """Only these can be evicted."""
    min_warm: int
    bytes_each: int
    priorities: Sequence[float]
    """Of its first sandbox, its second and so on, never rising. Those past `current` are wanted."""


def warm_targets(tools: Sequence[ToolCounts], cap: int, memory: float, starts: int) -> list[int]:
    """Each tool's new count, after at most `starts` starts, made in order of priority.

    The tools share `cap` sandboxes and, beyond their `min_warm`, `memory` bytes. A sandbox is
    evicted only to keep those limits, or to make room for one that beats the eviction margin.
    """
    targets = [tool.current for tool in tools]
    # Each ready sandbox as (priority, index of its tool), with the first to be evicted first.
    evictable = sorted(
        (priority, index)
        for index, tool in enumerate(tools)
        if tool.ready
        for priority in tool.priorities[tool.current - tool.ready : tool.current]
    )

    def evict(position: int) -> None:
        targets[evictable.pop(position)[1]] -= 1

    def bytes_held(index: int) -> int:
        return max(targets[index] - tools[index].min_warm, 0) * tools[index].bytes_each

    def free_bytes() -> float:
        return memory - sum(bytes_held(index) for index, count in enumerate(targets) if count)

    # The cap is passed when a call gives up on a sandbox that was started for it.
    while evictable and sum(targets) > cap:
        evict(0)
    # The memory is passed when a tool proves larger than its last sandbox was.
    while free_bytes() < 0 and any(held := [bytes_held(index) for _, index in evictable]):
        evict(held.index(max(held)))

    wanted = [
        (priority, index, count)
        for index, tool in enumerate(tools)
        for count, priority in enumerate(tool.priorities[tool.current :], tool.current)
    ]
    room, free = cap - sum(targets), free_bytes()
    for priority, index, count in sorted(wanted, key=lambda entry: -entry[0]):
        if not starts or (room <= 0 and (not evictable or priority <= evictable[0][0])):
            break
        lacking = 0 if priority == MIN_WARM_PRIORITY else tools[index].bytes_each - free
        # A hint gives one call a head start, which is no reason to evict for memory.
        if targets[index] != count or (lacking > 0 and priority >= HINT_PRIORITY):
            continue
        evictions, loss = 0, 0.0
        for lost, victim in evictable:
            if room + evictions > 0 and lacking <= 0:
                break
            evictions, loss = evictions + 1, loss + lost
            lacking -= tools[victim].bytes_each
        if room + evictions > 0 and lacking <= 0 and priority > EVICTION_MARGIN * loss:
            for _ in range(evictions):
                evict(0)
            targets[index] += 1
            starts, room, free = starts - 1, cap - sum(targets), free_bytes()
    return targets
