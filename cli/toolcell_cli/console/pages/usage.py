"""Use by day, caller, end user and tool, and how near everyone is to their quotas."""

from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from toolcell.v1 import quotas_pb2 as api
from toolcell.v1.quotas_pb2_grpc import QuotasStub
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route
from toolcell_cli.usage import GROUPS, QUOTAS, amount, label, used_of_limit

_PERIODS = {"1": 1, "7": 7, "30": 30, "90": 90}
_ROWS = 10


async def show(visit: Visit) -> Response:
    stub, days = visit.client.service(QuotasStub), visit.choice("days", _PERIODS) or 7
    first_day = str(datetime.now(UTC).date() - timedelta(days - 1))
    names = {name: visit.asked(name) for name in GROUPS if name != "day"}
    totals = {}
    for group in GROUPS:
        most = days if group == "day" else _ROWS
        query = api.GetUsageRequest(group_by=[group], first_day=first_day, max_rows=most, **names)
        totals[group] = await stub.GetUsage(query, RPC_SECONDS)
    return await visit.render(
        "usage",
        totals=totals,
        names=names,
        days=days,
        periods=_PERIODS.values(),
        present=await stub.GetQuotas(api.GetQuotasRequest(max_rows=_ROWS), RPC_SECONDS),
        quotas=QUOTAS,
        amount=amount,
        label=label,
        used_of_limit=used_of_limit,
    )


ROUTES = [route("/usage", show)]
