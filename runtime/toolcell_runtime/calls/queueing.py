"""Works out what a checked call needs in order to run, and queues it for that."""

import contextlib
from collections.abc import AsyncIterator

from toolcell_runtime.calls.admission import Admission, ConcurrencyLimits, Ticket
from toolcell_runtime.calls.checks import CheckedCall
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.workspaces.workspace import Workspace
from toolcell_runtime.core.caller import SCRIPT_TOOL


@contextlib.asynccontextmanager
async def admitted(
    admission: Admission, checked: CheckedCall, control: CallControl, workspace: Workspace | None
) -> AsyncIterator[None]:
    """Waits in the queue, and holds a place among the running calls."""
    request, tool = checked.request, checked.tool
    limits: ConcurrencyLimits = ((tool.name, n),) if (n := tool.grant.max_concurrency) else ()
    memory = tool.spec.limits.memory_mib
    if workspace:  # Its memory is counted already.
        limits, memory = (*limits, workspace.concurrency_limit(tool)), 0
    if tool.name == SCRIPT_TOOL:  # Room for any one of its calls.
        tools = checked.snapshot.catalog.tools.values()
        needs = (t.spec.limits.memory_mib for t in tools if request.lets_script_call(t.name))
        memory += max(needs, default=0)
    size = len(request.arguments.text) + (request.files.size if request.files else 0)
    ticket = Ticket(request.caller.name, memory, limits, size, control.script_ticket)
    control.ticket = ticket
    with control.timeline.phase("queue"), control.interruptible():
        await admission.enter(ticket)
    try:
        yield
    finally:
        admission.leave(ticket)
