"""Chooses where a store's chunks are kept."""

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store.blobs.backends import Backend, Folder, Table
from toolcell_runtime.store.config import BLOBS_FOLDER, BucketConfig
from toolcell_runtime.store.drivers import Driver, Sqlite


def folder_beside(database: Sqlite, store_id: str) -> Folder:
    """Named for the store, since two databases can share a folder."""
    return Folder(database.path.parent / BLOBS_FOLDER / store_id)


def open_backend(driver: Driver, store_id: str, bucket: BucketConfig | None) -> Backend:
    """The bucket if there is one. Otherwise a folder beside SQLite, or a table in PostgreSQL."""
    default = folder_beside(driver, store_id) if isinstance(driver, Sqlite) else Table(driver)
    if not bucket:
        return default
    try:
        from toolcell_runtime.store.blobs.s3 import Bucket
    except ImportError:
        raise SetupError("[store.s3] needs: pip install 'toolcell[s3]'") from None
    return Bucket(bucket, store_id, default)
