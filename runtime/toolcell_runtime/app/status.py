"""How this replica is doing, as a status report, as health checks and as gauges."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from toolcell.v1 import status_pb2
from toolcell_runtime.app.reloading import Reloader
from toolcell_runtime.app.store_checks import StoreChecks
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.credentials.expiry import Expiry, token_expiries, warnings
from toolcell_runtime.credentials.issuers import Issuers
from toolcell_runtime.images.code_tools import full_description
from toolcell_runtime.sandbox import Pool
from toolcell_runtime.server.ports import Ports
from toolcell_runtime.store import Store
from toolcell_runtime.telemetry import Telemetry


@dataclass(frozen=True)
class Monitor:
    """Reads the state of the runtime's parts. It changes none of them."""

    live: LiveSnapshot
    runner: CallRunner
    reloader: Reloader
    pool: Pool
    store: Store
    checks: StoreChecks
    ports: Ports
    issuers: Issuers

    async def report(self) -> status_pb2.GetStatusResponse:
        await self.live.reload_if_changed()
        await self.checks.refresh()
        pool, catalog = self.pool.status(), self.live.current.catalog
        meter = self.runner.quotas.meter
        reply = status_pb2.GetStatusResponse(
            instance_id=self.store.instance_id,
            engine_problem=pool.engine_problem,
            config_problem=self.reloader.problem,
            store_problem=self.store.problem or self.runner.quotas.store_problem,
            store_bytes=meter.store_bytes if meter.store_cap else 0,
            store_cap_bytes=meter.store_cap,
            retention_problem=self.store.retention_problem,
            bucket_problem=self.checks.bucket_problem,
            failover_risk=self.checks.failover_risk,
            certificate_problems=warnings(self.ports.expiries()),
            token_warnings=warnings(self._token_expiries()),
            issuer_problems=[why for _, why in self.issuers.problems() if why],
            stopping=self.runner.draining,
            running=self.runner.admission.running,
            queued=self.runner.admission.queued,
            workspaces=len(self.runner.workspaces.running),
            problems={**catalog.problems, **catalog.missing},
            notices=catalog.notices,
            advice=pool.advice,
        )
        for name, tool in catalog.tools.items():
            reply.tools.add(
                name=name,
                description=full_description(
                    tool.contract.description, tool.contract.folder, catalog.images
                ),
                version=tool.version,
                image=tool.program.image,
                grant_json=tool.grant_json,
                engine=self.pool.engine_for(tool.spec),
                **(counts._asdict() if (counts := pool.tools.get(tool.spec.tool)) else {}),
            )
        return reply

    def is_well(self, tool: str) -> bool | None:
        """Whether calls can run now: of this tool, or of any if it is "". None if it is unknown."""
        pool, catalog = self.pool.status(), self.live.current.catalog
        well = not (self.runner.draining or pool.engine_problem or self.store.problem)
        if not tool:
            return well
        if tool not in catalog.tools:
            return False if tool in catalog.problems else None
        counts = pool.tools.get(catalog.tools[tool].spec.tool)
        return well and not (counts and counts.problem)

    def expiries(self) -> list[Expiry]:
        return [*self.ports.expiries(), *self._token_expiries()]

    def add_gauges(self, telemetry: Telemetry) -> None:
        runner, pool = self.runner, self.pool

        def broken() -> int:
            failing = sum(bool(counts.problem) for counts in pool.status().tools.values())
            return len(self.live.current.catalog.problems) + failing

        def sandboxes() -> Iterator[tuple[float, dict[str, str]]]:
            for name, counts in pool.status().tools.items():
                for state in ("warm", "starting", "busy"):
                    yield getattr(counts, state), {"toolcell.tool.name": name, "state": state}

        def single(name: str, description: str, read: Callable[[], float]) -> None:
            telemetry.gauge(f"toolcell.{name}", description, "", lambda: [(int(read()), {})])

        single("queue.depth", "Calls that wait for their turn.", lambda: runner.admission.queued)
        single("calls.running", "Calls that are running.", lambda: runner.admission.running)
        single(
            "workspaces.open", "Workspaces that are open.", lambda: len(runner.workspaces.running)
        )
        single("engine.up", "1 if sandboxes can start.", lambda: not pool.status().engine_problem)
        single("tools.broken", "Tools that are set up but cannot run.", broken)
        single(
            "config.applied",
            "1 while all of the latest configuration is in force.",
            lambda: not self.reloader.problem,
        )
        single(
            "retention.behind",
            "1 while data that is due to be erased could not be.",
            lambda: bool(self.store.retention_problem),
        )
        single(
            "bucket.failing",
            "1 while the bucket for files cannot be used.",
            lambda: bool(self.checks.bucket_problem),
        )
        single(
            "store.asynchronous",
            "1 while PostgreSQL has a standby that commits do not wait for.",
            lambda: bool(self.checks.failover_risk),
        )
        meter = runner.quotas.meter
        telemetry.gauge(
            "toolcell.store.size",
            "What the store holds, while it has a cap.",
            "By",
            lambda: [(meter.store_bytes, {})] if meter.store_cap else [],
        )
        telemetry.gauge(
            "toolcell.store.cap",
            "The size at which the store takes no new calls.",
            "By",
            lambda: [(meter.store_cap, {})] if meter.store_cap else [],
        )
        telemetry.gauge("toolcell.pool.sandboxes", "Sandboxes by state.", "", sandboxes)
        telemetry.gauge(
            "toolcell.issuer.up",
            "0 while an OIDC issuer's keys cannot be fetched.",
            "",
            lambda: [(int(not why), {"issuer": url}) for url, why in self.issuers.problems()],
        )
        telemetry.gauge(
            "toolcell.certificate.expiry_timestamp",
            "When the first certificate in a file under [server] expires.",
            "s",
            lambda: _earliest("setting", self.ports.expiries()),
        )
        telemetry.gauge(
            "toolcell.token.expiry_timestamp",
            "When the first of a caller's tokens that were not rotated expires.",
            "s",
            lambda: _earliest("caller", self._token_expiries()),
        )

    def _token_expiries(self) -> list[Expiry]:
        return token_expiries(self.live.current.policy.access)


def _earliest(label: str, expiries: Iterable[Expiry]) -> list[tuple[float, dict[str, str]]]:
    latest_first = sorted(expiries, key=lambda expiry: -expiry.expires)
    earliest = {expiry.label: expiry.expires for expiry in latest_first}
    return [(expires, {label: value}) for value, expires in earliest.items()]
