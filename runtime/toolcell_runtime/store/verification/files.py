"""Checks the contents of files, in a store or an export, against the hashes in their bodies."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256

from toolcell.v1.call_pb2 import File
from toolcell.v1.record_pb2 import OutcomeBody, RequestBody
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import saved_files
from toolcell_runtime.store.audit import lines
from toolcell_runtime.store.blobs import index
from toolcell_runtime.store.blobs.backends import Backend
from toolcell_runtime.store.blobs.reading import KeyRetired, read_files
from toolcell_runtime.store.drivers import Connection, Driver
from toolcell_runtime.store.keys import BodyKeys
from toolcell_runtime.store.ledger import records
from toolcell_runtime.store.verification.report import VerificationReport


class StoredFileChecker:
    """Reads each body's blob in full. `db` sees one snapshot, but the chunks are read live."""

    def __init__(
        self,
        driver: Driver,
        db: Connection,
        backend: Backend,
        keys: BodyKeys | None,
        report: VerificationReport,
    ) -> None:
        self._driver = driver
        self._db = db
        self._backend = backend
        self._keys = keys
        self._report = report

    def flaw(self, entry_id: int, body: RequestBody | OutcomeBody) -> str:
        if not (body.blob_id and self._keys):
            return ""
        kept = "SELECT 1 FROM blobs WHERE id = ? AND entry = ? AND expires IS NULL"
        if not self._db.one(kept, body.blob_id, entry_id):
            return "the table of blobs does not keep its files"
        return self._blob_flaw(body.blob_id, records.files_of(body))

    def check_saved_files(self) -> None:
        """Those of workspaces and snapshots, which no entry commits to."""
        if not (self._keys and self._db.one(self._driver.has_table, "saved_files")):
            return
        sql = f"SELECT {saved_files.COLUMNS} FROM saved_files WHERE id > ? ORDER BY id LIMIT 500"
        last = ""
        while rows := self._db.all(sql, last):
            for row in rows:
                last = row[0]
                try:
                    saved = saved_files.parse(self._keys, row)
                    flaw = saved.blob_id and self._blob_flaw(saved.blob_id, [saved.archive])
                except RequestError:
                    flaw = "its record has been changed"
                if flaw:
                    self._report.add(f"the saved workspace or snapshot {last}: {flaw}")

    def _blob_flaw(self, blob_id: str, files: Sequence[File]) -> str:
        assert self._keys
        ids = index.chunk_ids(self._db, blob_id) or []
        try:
            deque(read_files(self._backend, self._keys, ids, files), maxlen=0)
        except KeyRetired:
            self._report.unchecked_bodies += 1
        except RequestError as error:
            if not (ids and self._deleted_meanwhile(blob_id)):
                return f"its files cannot be read. {error}".removesuffix(".")
        else:
            self._report.files += len(files)
        return ""

    def _deleted_meanwhile(self, blob_id: str) -> bool:
        with closing(self._driver.connect()) as now:
            return not index.chunk_ids(now, blob_id)


class ExportedFileChecker:
    """Checks the `file` lines that follow an entry. They hold all of its files, or none."""

    def __init__(self, report: VerificationReport) -> None:
        self._report = report
        self._place = "", 0
        self._waiting: deque[File] = deque()
        self._begun = False
        self._digest, self._size = sha256(), 0

    def expect(self, entry: lines.FullEntry, files: Sequence[File]) -> None:
        self._place = entry.chain, entry.sequence
        self._waiting.extend(file for file in files if file.size)

    def add(self, where: str, line: lines.FileData) -> None:
        if not self._waiting or line.path != self._waiting[0].path:
            self._report.add(f"{where} is misplaced")
            return
        self._begun = True
        self._digest.update(line.data)
        self._size += len(line.data)
        if self._size >= self._waiting[0].size:
            if self._digest.hexdigest() == self._waiting.popleft().sha256:
                self._report.files += 1
            else:
                self._report.add("one of its files does not have its recorded hash", *self._place)
            self._digest, self._size = sha256(), 0

    def finish(self) -> None:
        """No more lines of this entry's files follow."""
        if self._begun and self._waiting:
            self._report.add("its files are cut short", *self._place)
        self._waiting.clear()
        self._begun, self._digest, self._size = False, sha256(), 0
