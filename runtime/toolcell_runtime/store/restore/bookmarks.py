"""Bookmarks: files in the state folder with each instance's last entry and shared state.

A store that lacks a bookmarked entry has been restored. The position is in the file's name, so
copying an older state folder over this one cannot overwrite it.
"""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import keys
from toolcell_runtime.store.database.chain import START, entry_id
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, Driver
from toolcell_runtime.store.state import Records

FOLDER = "bookmarks"

_NAME = re.compile(r"(\d+)-(\w+)-(\w+)-(\d+)-(\w+)")
_CONTEXT = b"bookmark"


@dataclass(frozen=True, order=True)
class Bookmark:
    time_unix_nano: int
    database: str
    """A digest of the database's name, since a store and a copy may share a state folder."""
    chain: str
    sequence: int
    hash: str

    @property
    def name(self) -> str:
        return f"{self.time_unix_nano}-{self.database}-{self.chain}-{self.sequence}-{self.hash}"

    def is_in(self, db: Connection) -> bool:
        number = db.value("SELECT number FROM instances WHERE id = ?", self.chain)
        if number is None or not self.sequence:
            return number is not None
        sql = "SELECT 1 FROM entries WHERE id = ? AND hash = ?"
        if db.one(sql, entry_id(number, self.sequence), digest := bytes.fromhex(self.hash)):
            return True
        # Asked second, since an entry is deleted only after its chain's cut has passed it.
        sql = "SELECT sequence, hash FROM archived_chains WHERE number = ?"
        cut = db.one(sql, number) or START
        return self.sequence < cut[0] or (self.sequence, digest) == cut


def of_database(home: Path, store_id: str, driver: Driver) -> list[Bookmark]:
    """The bookmarks made for this database, without those made for a copy of it."""
    return [each for each in _listed(home / FOLDER / store_id) if each.database == _digest(driver)]


def _listed(folder: Path) -> list[Bookmark]:
    names = (_NAME.fullmatch(path.name) for path in folder.glob("*"))
    return sorted(Bookmark(int(m[1]), m[2], m[3], int(m[4]), m[5]) for m in names if m)


def _digest(driver: Driver) -> str:
    return sha256(driver.name.encode()).hexdigest()[:16]


class Bookmarks:
    """One store's bookmarks in one state folder. Each instance keeps one there, and moves it."""

    def __init__(self, database: Database, home: Path) -> None:
        self.database_digest = _digest(database.driver)
        self._database = database
        self._folder = home / FOLDER / database.store_id
        self._own: Bookmark | None = None
        self._own_state: Records | None = None

    def all(self) -> list[Bookmark]:
        """Oldest first."""
        return _listed(self._folder)

    def state_at(self, bookmark: Bookmark) -> Records | None:
        """None if the file is gone or damaged, or its key is missing."""
        with suppress(FileNotFoundError, RequestError):
            sealed = (self._folder / bookmark.name).read_bytes()
            if text := self._database.keys.open(sealed, _CONTEXT):
                state: Records = json.loads(text)
                return state
        return None

    def advance(self, state: Records) -> None:
        """Moves this instance's bookmark to its chain's head."""
        chain, old = self._database.chain, self._own
        sequence, digest = chain.head
        same_state = state is self._own_state
        if old and same_state and old.hash == digest.hex():
            return
        new = Bookmark(time.time_ns(), self.database_digest, chain.id, sequence, digest.hex())
        if old and same_state and (self._folder / old.name).exists():
            (self._folder / old.name).rename(self._folder / new.name)
        else:
            self._folder.parent.mkdir(0o700, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            draft = self._folder / f"{chain.id}.new"
            with open(draft, "wb", opener=keys.private) as file:
                file.write(self._database.keys.seal(json.dumps(state).encode(), _CONTEXT))
            draft.rename(self._folder / new.name)
            if old:
                self.remove(old)
        self._own, self._own_state = new, state

    def remove(self, bookmark: Bookmark) -> None:
        (self._folder / bookmark.name).unlink(missing_ok=True)
