"""Files in the state folder that list the calls which were started with a request_id.

A restored store has forgotten the request ids that were used after its backup. The journal is kept
outside the store, so that they can be put back. Each instance writes one file a day, with one
encrypted record on each line. A record holds no arguments, only their fingerprint.

Erasing a person overwrites each of their lines with "#" and a hash of its request id. The file
`erased` lists their pseudonyms, so that they can be erased again from a restored store.
"""

import base64
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from toolcell.v1.record_pb2 import Intent
from toolcell_runtime.core.atomic import sync
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.store import keys
from toolcell_runtime.store.database.database import Database

FOLDER = "journal"
KEPT_DAYS = 7

_CONTEXT = b"journal"
_ERASED_FILE = "erased"
_PAGE = 500
# Begins a record, before the request's hash. Earlier records begin with the fingerprint's length.
_WITH_HASH = b"\xff"
_HASH_BYTES = 32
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
    request_hash: bytes
    """As the table `calls` has it. Empty in a record from before pseudonyms."""


@dataclass
class Page:
    """Some lines of one file."""

    path: Path
    calls: list[StartedCall] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)
    """The offset and length of each call's line."""
    spent: list[bytes] = field(default_factory=list)
    """The hashes in the lines that have been erased."""

    def replace(self, hashes: Sequence[bytes | None]) -> None:
        """Erases each call that is given a hash. In place, since the file may be appended to."""
        if not any(hashes):
            return
        with suppress(FileNotFoundError), self.path.open("r+b", buffering=0) as file:
            for (offset, length), kept in zip(self.places, hashes, strict=True):
                if kept:
                    os.pwrite(file.fileno(), (b"#" + base64.b64encode(kept)).ljust(length), offset)
            os.fsync(file.fileno())


class Journal:
    """One store's journal in one state folder."""

    def __init__(self, database: Database, home: Path) -> None:
        self._database = database
        self._folder = home / FOLDER / database.store_id

    def append(self, intent: Intent, fingerprint: bytes, request_hash: bytes) -> None:
        """Raises RequestError if the record cannot be written. It does not wait for the disk."""
        kept = Intent(**{name: getattr(intent, name) for name in _KEPT_FIELDS})
        record = _WITH_HASH + request_hash + bytes([len(fingerprint)]) + fingerprint
        record += kept.SerializeToString()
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

    def pages(self) -> Iterator[Page]:
        """Every record that can be read. The log says how many cannot."""
        for path in self._files():
            page, offset, unreadable = Page(path), 0, 0
            with suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    place, offset = (offset, len(line.rstrip(b"\n"))), offset + len(line)
                    found = self._parse(line.strip())
                    if isinstance(found, StartedCall):
                        page.calls.append(found)
                        page.places.append(place)
                    elif found:
                        page.spent.append(found)
                    else:
                        unreadable += not line.isspace()
                    if len(page.calls) + len(page.spent) == _PAGE:
                        yield page
                        page = Page(path)
            yield page
            if unreadable:
                _log.warning("%s has records that cannot be read: %d.", path, unreadable)

    def erased(self) -> set[str]:
        """The pseudonyms of the people who have been erased from this journal."""
        with suppress(FileNotFoundError):
            return set((self._folder / _ERASED_FILE).read_text(errors="replace").split())
        return set()

    def add_erased(self, pseudonyms: Iterable[str]) -> None:
        self._make_folder()
        with open(path := self._folder / _ERASED_FILE, "a", opener=keys.private) as file:
            file.write("".join(f"\n{each}" for each in sorted(pseudonyms)))
        sync(path)
        sync(self._folder)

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

    def _parse(self, line: bytes) -> StartedCall | bytes | None:
        with suppress(ValueError, RequestError):
            if line.startswith(b"#"):
                return base64.b64decode(line[1:], validate=True)
            if line and (record := self._database.keys.open(base64.b64decode(line), _CONTEXT)):
                start = 1 + _HASH_BYTES if record.startswith(_WITH_HASH) else 0
                end = start + 1 + record[start]
                intent = Intent.FromString(record[end:])
                return StartedCall(intent, record[start + 1 : end], record[1:start])
        return None


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))
