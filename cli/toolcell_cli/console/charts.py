"""Lays out charts of a tool's statistics, which `templates/charts.html` draws as SVG.

Marks are placed in a box that is one unit wide for each interval and 100 high. The browser
stretches that box, and text is placed outside it, so a chart fits any window without a script.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from toolcell.v1.statistics_pb2 import CallTotals, GetToolStatisticsResponse, ToolStatistics
from toolcell_cli import figures
from toolcell_cli.console.clock import Clock

_MAX_TICKS = 8
_TICK_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
_TICK_DAYS = (1, 2, 4, 7, 14, 28, 56)
# A percentile is an estimate. With this margin, a search from it finds the call that it stands for.
_MARGIN = 0.94


class Label(NamedTuple):
    place: float
    """As a share of the width from the left, or of the height from the top."""
    text: str


class Slot(NamedTuple):
    """One interval of a chart, which can be pointed at and clicked."""

    position: int
    when: str
    text: str
    query: dict[str, str]
    """Finds its calls."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    summary: str
    """For someone who cannot see it."""
    paths: dict[str, str]
    """SVG path data, by the name of each series."""
    levels: list[Label]
    slots: list[Slot]


class Charts:
    """The charts of one tool, or of all together. They share one axis of time."""

    def __init__(
        self, found: GetToolStatisticsResponse, tool: ToolStatistics, clock: Clock
    ) -> None:
        self._tool, self._clock = tool, clock
        self._since, self._until = found.since_unix_nano, found.until_unix_nano
        self._step = found.step_seconds * 10**9
        self._per = figures.length(found.step_seconds)
        self.width = (self._until - self._since) // self._step
        self._intervals = {
            (each.start_unix_nano - self._since) // self._step: each for each in tool.intervals
        }
        self.changes = figures.changes(tool, found.configuration_changes)

    def rate(self) -> Chart:
        def slot(each: CallTotals) -> tuple[str, dict[str, str]]:
            return figures.counted(each.calls, "call"), {}

        top = _ceiling(max(2, self._most(lambda each: each.calls)))
        summary = f"{figures.counted(self._tool.period.calls, 'call')} in all."
        paths = {"calls": self._bars(top, lambda each: each.calls)}
        levels, slots = _levels(top, "{:,.0f}".format), self._slots(slot)
        return Chart("rate", f"Calls per {self._per}", summary, paths, levels, slots)

    def errors(self) -> Chart:
        def slot(each: CallTotals) -> tuple[str, dict[str, str]] | None:
            if not each.failed + each.refused:
                return None
            failed = f"{each.failed:,} failed ({figures.share(each.failed, each.calls)})"
            outcome = "failed" if each.failed else "refused"
            return f"{failed}, {each.refused:,} refused", {"outcome": outcome}

        top = _ceiling(max(2, self._most(lambda each: each.failed + each.refused)))
        period = self._tool.period
        summary = f"{period.failed:,} failed and {period.refused:,} were refused."
        paths = {
            "failed": self._bars(top, lambda each: each.failed),
            "refused": self._bars(top, lambda each: each.refused, lambda each: each.failed),
        }
        levels, slots = _levels(top, "{:,.0f}".format), self._slots(slot)
        return Chart("errors", f"Errors per {self._per}", summary, paths, levels, slots)

    def latency(self) -> Chart:
        def slot(each: CallTotals) -> tuple[str, dict[str, str]] | None:
            times = each.p50_seconds, each.p95_seconds, each.max_seconds
            text = "median {}, p95 {}, max {}".format(*map(figures.seconds, times))
            return (text, {"slower": slower_than(each.p95_seconds)}) if each.ran else None

        top = _ceiling(self._most(lambda each: each.p95_seconds) or 1, whole=False)
        period = self._tool.period
        p50, p95 = map(figures.seconds, (period.p50_seconds, period.p95_seconds))
        paths = {
            "p95": self._line(top, lambda each: each.p95_seconds),
            "median": self._line(top, lambda each: each.p50_seconds),
        }
        summary = f"The median is {p50} and the 95th percentile {p95}."
        return Chart("latency", "Latency", summary, paths, _levels(top, _short), self._slots(slot))

    def trend(self) -> str:
        """The path of the 95th percentile alone, for a row of a table."""
        return self._line(figures.trend_top(self._tool), lambda each: each.p95_seconds)

    def failure_trend(self) -> str:
        """The share that failed. The scale is the same for every tool, and full at one half."""
        return self._bars(0.5, lambda each: min(0.5, each.failed / max(each.calls, 10)))

    def slow_span(self) -> tuple[float, float] | None:
        """Where the slowdown begins and how wide it is."""
        if not self._tool.HasField("slowdown"):
            return None
        slowdown = self._tool.slowdown
        start = self._place(max(slowdown.during.start_unix_nano, self._since))
        return start, self._place(slowdown.end_unix_nano or self._until) - start

    def marks(self) -> list[Label]:
        """The changes' numbers. One that would overlap the last has a line and no number."""
        marks, last = [], -1.0
        for number, change in enumerate(self.changes, 1):
            if (place := self._place(change.time_unix_nano)) >= 0:
                is_clear = place - last > 0.03
                marks.append(Label(place, str(number) * is_clear))
                last = place if is_clear else last
        return marks

    def ticks(self) -> Iterator[Label]:
        """At round times of the viewer's day."""
        length = timedelta(seconds=(self._until - self._since) / 1e9)
        gaps = [*(timedelta(minutes=n) for n in _TICK_MINUTES), *map(timedelta, _TICK_DAYS)]
        gap = next(gap for gap in gaps if length / gap <= _MAX_TICKS)
        midnight = self._clock.local(self._since).replace(hour=0, minute=0, second=0)
        moment = midnight.replace(tzinfo=self._clock.zone)
        while (place := self._place(round(moment.timestamp()) * 10**9)) < 0.97:
            if place >= 0:
                is_midnight = not (moment.hour or moment.minute)
                yield Label(
                    place, f"{moment.day} {moment:%b}" if is_midnight else f"{moment:%H:%M}"
                )
            moment += gap

    def _place(self, unix_nano: int) -> float:
        return (unix_nano - self._since) / (self._until - self._since)

    def _most(self, value: Callable[[CallTotals], float]) -> float:
        return max(map(value, self._intervals.values()), default=0)

    def _bars(
        self,
        top: float,
        value: Callable[[CallTotals], float],
        below: Callable[[CallTotals], float] = lambda _: 0,
    ) -> str:
        return "".join(
            f"M{index}.1 {100 - below(each) / top * 100:.1f}h.8v-{max(1, height):.1f}h-.8z"
            for index, each in self._intervals.items()
            if (height := value(each) / top * 100)
        )

    def _line(self, top: float, value: Callable[[CallTotals], float]) -> str:
        """It breaks where no call ran. "h0" makes a dot of a point that stands alone."""
        parts, last = [], -2
        for index, each in self._intervals.items():
            if each.ran:
                point = f"{index}.5 {100 - value(each) / top * 100:.1f}"
                parts.append(f"L{point}" if index == last + 1 else f"M{point}h0")
                last = index
        return "".join(parts)

    def _slots(
        self, describe: Callable[[CallTotals], tuple[str, dict[str, str]] | None]
    ) -> list[Slot]:
        slots = []
        for index, each in self._intervals.items():
            if described := describe(each):
                times = each.start_unix_nano, each.start_unix_nano + self._step
                since, until = map(self._clock.in_link, times)
                query = {"tool": self._tool.tool, "since": since, "until": until, **described[1]}
                slots.append(Slot(index, self._clock.span(*times), described[0], query))
        return slots


def slower_than(percentile_seconds: float) -> str:
    """A value for the filter of duration that finds the calls from this percentile up."""
    return _short(float(f"{percentile_seconds * _MARGIN:.3g}")).replace(" ", "")


def _short(seconds: float) -> str:
    return f"{seconds * 1000:g} ms" if 0 < seconds < 1 else f"{seconds:g} s"


def _ceiling(value: float, *, whole: bool = True) -> float:
    """The next round number. For a count, its half is whole too."""
    unit = 10.0 ** math.floor(math.log10(value))
    choices = (1, 2, 4, 6, 8, 10) if whole and unit == 1 else (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)
    return next(choice * unit for choice in choices if choice * unit >= value)


def _levels(top: float, write: Callable[[float], str]) -> list[Label]:
    return [Label(0, write(top)), Label(0.5, write(top / 2)), Label(1, "0")]
