"""Leases, by which the instances that share a store know which of them are alive."""

import logging
import time

from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, escaped, unescaped

_log = logging.getLogger(__name__)


class Leases:
    """Renews this instance's lease, and revokes the expired leases of others."""

    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._chain = database.chain
        self._lease_seconds = lease_seconds
        self._renewed = time.time()
        self._grace_ends = 0.0

    async def advertise(self, address: str) -> None:
        self._chain.address = text = escaped(address)
        sql = "UPDATE instances SET address = ? WHERE id = ?"
        await self._database.execute(sql, text, self._chain.id)

    async def live(self) -> dict[str, str]:
        """Addresses by id. An instance is live until its lease is revoked, even if expired."""
        rows = await self._database.query("SELECT id, address FROM instances WHERE live = 1")
        own = self._chain.id, self._chain.address
        return {instance_id: unescaped(address) for instance_id, address in (own, *rows)}

    async def held_by_others(self) -> bool:
        """Whether another instance holds a lease that has not expired."""
        now = self._database.driver.now
        sql = f"SELECT id FROM instances WHERE live = 1 AND expires >= {now} AND id <> ?"
        return bool(await self._database.query(sql, self._chain.id))

    async def renew(self) -> None:
        """Any write renews our lease. This one also revokes those that have expired."""
        for instance_id in await self._database.write(self._revoke_expired):
            _log.warning("The instance %s has let its lease expire.", instance_id)
        self._renewed = time.time()

    async def release(self) -> None:
        """The last write: it gives up the lease."""
        await self._database.write(lambda db: self._chain.release_lease())

    def _revoke_expired(self, db: Connection) -> list[str]:
        # The wall clock, since it runs while a laptop sleeps. Whatever stopped us, sleep or an
        # outage of the database, probably stopped the others: they get one lease to come back.
        now = time.time()
        if now - self._renewed > self._lease_seconds * 2 / 3:
            self._grace_ends = now + self._lease_seconds
        if now < self._grace_ends:
            return []
        driver = self._database.driver
        rows = db.all(
            f"SELECT id FROM instances WHERE live = 1 AND expires < {driver.now} AND number <> ?"
            f" {driver.skip_locked}",
            self._chain.number,
        )
        for (instance_id,) in rows:
            db.run("UPDATE instances SET live = 0 WHERE id = ?", instance_id)
            self._chain.append_event(db, "lease.revoked", {"instance": instance_id})
        return [instance_id for (instance_id,) in rows]
