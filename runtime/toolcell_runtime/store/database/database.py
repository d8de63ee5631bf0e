"""The open database, which every other part of the store reads and writes through."""

from collections.abc import Mapping
from typing import Any

from toolcell_runtime.store.database.chain import Chain
from toolcell_runtime.store.database.readers import Readers
from toolcell_runtime.store.database.writer import Writer
from toolcell_runtime.store.drivers import Driver, Row
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.people import People


class Database:
    """Owned by the Store. `read` and `write` run a function of a connection, off the event loop."""

    def __init__(self, driver: Driver, store_id: str, keys: BodyKeys, lease_seconds: float) -> None:
        self.driver = driver
        self.store_id = store_id
        self.keys = keys
        self.chain = Chain(driver, lease_seconds)
        self.writer = Writer(driver, self.chain)
        self._readers = Readers(driver)
        self.write = self.writer.write
        self.read = self._readers.read
        self.people = People(self.read, self.write)

    async def query(self, sql: str, *values: object) -> list[Row]:
        return await self.read(lambda db: db.all(sql, *values))

    async def execute(self, sql: str, *values: object) -> int:
        """Returns how many rows changed, once the change is durable."""
        return await self.write(lambda db: db.run(sql, *values))

    async def record_event(self, kind: str, actor: str, details: Mapping[str, Any]) -> None:
        await self.write(lambda db: self.chain.append_event(db, kind, details, actor))

    async def close(self) -> None:
        await self._readers.close()
        await self.writer.close()
