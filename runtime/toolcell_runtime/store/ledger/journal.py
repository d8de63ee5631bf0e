"""Files in the state folder that list the calls which were started with a request_id.

A restored store has forgotten the request ids that were used after its backup. The journal is kept
outside the store, so that they can be put back. Each instance writes one file a day, with one
encrypted record on each line. A record holds no arguments, only their fingerprint.
"""

import base64
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from toolcell.v1.record_pb2 import Intent
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.store import keys
from toolcell_runtime.store.database.database import Database

FOLDER = "journal"
KEPT_DAYS = 7

_CONTEXT = b"journal"
# The tool's version and the policy's decision are left out: a restored store may lack the entries
# that explain them.
_KEPT_FIELDS = (
    *("call_id", "tool", "caller", "end_user", "acting_service", "request_id"),
    *("time_unix_nano", "trace_id", "span_id", "conversation_id"),
)

_log = logging.getLogger(__name__)


class StartedCall(NamedTuple):
    intent: Intent
    fingerprint: bytes


class Journal:
    """One store's journal in one state folder."""

    def __init__(self, database: Database, home: Path) -> None:
        self._database = database
        self._folder = home / FOLDER / database.store_id

    def append(self, intent: Intent, fingerprint: bytes) -> None:
        """Raises RequestError if the record cannot be written. It does not wait for the disk."""
        kept = Intent(**{name: getattr(intent, name) for name in _KEPT_FIELDS})
        record = bytes([len(fingerprint)]) + fingerprint + kept.SerializeToString()
        line = base64.b64encode(self._database.keys.seal(record, _CONTEXT))
        path = self._folder / f"{_date(time.time())}-{self._database.chain.id}.calls"
        try:
            self._make_folder()
            with open(path, "ab", opener=keys.private) as file:
                # The newline comes first, so that a write that was cut short spoils no later one.
                file.write(b"\n" + line)
        except OSError as error:
            _log.error("The journal of request ids cannot be written: %s", error)
            message = "The request_id cannot be recorded. The runtime's log has the cause."
            raise unavailable("LEDGER_UNAVAILABLE", message) from None

    def read(self) -> Iterator[StartedCall]:
        """Every record that can be read. The log says how many cannot."""
        for path in self._files():
            unreadable = 0
            with suppress(FileNotFoundError), path.open("rb") as file:
                for line in filter(None, map(bytes.strip, file)):
                    if started := self._parse(line):
                        yield started
                    else:
                        unreadable += 1
            if unreadable:
                _log.warning("%s has records that cannot be read: %d.", path, unreadable)

    def was_replayed(self, restore: int) -> bool:
        """Whether the store has been given these calls since the restore at that time."""
        return (self._folder / f"{restore}.replayed").exists()

    def mark_replayed(self, restore: int) -> None:
        self._make_folder()
        (self._folder / f"{restore}.replayed").touch(0o600)

    def remove_old(self) -> None:
        oldest = _date(time.time() - KEPT_DAYS * 86_400)
        for path in self._files():
            if path.name < oldest:
                path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.calls"))

    def _make_folder(self) -> None:
        if not self._folder.exists():
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)

    def _parse(self, line: bytes) -> StartedCall | None:
        with suppress(ValueError, RequestError):
            if record := self._database.keys.open(base64.b64decode(line), _CONTEXT):
                end = 1 + record[0]
                return StartedCall(Intent.FromString(record[end:]), record[1:end])
        return None


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))
