"""Rate, errors and latency: of every tool side by side, and of one."""

import time

from starlette.responses import Response

from toolcell.v1 import statistics_pb2
from toolcell.v1.statistics_pb2_grpc import StatisticsStub
from toolcell_cli import figures
from toolcell_cli.console.charts import Charts
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route

_MAX_FINDINGS = 3


async def show(visit: Visit) -> Response:
    period, name = visit.period("day"), visit.path.get("tool", "")
    query = statistics_pb2.GetToolStatisticsRequest(
        tool=name, since_unix_nano=period.since, until_unix_nano=period.until
    )
    found = await visit.client.service(StatisticsStub).GetToolStatistics(query, RPC_SECONDS)
    rows = [(tool, Charts(found, tool, visit.clock)) for tool in found.tools]
    failing = [
        (tool, worst) for tool in found.tools if (worst := figures.outage(tool, found.step_seconds))
    ]
    failing.sort(key=lambda pair: -pair[1].failed)
    whole = found.tools[0] if name and found.tools else found.overall
    return await visit.render(
        "tool" if name else "overview",
        name=name,
        period=period,
        found=found,
        covered=visit.clock.span(found.since_unix_nano, min(found.until_unix_nano, time.time_ns())),
        whole=whole,
        charts=Charts(found, whole, visit.clock),
        rows=rows,
        slow=[row for row in rows if row[0].HasField("slowdown")][:_MAX_FINDINGS],
        failing=failing[:_MAX_FINDINGS],
    )


ROUTES = [route("/overview", show), route("/tools/{tool:path}", show)]
