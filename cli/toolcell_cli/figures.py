"""Puts a tool's statistics into words, for the terminal and the console alike."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from toolcell.v1.statistics_pb2 import ConfigurationChange, Slowdown, ToolStatistics
from toolcell_cli import waterfall

UNKNOWN_TOOLS = "(unknown tools)"

_NANOS = 10**9
# A change counts as a slowdown's neighbour from this long before its start to as long after.
_NEAR = 2 * 3600 * _NANOS
_MIN_FAILURES = 10
_FAILING_SHARE = 0.25


class Change(NamedTuple):
    time_unix_nano: int
    text: str


class Outage(NamedTuple):
    """A time in which many of a tool's calls failed."""

    since: int
    until: int
    calls: int
    failed: int

    def describe(self, when: Callable[[int], str]) -> str:
        """The rest of a sentence that begins with the tool's name."""
        return (
            f"failed {self.failed:,} of {self.calls:,} calls "
            f"from {when(self.since)} to {when(self.until)}."
        )


def outage(tool: ToolStatistics, step_seconds: int) -> Outage | None:
    """The worst run of intervals in which over a quarter of the calls failed, if enough did."""

    def excess(run: Outage) -> float:
        return run.failed - run.calls * _FAILING_SHARE

    worst = run = Outage(0, 0, 0, 0)
    for each in tool.intervals:
        if excess(run) <= 0:
            run = Outage(each.start_unix_nano, 0, 0, 0)
        end = each.start_unix_nano + step_seconds * _NANOS
        run = Outage(run.since, end, run.calls + each.calls, run.failed + each.failed)
        worst = max(worst, run, key=excess)
    return worst if worst.failed >= _MIN_FAILURES else None


def trend_top(tool: ToolStatistics) -> float:
    """The top of a small chart of the 95th percentile. A steady tool's line lies low in it."""
    usual = tool.slowdown.before if tool.HasField("slowdown") else tool.period
    return max([4 * usual.p95_seconds, *(each.p95_seconds for each in tool.intervals)])


def seconds(value: float) -> str:
    return waterfall.duration(round(value * _NANOS)) if value else "–"


def share(part: int, whole: int) -> str:
    if not part:
        return "0%"
    return f"{part / whole:.1%}" if part * 1000 >= whole else "<0.1%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def length(step_seconds: int) -> str:
    """An interval's length, as in "calls per 15 minutes"."""
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    name, size = next((name, size) for name, size in units if step_seconds % size == 0)
    return counted(step_seconds // size, name).removeprefix("1 ")


def changes(tool: ToolStatistics, settings: Iterable[ConfigurationChange]) -> list[Change]:
    """What may have changed the tool, oldest first. Other tools' grants are left out."""
    found = [
        Change(
            each.time_unix_nano,
            f"Version {each.version[:12]} began to serve"
            + (f": its {' and '.join(each.changed)} changed." if each.changed else "."),
        )
        for each in tool.version_changes
    ]
    own_grant = f"grants.{tool.tool}"
    for each in settings:
        keys = [
            k for k in each.keys if not (tool.tool and k.startswith("grants.")) or k == own_grant
        ]
        if keys:
            found.append(Change(each.time_unix_nano, f"Settings changed: {', '.join(keys)}."))
    return sorted(found)


def nearest_change(slowdown: Slowdown, among: Iterable[Change]) -> Change | None:
    def distance(change: Change) -> int:
        return abs(change.time_unix_nano - slowdown.during.start_unix_nano)

    return min((each for each in among if distance(each) <= _NEAR), key=distance, default=None)


def _rise(slowdown: Slowdown) -> tuple[str, float, float]:
    """The median's, unless only the slowest calls got slower."""
    before, during = slowdown.before, slowdown.during
    if during.p50_seconds >= 2 * before.p50_seconds:
        return "median", before.p50_seconds, during.p50_seconds
    return "95th percentile", before.p95_seconds, during.p95_seconds


def factor(slowdown: Slowdown) -> str:
    _, old, new = _rise(slowdown)
    return f"{new / old:.{1 if new < 10 * old else 0}f}× slower"


def describe(slowdown: Slowdown, when: Callable[[int], str]) -> str:
    """The rest of a sentence that begins with the tool's name."""
    measure, old, new = _rise(slowdown)
    start, end = when(slowdown.during.start_unix_nano), slowdown.end_unix_nano
    lasted = f"was {factor(slowdown)} from {start} to {when(end)}" if end else ""
    return (
        f"{lasted or f'has been {factor(slowdown)} since {start}'}. "
        f"Its {measure} went from {seconds(old)} to {seconds(new)}."
    )
