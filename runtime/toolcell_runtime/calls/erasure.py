"""This replica's part in erasing a person: it ends whatever could still store their data."""

import asyncio

from toolcell.v1.record_pb2 import Intent
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.core.people import person
from toolcell_runtime.store.erasure.eraser import Erased
from toolcell_runtime.telemetry import Telemetry


async def end_work_of(runner: CallRunner, telemetry: Telemetry, erased: Erased) -> None:
    """Their calls here are still queued, since a recorded one would have stopped the erasure."""

    def is_theirs(intent: Intent) -> bool:
        return person(intent.end_user) in erased.names

    runner.registry.cancel_matching(is_theirs, "The end user is being erased.")
    active = runner.registry.active.values()
    if tasks := [task for control, task in active if is_theirs(control.request.intent)]:
        await asyncio.wait(tasks)
    await runner.workspaces.running.end_erased(erased.pseudonyms)
    await telemetry.flush()
