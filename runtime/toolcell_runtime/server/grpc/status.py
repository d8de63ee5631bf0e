"""How this instance is doing: toolcell.v1.Status, and the same facts as gauges."""

import time
from collections.abc import Callable, Iterable, Iterator

from toolcell.v1 import status_pb2
from toolcell_runtime.app.reloading import Reloader
from toolcell_runtime.calls import CallRunner
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.credentials.expiry import Expiry


class Status:
    descriptor = status_pb2.DESCRIPTOR.services_by_name["Status"]

    def __init__(self, pipeline: CallRunner, reloader: Reloader) -> None:
        self._pipeline = pipeline
        self._reloader = reloader

    async def GetStatus(
        self, request: status_pb2.GetStatusRequest, caller: Caller
    ) -> status_pb2.GetStatusResponse:
        pipeline = self._pipeline
        await pipeline.catalog.refresh()
        pool = pipeline.pool.status()
        reply = status_pb2.GetStatusResponse(
            instance_id=pipeline.store.instance_id,
            engine_problem=pool.engine_problem,
            config_problem=self._reloader.problem,
            store_problem=pipeline.store.problem,
            certificate_problems=_warnings(pipeline.policy.certificate_expiries()),
            token_warnings=_warnings(pipeline.policy.token_expiries()),
            stopping=pipeline.draining,
            running=pipeline.admission.running,
            queued=pipeline.admission.queued,
            workspaces=len(pipeline.workspaces),
            problems=pipeline.catalog.problems | self._reloader.missing,
            notices=pipeline.catalog.notices,
        )
        for name, tool in pipeline.catalog.tools.items():
            row = reply.tools.add(
                name=name,
                description=tool.contract.description,
                version=tool.version,
                image=tool.program.image,
                grant_json=tool.grant_json,
            )
            if counts := pool.tools.get(name):
                for field in ("warm", "starting", "busy", "hits", "misses", "problem"):
                    setattr(row, field, getattr(counts, field))
        return reply


def _warnings(expiries: Iterable[Expiry]) -> list[str]:
    now = time.time()
    return [warning for expiry in expiries if (warning := expiry.warning(now))]


def _earliest(label: str, expiries: Iterable[Expiry]) -> list[tuple[float, dict[str, str]]]:
    latest_first = sorted(expiries, key=lambda expiry: -expiry.expires)
    earliest = {expiry.label: expiry.expires for expiry in latest_first}
    return [(expires, {label: value}) for value, expires in earliest.items()]


def add_gauges(pipeline: CallRunner, reloader: Reloader) -> None:
    pool, admission = pipeline.pool, pipeline.admission

    def broken() -> int:
        failing = sum(bool(counts.problem) for counts in pool.status().tools.values())
        return len(pipeline.catalog.problems) + failing

    def sandboxes() -> Iterator[tuple[float, dict[str, str]]]:
        for name, counts in pool.status().tools.items():
            for state in ("warm", "starting", "busy"):
                yield getattr(counts, state), {"toolcell.tool.name": name, "state": state}

    def single(name: str, description: str, read: Callable[[], float]) -> None:
        pipeline.telemetry.gauge(f"toolcell.{name}", description, "", lambda: [(read(), {})])

    single("queue.depth", "Calls that wait for their turn.", lambda: admission.queued)
    single("calls.running", "Calls that are running.", lambda: admission.running)
    single("workspaces.open", "Workspaces that are open.", lambda: len(pipeline.workspaces))
    single("engine.up", "1 if sandboxes can start.", lambda: int(not pool.status().engine_problem))
    single("tools.broken", "Tools that are set up but cannot run.", broken)
    pipeline.telemetry.gauge("toolcell.pool.sandboxes", "Sandboxes by state.", "", sandboxes)
    single(
        "config.applied",
        "1 while all of the latest configuration is in force.",
        lambda: int(not reloader.problem),
    )
    pipeline.telemetry.gauge(
        "toolcell.certificate.expiry_timestamp",
        "When the first certificate in a file under [server] expires.",
        "s",
        lambda: _earliest("setting", pipeline.policy.certificate_expiries()),
    )
    pipeline.telemetry.gauge(
        "toolcell.token.expiry_timestamp",
        "When the first of a caller's tokens that were not rotated expires.",
        "s",
        lambda: _earliest("caller", pipeline.policy.token_expiries()),
    )
