"""The metrics that say how this replica is doing just now."""

from collections.abc import Callable, Iterable, Iterator

from toolcell_runtime.app.status import Monitor
from toolcell_runtime.credentials.expiry import Expiry
from toolcell_runtime.telemetry import Telemetry


def add_gauges(monitor: Monitor, telemetry: Telemetry) -> None:
    runner, pool = monitor.runner, monitor.pool

    def broken() -> int:
        failing = sum(bool(counts.problem) for counts in pool.status().tools.values())
        return len(monitor.live.current.catalog.problems) + failing

    def sandboxes() -> Iterator[tuple[float, dict[str, str]]]:
        for name, counts in pool.status().tools.items():
            for state in ("warm", "starting", "busy"):
                yield getattr(counts, state), {"toolcell.tool.name": name, "state": state}

    def single(name: str, description: str, read: Callable[[], float]) -> None:
        telemetry.gauge(f"toolcell.{name}", description, "", lambda: [(int(read()), {})])

    single("queue.depth", "Calls that wait for their turn.", lambda: runner.admission.queued)
    single("calls.running", "Calls that are running.", lambda: runner.admission.running)
    single("workspaces.open", "Workspaces that are open.", lambda: len(runner.workspaces.running))
    single("engine.up", "1 if sandboxes can start.", lambda: not pool.status().engine_problem)
    single("tools.broken", "Tools that are set up but cannot run.", broken)
    single(
        "config.applied",
        "1 while all of the latest configuration is in force.",
        lambda: not monitor.reloader.problem,
    )
    single(
        "retention.behind",
        "1 while data that is due to be erased could not be.",
        lambda: bool(monitor.store.retention_problem),
    )
    single(
        "bucket.failing",
        "1 while the bucket for files cannot be used.",
        lambda: bool(monitor.checks.bucket_problem),
    )
    single(
        "store.asynchronous",
        "1 while PostgreSQL has a standby that commits do not wait for.",
        lambda: bool(monitor.checks.failover_risk),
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
        lambda: [(int(not why), {"issuer": url}) for url, why in monitor.issuers.problems()],
    )
    telemetry.gauge(
        "toolcell.certificate.expiry_timestamp",
        "When the first certificate in a file under [server] expires.",
        "s",
        lambda: _earliest("setting", monitor.ports.expiries()),
    )
    telemetry.gauge(
        "toolcell.token.expiry_timestamp",
        "When the first of a caller's tokens that were not rotated expires.",
        "s",
        lambda: _earliest("caller", monitor.token_expiries()),
    )


def _earliest(label: str, expiries: Iterable[Expiry]) -> list[tuple[float, dict[str, str]]]:
    latest_first = sorted(expiries, key=lambda expiry: -expiry.expires)
    earliest = {expiry.label: expiry.expires for expiry in latest_first}
    return [(expires, {label: value}) for value, expires in earliest.items()]
