"""Finds when a tool was much slower than it had been.

Durations are compared by their logarithms, the histogram's buckets, so that a few very long calls
do not decide. The candidate is the run of intervals that lies furthest above the rest. It counts if
it is both large and too consistent to be chance.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from toolcell.v1.statistics_pb2 import CallTotals, Slowdown
from toolcell_runtime.store.statistics.table import Series
from toolcell_runtime.store.statistics.totals import Totals, summed

_FACTOR = 2
_MIN_EXTRA_SECONDS = 0.02
_MIN_CALLS = 20
_MIN_CALLS_FOR_P95 = 100
_STANDARD_ERRORS = 6


class Found(NamedTuple):
    slowdown: Slowdown
    threshold: float
    """The bucket halfway between the usual calls and the slow ones."""


class _Interval(NamedTuple):
    start: int
    ran: int
    bucket_sum: int


def find(series: Series, step: int) -> Found | None:
    intervals = _intervals(series)
    if len(intervals) < 2:
        return None
    threshold = _mean(intervals)
    # The overall mean is too close to the usual calls to place the edges, so it is only the start.
    for _ in range(3):
        first, last = _furthest_above(intervals, threshold)
        if not (rest := intervals[:first] + intervals[last:]):
            return None
        threshold = (_mean(intervals[first:last]) + _mean(rest)) / 2
    before = summed(series[each.start] for each in intervals[:first])
    during = summed(series[each.start] for each in intervals[first:last])
    slowdown = Slowdown(
        before=before.to_proto(intervals[0].start), during=during.to_proto(intervals[first].start)
    )
    if not _is_large(slowdown.before, slowdown.during):
        return None
    rise = _mean(intervals[first:last]) - _mean(intervals[:first])
    if rise < _STANDARD_ERRORS * math.sqrt(_variance_of_mean(before) + _variance_of_mean(during)):
        return None
    if sum(each.ran for each in intervals[last:]) >= _MIN_CALLS:
        slowdown.end_unix_nano = intervals[last - 1].start + step
    return Found(slowdown, threshold)


def edge(series: Series, threshold: float, *, rising: bool) -> int | None:
    """The start of the interval from which the calls are slow, or are no longer so."""
    best, total, found = 0.0, 0.0, None
    for each in reversed(_intervals(series)):
        total += (each.bucket_sum - each.ran * threshold) * (1 if rising else -1)
        if total > best:
            best, found = total, each.start
    return found


def _intervals(series: Series) -> list[_Interval]:
    return [
        _Interval(start, totals.ran, sum(bucket * n for bucket, n in totals.buckets.items()))
        for start, totals in series.items()
        if totals.ran
    ]


def _mean(intervals: Sequence[_Interval]) -> float:
    return sum(each.bucket_sum for each in intervals) / sum(each.ran for each in intervals)


def _furthest_above(intervals: Sequence[_Interval], threshold: float) -> tuple[int, int]:
    """The slice with the greatest sum above the threshold, by Kadane's algorithm."""
    best, total, first, found = -math.inf, 0.0, 0, (0, 1)
    for index, each in enumerate(intervals):
        if total <= 0:
            total, first = 0, index
        total += each.bucket_sum - each.ran * threshold
        if total > best:
            best, found = total, (first, index + 1)
    return found


def _is_large(before: CallTotals, during: CallTotals) -> bool:
    return any(
        min(before.ran, during.ran) >= calls and new >= max(old * _FACTOR, old + _MIN_EXTRA_SECONDS)
        for calls, old, new in (
            (_MIN_CALLS, before.p50_seconds, during.p50_seconds),
            (_MIN_CALLS_FOR_P95, before.p95_seconds, during.p95_seconds),
        )
    )


def _variance_of_mean(totals: Totals) -> float:
    mean = sum(bucket * n for bucket, n in totals.buckets.items()) / totals.ran
    return sum((bucket - mean) ** 2 * n for bucket, n in totals.buckets.items()) / totals.ran**2
