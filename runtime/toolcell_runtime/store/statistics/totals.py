"""Counts of calls and a histogram of their durations, which can be added together."""

import math
from collections.abc import Iterable

import msgspec

from toolcell.v1.audit_pb2 import Record
from toolcell.v1.statistics_pb2 import CallTotals
from toolcell_runtime.core.outcomes import FAILED, REFUSED
from toolcell_runtime.store.ledger.durations import micros_of

_BUCKETS_PER_DOUBLING = 8


class Totals(msgspec.Struct, array_like=True):
    """Some calls, added up. This is a stored format: add a field only at the end."""

    calls: int = 0
    failed: int = 0
    refused: int = 0
    ran: int = 0
    cold: int = 0
    max_micros: int = 0
    buckets: dict[int, int] = {}
    """How many calls ran for each duration. The key is 8 × log2(microseconds), rounded down."""
    versions: dict[str, int] = {}
    """When the first call that ran as each version of the tool arrived."""

    def count(self, record: Record) -> None:
        intent, outcome = record.intent, record.outcome
        self.calls += 1
        self.failed += outcome.outcome in FAILED
        self.refused += outcome.outcome in REFUSED
        if micros := micros_of(outcome):
            self.ran += 1
            self.cold += not outcome.usage.warm
            self.max_micros = max(self.max_micros, micros)
            bucket = int(math.log2(micros) * _BUCKETS_PER_DOUBLING)
            self.buckets[bucket] = self.buckets.get(bucket, 0) + 1
        if micros and intent.tool_version:
            self._saw(intent.tool_version, intent.time_unix_nano)

    def add(self, other: "Totals") -> None:
        self.calls += other.calls
        self.failed += other.failed
        self.refused += other.refused
        self.ran += other.ran
        self.cold += other.cold
        self.max_micros = max(self.max_micros, other.max_micros)
        buckets = self.buckets
        for bucket, count in other.buckets.items():
            buckets[bucket] = buckets.get(bucket, 0) + count
        for version, time in other.versions.items():
            self._saw(version, time)

    def to_proto(self, start: int) -> CallTotals:
        p50, p95, p99 = self._percentiles(50, 95, 99)
        return CallTotals(
            start_unix_nano=start,
            calls=self.calls,
            failed=self.failed,
            refused=self.refused,
            ran=self.ran,
            cold=self.cold,
            p50_seconds=p50,
            p95_seconds=p95,
            p99_seconds=p99,
            max_seconds=self.max_micros / 1e6,
        )

    def _percentiles(self, *percents: int) -> list[float]:
        """In seconds, by nearest rank. Each is the middle of its bucket."""
        ascending, found = iter(sorted(self.buckets.items())), []
        bucket = reached = 0
        for percent in percents:
            rank = -(-self.ran * percent // 100)
            while reached < rank:
                bucket, count = next(ascending)
                reached += count
            middle = 2 ** ((bucket + 0.5) / _BUCKETS_PER_DOUBLING) if rank < self.ran else math.inf
            found.append(min(middle, self.max_micros) / 1e6)
        return found

    def _saw(self, version: str, time: int) -> None:
        if time < self.versions.get(version, math.inf):
            self.versions[version] = time


def summed(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        whole.add(part)
    return whole


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Totals).decode
