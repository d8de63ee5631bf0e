"""Finds faults in the store's set-up that would otherwise show only when they cost something."""

import asyncio
import logging
from contextlib import closing, suppress

from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import Store
from toolcell_runtime.store.blobs.placement import open_backend
from toolcell_runtime.store.config import BucketConfig

_PAUSE_SECONDS = 30
# Each check of a bucket writes an object, so a bucket that works is checked less often.
_PAUSES_FOR_A_WORKING_BUCKET = 20

log = logging.getLogger(__name__)


class StoreChecks:
    """Checks the bucket for files, and how PostgreSQL replicates. A finding refuses no call."""

    def __init__(self, store: Store, bucket: BucketConfig | None) -> None:
        self.bucket_problem = ""
        self.failover_risk = ""
        self._store = store
        self._bucket = bucket
        self._bucket_was_checked = False
        self._checking_bucket = asyncio.Lock()

    async def watch(self) -> None:
        while True:
            await self._check_bucket()
            for _ in range(1 if self.bucket_problem else _PAUSES_FOR_A_WORKING_BUCKET):
                await self._check_replication()
                await asyncio.sleep(_PAUSE_SECONDS)

    async def refresh(self) -> None:
        """For a status report. It waits for the bucket only if nothing is known of it yet."""
        if not self._bucket_was_checked:
            await self._check_bucket(only_once=True)
        if not self._store.problem:
            await self._check_replication()

    async def _check_replication(self) -> None:
        database = self._store.database
        with suppress(RequestError):  # The store's own problem says more.
            risk = await database.read(database.driver.failover_risk)
            if risk and risk != self.failover_risk:
                log.warning("%s", risk)
            self.failover_risk = risk

    async def _check_bucket(self, only_once: bool = False) -> None:
        async with self._checking_bucket:
            if not self._bucket or (only_once and self._bucket_was_checked):
                return
            problem = await asyncio.to_thread(self._try_bucket, self._bucket)
            if problem and not self.bucket_problem:
                log.error("%s", problem)
            self.bucket_problem, self._bucket_was_checked = problem, True

    def _try_bucket(self, bucket: BucketConfig) -> str:
        try:
            with closing(open_backend(self._store.database.driver, self._store.id, bucket)) as used:
                used.check()
        except OSError as error:
            return (
                f"The bucket {bucket.bucket} cannot be used, so calls with files fail. Check "
                f"[store.s3], and that the credentials may list, put, get and delete: {error}"
            )
        return ""
