"""Copies a SQLite store while it is in use."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from toolcell_runtime.core.atomic import sync
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import keys, schema
from toolcell_runtime.store.blobs.placement import folder_beside, open_backend
from toolcell_runtime.store.config import DATABASE_FILE, KEYS_FOLDER, BucketConfig
from toolcell_runtime.store.drivers import Driver, Sqlite

_CHUNKS_AT_ONCE = 16


def back_up(
    driver: Driver,
    keys_folder: Path,
    target: Path,
    *,
    with_secrets: bool,
    bucket: BucketConfig | None = None,
) -> None:
    """Makes `target`, laid out as a state folder. It appears only once it is whole.

    VACUUM INTO leaves the copy out of WAL mode, which is how `copies` recognises a backup.
    """
    if not isinstance(driver, Sqlite):
        raise SetupError(
            f"Back up a PostgreSQL store with pg_dump, and keep a copy of {keys_folder} beside it."
        )
    if target.exists():
        raise SetupError(f"{target} exists. Name a new folder for the backup.")
    names = [keys.PUBLIC_KEYS, *([keys.BODY_KEYS, keys.SIGNING_KEY] if with_secrets else [])]
    try:
        with closing(driver.connect()) as db:
            if schema.revision(driver, db) is None:
                raise SetupError(f"There is no Toolcell store in {driver.name}.")
            draft = Path(tempfile.mkdtemp(prefix=f"{target.name}.partial-", dir=target.parent))
            try:
                (draft / DATABASE_FILE).touch(0o600)
                store_id = db.value("SELECT id FROM store")
                with folder_beside(driver, store_id).without_deletions():
                    db.run("VACUUM INTO ?", str(draft.absolute() / DATABASE_FILE))
                    _copy_chunks(driver, bucket, Sqlite(draft / DATABASE_FILE), store_id)
                # After the data, so that a key that was rotated in meanwhile is among them.
                (draft / KEYS_FOLDER).mkdir(0o700)
                for name in names:
                    with open(draft / KEYS_FOLDER / name, "wb", opener=keys.private) as copy:
                        copy.write((keys_folder / name).read_bytes())
                for path in (*draft.rglob("*"), draft):
                    sync(path)
                draft.rename(target)
                sync(target.parent)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except (driver.error, OSError) as error:
        raise SetupError(f"Cannot back up {driver.name} to {target}: {error}") from None


def _copy_chunks(
    original: Sqlite, bucket: BucketConfig | None, copy: Sqlite, store_id: str
) -> None:
    """Copies the chunks that the copied database uses, from wherever they are, to its folder."""
    sql = f"SELECT id FROM chunks WHERE uses > 0 AND id > ? ORDER BY id LIMIT {_CHUNKS_AT_ONCE}"
    target, last = folder_beside(copy, store_id), ""
    with closing(copy.connect()) as db, closing(open_backend(original, store_id, bucket)) as source:
        if not db.one(copy.has_table, "chunks"):
            return  # No runtime has migrated this store yet.
        while ids := [chunk_id for (chunk_id,) in db.all(sql, last)]:
            target.write(source.read(ids))
            last = ids[-1]
