"""Answers GetToolStatistics from the stored totals. Its cost does not grow with the calls."""

import time
from collections import defaultdict
from collections.abc import Iterable

from toolcell.v1 import statistics_pb2 as pb
from toolcell.v1.record_pb2 import ToolVersion
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.store.audit import events
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, indexed, unescaped
from toolcell_runtime.store.ledger import records
from toolcell_runtime.store.statistics import slowdowns, table
from toolcell_runtime.store.statistics.table import DAY, HOUR, MINUTE, Series
from toolcell_runtime.store.statistics.totals import Totals, summed

MAX_INTERVALS = 100
MAX_TOOLS = 200
MAX_VERSION_CHANGES = 20

_STEPS = (
    *(minutes * MINUTE for minutes in (1, 2, 5, 15, 30, 60)),
    *(hours * HOUR for hours in (2, 4, 12, 24, 48, 168)),
)
# A tool may have been slow since before the period. Each is a length of time and its step.
_LOOKBACKS = ((2 * DAY, 2 * HOUR), (30 * DAY, 12 * HOUR))
_VERSION_PARTS = {
    "contract": "contract_digest",
    "code": "code_digest",
    "image": "image",
    "grant": "grant_json",
}


async def tool_statistics(
    database: Database, request: pb.GetToolStatisticsRequest
) -> pb.GetToolStatisticsResponse:
    now = time.time_ns()
    if request.until_unix_nano and request.until_unix_nano <= request.since_unix_nano:
        raise malformed("The period must begin before it ends.")
    oldest = now - max(table.KEPT.values())
    until = min(max(request.until_unix_nano or now, oldest + 1), now)
    since = min(max(request.since_unix_nano or until - DAY, oldest), until - 1)
    if request.since_unix_nano >= now:
        raise malformed("The period has not begun yet.")
    tool = indexed(request.tool) if request.tool else None
    return await database.read(lambda db: _Report(db, tool, since, until).build())


class _Report:
    """One answer, while it is being read."""

    def __init__(self, db: Connection, tool: str | None, since: int, until: int) -> None:
        self._db = db
        self._tool = tool
        finest = table.finest_width(since)
        self._step = step = next(
            step
            for step in _STEPS
            if step % finest == 0 and until - since <= step * (MAX_INTERVALS - 2)
        )
        self._since, self._until = since - since % step, until + -until % step

    def build(self) -> pb.GetToolStatisticsResponse:
        called = table.read(self._db, self._since, self._until, self._step, self._tool)
        slow = self._slowdowns(called)
        overall: defaultdict[int, Totals] = defaultdict(Totals)
        for series in called.values():
            for start, totals in series.items():
                overall[start].add(totals)

        def rank(name: str) -> tuple[bool, bool, int, str]:
            ended = name in slow and slow[name].end_unix_nano > 0
            return name not in slow, ended, -sum(t.calls for t in called[name].values()), name

        answer = pb.GetToolStatisticsResponse(
            since_unix_nano=self._since,
            until_unix_nano=self._until,
            step_seconds=self._step // 10**9,
            overall=self._figures(dict(sorted(overall.items()))),
            omitted_tools=max(0, len(called) - MAX_TOOLS),
            configuration_changes=events.configuration_changes(
                self._db, self._earliest(slow.values()), self._until
            ),
        )
        for name in sorted(called, key=rank)[:MAX_TOOLS]:
            figures = self._figures(called[name])
            figures.tool = unescaped(name)
            if name in slow:
                figures.slowdown.CopyFrom(slow[name])
            figures.version_changes.extend(self._version_changes(name, called[name], slow))
            answer.tools.append(figures)
        return answer

    def _figures(self, series: Series) -> pb.ToolStatistics:
        return pb.ToolStatistics(
            period=summed(series.values()).to_proto(self._since),
            intervals=[totals.to_proto(start) for start, totals in series.items()],
        )

    def _slowdowns(self, called: dict[str, Series]) -> dict[str, pb.Slowdown]:
        views = [(called, self._step)]
        for length, step in _LOOKBACKS:
            if (since := self._until - length) < self._since and step >= table.finest_width(since):
                views.append((table.read(self._db, since, self._until, step, self._tool), step))
        slow: dict[str, pb.Slowdown] = {}
        for view, step in views:
            for name in view.keys() & called.keys() - slow.keys():
                if not (found := slowdowns.find(view[name], step)):
                    continue
                slowdown, during = found.slowdown, found.slowdown.during
                during.start_unix_nano = self._edge(name, found, step, rising=True)
                end = slowdown.end_unix_nano and self._edge(name, found, step, rising=False)
                if during.start_unix_nano < self._until and not 0 < end <= self._since:
                    slowdown.end_unix_nano = end if end < self._until else 0
                    slow[name] = slowdown
        return slow

    def _edge(self, tool: str, found: slowdowns.Found, step: int, *, rising: bool) -> int:
        """When a slowdown began or ended, as exactly as the totals still say."""
        rough = found.slowdown.during.start_unix_nano if rising else found.slowdown.end_unix_nano
        since = rough - step
        close = table.read(self._db, since, rough + step, table.finest_width(since), tool)
        return slowdowns.edge(close.get(tool, {}), found.threshold, rising=rising) or rough

    def _earliest(self, slow: Iterable[pb.Slowdown]) -> int:
        """From when changes are of interest: one just before a slowdown may be its cause."""
        return min([self._since, *(each.during.start_unix_nano - 2 * HOUR for each in slow)])

    def _version_changes(
        self, tool: str, series: Series, slow: dict[str, pb.Slowdown]
    ) -> list[pb.VersionChange]:
        since = self._earliest([slow[tool]] if tool in slow else [])
        intervals = list(series.values())
        if since < self._since:
            step = max(table.finest_width(since), 15 * MINUTE)
            earlier = table.read(self._db, since, self._since, step, tool).get(tool, {})
            intervals[:0] = earlier.values()
        changes: list[tuple[int, str, str]] = []
        known: dict[str, int] = {}
        latest = ""
        for totals in intervals:
            for version in sorted(totals.versions, key=totals.versions.__getitem__):
                if version not in known:
                    if latest:
                        changes.append((totals.versions[version], latest, version))
                    latest = version
            if len(totals.versions) == 1:
                [latest] = totals.versions
            known = totals.versions or known
        return [self._version_change(*change) for change in changes[-MAX_VERSION_CHANGES:]]

    def _version_change(self, time: int, *versions: str) -> pb.VersionChange:
        old, new = (records.tool_version(self._db, each) or ToolVersion() for each in versions)
        changed = [
            name
            for name, part in _VERSION_PARTS.items()
            if getattr(old, part) != getattr(new, part)
        ]
        return pb.VersionChange(time_unix_nano=time, version=versions[1], changed=changed)
