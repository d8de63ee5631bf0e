"""Keeps an MCP request open, with progress, while its call waits for approval."""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import replace

import grpc

from toolcell import AsyncClient, Call, Outcome, RpcError
from toolcell_orchestrator.servers.auth import Caller
from toolcell_orchestrator.servers.mcp.connections import Request

CLEANUP_SECONDS = 5
"""The time that is allowed for withdrawing a call."""

_PROGRESS_SECONDS = 5
_UNFINISHED = (Outcome.PENDING_APPROVAL, Outcome.RUNNING)
_RUNTIME_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN)


async def wait_for_approval(
    request: Request, client: AsyncClient, call: Call, seconds: float, *, withdraw: bool
) -> Call:
    """Waits until the call ends, or until nobody has approved it for `seconds`.

    With `withdraw`, the call is cancelled if the wait is given up. Otherwise the model would ask
    again, and both calls could be approved.
    """
    limit = f"within {seconds:g} s"
    if request.request:  # Once the token has expired, the call can no longer be withdrawn.
        lasts = Caller.from_headers(request.request.headers).expires - time.time()
        if lasts - CLEANUP_SECONDS < seconds:
            seconds, limit = lasts - CLEANUP_SECONDS, "before the caller's token expired"
    try:
        try:
            call = await _follow(request, client, call, time.monotonic() + seconds)
        except BaseException:
            if withdraw:
                with suppress(RpcError):
                    await client.cancel_call(call.call_id)
            raise
        if withdraw and call.outcome in _UNFINISHED:
            call = await client.cancel_call(call.call_id)
            if call.outcome is Outcome.CANCELLED:
                return replace(call, error=f"No approval came {limit}, so the call was withdrawn.")
    except RpcError as error:
        # The error's own code could read as "nothing ran, so ask again".
        message = (
            f"The outcome of call {call.call_id} could not be fetched, so it may have run, or may "
            f"still run. Check before you repeat it. ({error})"
        )
        return replace(call, outcome=Outcome.UNKNOWN, error=message)
    return call


async def _follow(request: Request, client: AsyncClient, call: Call, deadline: float) -> Call:
    """The deadline is only for the approval. A call that is running is followed to its end."""
    # Progress must rise, and a request that waited for the runtime to start has passed 0.
    for step in itertools.count(1):
        waiting = call.outcome is Outcome.PENDING_APPROVAL
        left = deadline - time.monotonic()
        if call.outcome not in _UNFINISHED or (waiting and left <= 0):
            break
        state = "waits for approval" if waiting else "was approved, and is running"
        # A script is not approved itself. The calls that it waits for are.
        ids = ", ".join(call.waiting_for) or call.call_id
        await request.session.report_progress(step, None, f"Call {ids} {state}.")
        seconds = min(left, _PROGRESS_SECONDS) if waiting else _PROGRESS_SECONDS
        try:
            call = await client.wait_call(call.call_id, timeout=seconds)
        except RpcError as error:
            # A waiting call outlasts a restart of the runtime.
            if error.code not in _RUNTIME_AWAY or left <= 0:
                raise
            await asyncio.sleep(min(left, 1))
    return call
