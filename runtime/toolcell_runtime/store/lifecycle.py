"""Opens a store, runs its background maintenance, and closes it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from toolcell_runtime.core.errors import RequestError, SetupError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.store import body_sizes, filing, keys, retention, schema
from toolcell_runtime.store.archives.archiver import Archiver
from toolcell_runtime.store.audit.checkpoints import Checkpoints
from toolcell_runtime.store.audit.log import AuditLog
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.blobs.placement import open_backend
from toolcell_runtime.store.config import BLOBS_FOLDER, StoreConfig
from toolcell_runtime.store.conversations import ConversationLog
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.database.keyring import Keyring, missing_keys, used_body_keys
from toolcell_runtime.store.database.leases import Leases
from toolcell_runtime.store.drivers import Driver, Sqlite
from toolcell_runtime.store.erasure.eraser import Eraser
from toolcell_runtime.store.ledger.journal import Journal
from toolcell_runtime.store.ledger.ledger import Ledger
from toolcell_runtime.store.restore import copies
from toolcell_runtime.store.restore.restores import UNCONFIRMED, Restores
from toolcell_runtime.store.saved_files import SavedFiles
from toolcell_runtime.store.spans import Spans
from toolcell_runtime.store.state import State
from toolcell_runtime.store.statistics import table as tool_totals
from toolcell_runtime.store.usage import UsageLog

_STATE_SECONDS = 1
_TIDY_SECONDS = 5
_KEYS_SECONDS = 10
_SPANS_SECONDS = 30
_BLOBS_SECONDS = 60
_RETENTION_SECONDS = 3600
_RETENTION_RETRY_SECONDS = 30

_Job = Callable[[], Awaitable[object]]
_log = logging.getLogger(__name__)


class Store:
    """An open store and its parts. `open_store` makes one, and holds its lease until it closes."""

    def __init__(
        self, database: Database, config: StoreConfig, home: Path, is_backup: bool
    ) -> None:
        keys_folder = config.keys_folder(home)
        self.id = database.store_id
        self.instance_id = database.chain.id
        self.people = database.people
        self._journal = Journal(database, home)
        self.ledger = Ledger(database, self._journal)
        self.blobs = BlobStore(database, open_backend(database.driver, self.id, config.s3))
        self.saved_files = SavedFiles(database)
        self.state = State(database)
        self.usage = UsageLog(database)
        self.eraser = Eraser(database, self.blobs, self._journal, config.lease_seconds)
        self.restores = Restores(
            database, self.ledger, self.state, self._journal, self.eraser, home, is_backup=is_backup
        )
        self.spans = Spans(database, keep=config.max_spans > 0)
        self.conversations = ConversationLog(database)
        self.private_paths = [
            keys_folder,
            *filter(None, [config.checkpoint_file, config.archive_folder]),
        ]
        """Files and folders that must never be mounted in a sandbox."""
        if isinstance(database.driver, Sqlite):
            self.private_paths += [database.driver.path, database.driver.path.parent / BLOBS_FOLDER]
        self.file_days = min(filter(None, (config.body_days, config.archive_days)), default=None)
        """How long calls' bodies and files are kept, or None if until an operator removes them."""
        self.retention_problem = ""
        """Why data that is due to be erased is still stored, or "" if none is."""
        self.database = database
        self._config = config
        self._tidied = database.chain.head
        self._leases = Leases(database, config.lease_seconds)
        self.advertise = self._leases.advertise
        self.live_instances = self._leases.live
        self.has_other_instances = self._leases.held_by_others
        self.headroom_bytes = database.driver.headroom_bytes
        self.keyring = Keyring(database, keys_folder)
        self.checkpoints = Checkpoints(database, self.keyring, config.checkpoint_file)
        self.audit = AuditLog(database, self.checkpoints, self.blobs)
        self.archiver = Archiver(
            database, self.checkpoints, self.blobs, self.restores, config, keys_folder
        )

    @property
    def problem(self) -> str:
        """Why no call can be recorded now, or "" if calls can."""
        return self.database.writer.problem or (UNCONFIRMED if self.restores.holding else "")

    async def _keep_lease(self) -> None:
        await self._leases.renew()
        self.saved_files.on_lease_renewed()
        await self.ledger.recover()

    async def tidy(self) -> None:
        """Does the work that calls leave for later, so that none of them waits for it."""
        with suppress(RequestError):
            await filing.file_ended_calls(self.database)
            await body_sizes.count_new(self.database)
        if self._tidied != self.database.chain.head:
            self._tidied = self.database.chain.head
            await self.database.read(self.database.driver.tidy)
            # So that this write, and not a call's, pays for restarting SQLite's log.
            await self._leases.renew()

    async def apply_retention(self) -> None:
        await retention.trim_spans(self.database, self._config)
        await retention.apply(self.database, self._config)
        await tool_totals.delete_old(self.database)
        await self.usage.delete_old(self._config.usage_days)
        await asyncio.to_thread(self._journal.remove_old)
        await self.blobs.release_erased()
        await self._delete_unused_files()
        await self.eraser.finish_interrupted()
        await self.archiver.apply_retention()

    async def _keep_applying_retention(self) -> None:
        """Begins at once, since a runtime that serves one command does not live for an hour."""
        while True:
            try:
                await self.apply_retention()
            except Exception as error:
                cause = self.database.writer.problem or error
                problem = f"Old data could not be removed, and it is being tried again: {cause}"
                if problem != self.retention_problem:
                    is_bug = not isinstance(error, RequestError | OSError)
                    _log.error("Retention is behind. %s", problem, exc_info=is_bug)
                self.retention_problem = problem
                await asyncio.sleep(_RETENTION_RETRY_SECONDS)
            else:
                if self.retention_problem:
                    _log.warning("Retention has caught up.")
                self.retention_problem = ""
                await asyncio.sleep(_RETENTION_SECONDS)

    async def _delete_unused_files(self) -> None:
        await self.saved_files.delete_expired()
        await self.blobs.delete_unused()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            await self.checkpoints.check_file()
            await self.keyring.refresh()
            await self._leases.renew()
            await self.ledger.recover()
            await self.state.refresh()
            await self.eraser.follow()
        except RequestError as error:
            name, problem = self.database.driver.name, self.database.writer.problem
            raise SetupError(f"Cannot use the store ({name}): {problem or error}") from None
        jobs: list[tuple[float, _Job]] = [
            (self._config.lease_seconds / 3, self._keep_lease),
            (_STATE_SECONDS, self.state.refresh),
            (_STATE_SECONDS, self.eraser.follow),
            (_KEYS_SECONDS, self.keyring.refresh),
            (_TIDY_SECONDS, self.tidy),
            (self._config.checkpoint_seconds, self.checkpoints.publish),
            (_SPANS_SECONDS, partial(retention.trim_spans, self.database, self._config)),
            (_BLOBS_SECONDS, self._delete_unused_files),
        ]
        tasks = TaskSet()
        for seconds, job in jobs:
            tasks.start(_every(seconds, job))
        tasks.start(self._keep_applying_retention())
        try:
            yield
        finally:
            await tasks.cancel()
            await self.blobs.close()
            # If the store cannot be written, the lease expires and another instance does this.
            with suppress(RequestError):
                await self.ledger.recover(closing=True)
                with suppress(RequestError):
                    await self.checkpoints.close_chain()
                await filing.file_ended_calls(self.database)
                await body_sizes.count_new(self.database)
                await self._leases.release()


@asynccontextmanager
async def open_store(config: StoreConfig, home: Path) -> AsyncIterator[Store]:
    driver, keys_folder = config.driver(home), config.keys_folder(home)
    store_id, body_keys, is_backup = await asyncio.to_thread(_prepare, driver, config, keys_folder)
    database = Database(driver, store_id, body_keys, config.lease_seconds)
    try:
        store = Store(database, config, home, is_backup)
        async with store._running():
            yield store
    finally:
        await database.close()


def _prepare(
    driver: Driver, config: StoreConfig, keys_folder: Path
) -> tuple[str, keys.BodyKeys, bool]:
    _check_checkpoint_file(config.checkpoint_file, driver, keys_folder)
    try:
        copies.mark_if_backup(driver)
        schema.make_current(driver)
        with closing(driver.connect()) as db:
            store_id = db.value("SELECT id FROM store")
            is_backup = copies.is_backup(driver, db)
            needed = used_body_keys(db) - set(config.retired_body_keys)
    except (driver.error, OSError) as error:
        raise SetupError(f"Cannot open the store ({driver.name}): {error}") from None
    if needed and not (keys_folder / keys.BODY_KEYS).exists():
        raise missing_keys(keys_folder / keys.BODY_KEYS, needed)
    if needed and not (signing := keys_folder / keys.SIGNING_KEY).exists():
        _log.warning(
            "%s is missing, so a new signing key is made. Give verifiers the output of "
            "`toolcell audit public-key` again.",
            signing,
        )
    keys.make_missing(keys_folder)
    body_keys = keys.BodyKeys(keys_folder, config.retired_body_keys)
    if kept := sorted(body_keys.keys.keys() & config.retired_body_keys):
        raise SetupError(
            f"store.retired_body_keys lists {kept[0]}, but that key is still on line "
            f"{list(body_keys.keys).index(kept[0]) + 1} of {body_keys.path}, so its data can still "
            "be read. Remove the key from that file, or its id from the list."
        )
    return store_id, body_keys, is_backup


def _check_checkpoint_file(file: Path | None, driver: Driver, keys_folder: Path) -> None:
    own = [keys_folder / name for name in (keys.BODY_KEYS, keys.SIGNING_KEY, keys.PUBLIC_KEYS)]
    if isinstance(driver, Sqlite):
        own.append(driver.path)
    if file and file.resolve() in map(Path.resolve, own):
        raise SetupError(
            f"store.checkpoint_file names {file}, one of the store's own files, which checkpoints "
            "would damage. Name a file of its own."
        )


async def _every(seconds: float, job: _Job) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await job()
        except RequestError:
            pass  # The cause is in the log already, and the next round tries again.
        except SetupError as error:
            _log.error("%s", error)
        except Exception:
            _log.exception("The store's background maintenance failed.")
