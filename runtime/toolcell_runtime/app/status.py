"""How this replica is doing, as a status report and as health checks."""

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
            token_warnings=warnings(self.token_expiries()),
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
        return [*self.ports.expiries(), *self.token_expiries()]

    def token_expiries(self) -> list[Expiry]:
        return token_expiries(self.live.current.policy.access)
