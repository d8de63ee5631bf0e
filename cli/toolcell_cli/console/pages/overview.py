"""Rate, errors and latency: of every tool side by side, and of one."""

from starlette.responses import Response

from toolcell.v1 import statistics_pb2
from toolcell.v1.statistics_pb2_grpc import StatisticsStub
from toolcell_cli.console.charts import Charts
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route

_MIN_FAILURES = 10
_FAILING_SHARE = 0.25
_MAX_FINDINGS = 3


async def show(visit: Visit) -> Response:
    period, name = visit.period("day"), visit.path.get("tool", "")
    query = statistics_pb2.GetToolStatisticsRequest(
        tool=name, since_unix_nano=period.since, until_unix_nano=period.until
    )
    found = await visit.client.service(StatisticsStub).GetToolStatistics(query, RPC_SECONDS)
    rows = [(tool, Charts(found, tool, visit.clock)) for tool in found.tools]
    failing = [(tool, worst) for tool in found.tools if (worst := _worst_interval(tool))]
    failing.sort(key=lambda pair: -pair[1].failed)
    whole = found.tools[0] if name and found.tools else found.overall
    return await visit.render(
        "tool" if name else "overview",
        name=name,
        period=period,
        found=found,
        whole=whole,
        charts=Charts(found, whole, visit.clock),
        rows=rows,
        slow=[row for row in rows if row[0].HasField("slowdown")][:_MAX_FINDINGS],
        failing=failing[:_MAX_FINDINGS],
    )


def _worst_interval(tool: statistics_pb2.ToolStatistics) -> statistics_pb2.CallTotals | None:
    """Of those in which many calls failed, and a large share."""
    bad = (i for i in tool.intervals if i.failed >= max(_MIN_FAILURES, i.calls * _FAILING_SHARE))
    return max(bad, key=lambda interval: interval.failed, default=None)


ROUTES = [route("/overview", show), route("/tools/{tool:path}", show)]
