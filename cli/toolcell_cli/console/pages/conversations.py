"""What agents did for people: the conversations that have matching calls, and one's timeline."""

import asyncio
from contextlib import suppress

from starlette.responses import Response

from toolcell import RpcError
from toolcell.v1.traces_pb2 import GetTraceRequest
from toolcell.v1.traces_pb2_grpc import TracesStub
from toolcell_cli.audit import activity
from toolcell_cli.console.pages.call import record
from toolcell_cli.console.pages.calls import find_calls
from toolcell_cli.console.visit import RPC_SECONDS, Visit, route

CALLS_IN_LIST = 400
CALLS_IN_TIMELINE = 100

# The runtime has four threads that read, and calls need them too.
_AT_ONCE = 3


async def show_list(visit: Visit) -> Response:
    records, values = await find_calls(visit, CALLS_IN_LIST)
    found = activity.conversations(records)
    return await visit.render("conversations", conversations=found, calls=len(records), **values)


async def show_timeline(visit: Visit) -> Response:
    records, values = await find_calls(visit, CALLS_IN_TIMELINE)
    excerpts, spans, turn = {}, {}, asyncio.Semaphore(_AT_ONCE)

    async def read_call(call_id: str) -> None:
        async with turn:
            try:
                excerpts[call_id] = activity.excerpt(await record(visit, call_id))
            except RpcError as error:
                excerpts[call_id] = activity.unreadable(error)

    async def read_trace(key: activity.RunKey) -> None:
        query = GetTraceRequest(trace_id=key[0], caller=key[1])
        async with turn:
            with suppress(RpcError):  # Spans are not kept as long as calls.
                found = await visit.client.service(TracesStub).GetTrace(query, RPC_SECONDS)
                spans[key] = found.spans

    await asyncio.gather(
        *(read_call(each.intent.call_id) for each in records),
        *map(read_trace, set(map(activity.run_key, records))),
    )
    return await visit.render(
        "timeline",
        runs=activity.timeline(records, excerpts, spans),
        conversations=activity.conversations(records),
        traced={key[0] for key in spans},
        **values,
    )


ROUTES = [route("/conversations", show_list), route("/timeline", show_timeline)]
