"""The instances that share a store, and their leases."""

import logging
import time

from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, escaped, unescaped

_log = logging.getLogger(__name__)


class Instances:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._chain = database.chain
        self._lease_seconds = lease_seconds
        self._renewed = time.time()
        self._patient_until = 0.0

    async def advertise(self, address: str) -> None:
        self._chain.address = text = escaped(address)
        await self._database.write(
            lambda db: db.run("UPDATE instances SET address = ? WHERE id = ?", text, self._chain.id)
        )

    async def live(self) -> dict[str, str]:
        """Those whose lease has not been revoked, so that none is swept before it is fenced off."""
        rows = await self._database.read(
            lambda db: db.all("SELECT id, address FROM instances WHERE live = 1")
        )
        return {
            id_: unescaped(text) for id_, text in [(self._chain.id, self._chain.address), *rows]
        }

    async def renew(self) -> None:
        """Any write renews our lease. This one also revokes those that have expired."""
        for instance_id in await self._database.write(self._revoke_expired):
            _log.warning("The instance %s has let its lease expire.", instance_id)
        self._renewed = time.time()

    async def leave(self) -> None:
        """The last write: it gives up the lease."""
        await self._database.write(lambda db: self._chain.resign())

    def _revoke_expired(self, db: Connection) -> list[str]:
        # The wall clock, since it runs while a laptop sleeps. Whatever stopped us, sleep or an
        # outage of the database, probably stopped the others: they get one lease to come back.
        now = time.time()
        if now - self._renewed > self._lease_seconds * 2 / 3:
            self._patient_until = now + self._lease_seconds
        if now < self._patient_until:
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
