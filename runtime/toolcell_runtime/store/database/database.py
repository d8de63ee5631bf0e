"""What each part of an open store works with."""

from toolcell_runtime.store.database.chain import Chain
from toolcell_runtime.store.database.readers import Readers
from toolcell_runtime.store.database.writer import Writer
from toolcell_runtime.store.drivers import Driver
from toolcell_runtime.store.keys import BodyKeys


class Database:
    def __init__(self, driver: Driver, store_id: str, keys: BodyKeys, lease_seconds: float) -> None:
        self.driver = driver
        self.store_id = store_id
        self.keys = keys
        self.chain = Chain(driver, lease_seconds)
        self.writer = Writer(driver, self.chain)
        self._readers = Readers(driver)
        self.write = self.writer.write
        self.read = self._readers.read

    async def close(self) -> None:
        await self._readers.close()
        await self.writer.close()
