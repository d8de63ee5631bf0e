"""The table of people: the pseudonym and the key of each end user, and of each sign-in.

The rest of the store names a person only by pseudonym. Erasure destroys the key and the name here,
after which nothing leads from the pseudonym to the person.

The rules:
- A write that stores something for a person checks, in its transaction, that their erasure has not
  begun, and locks their row. So a stale cache costs a retry and never stores anything.
- The column `erasure` is set when an erasure begins, and `key` is cleared when it ends.
"""

import asyncio
import hmac
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.core.people import SIGNED_IN, is_signed_in, person
from toolcell_runtime.store.drivers import Connection, Row, batches, indexed, placeholders
from toolcell_runtime.store.keys import damaged

ERASING, ERASED = "person.erasing", "person.erased"
"""The events with which an erasure begins and ends."""

UNLINKED = "erased"
"""In `calls.end_user`, for an erased person's entries from before pseudonyms, which name them."""

_PSEUDONYM = re.compile("person-[0-9a-f]{20}")
_COLUMNS = "pseudonym, key, name, lookup"
_MAX_CACHED = 10_000
_AT_ONCE = 500
# Each key that is given to `encrypt` is used for one message.
_NONCE = bytes(12)

_K = TypeVar("_K")
_V = TypeVar("_V")


class Person(NamedTuple):
    """An end user, or one account at an identity provider."""

    pseudonym: str
    key: bytes
    name: str
    """As it was first spelt."""
    lookup: bytes

    @property
    def actor(self) -> str:
        """An account as `Caller.actor` names it."""
        return f"{self.name} ({self.pseudonym})" if self.name else self.pseudonym


NOBODY = Person("", b"", "", b"")
"""The end user of a call that names none."""


def being_erased() -> RequestError:
    message = "This person's data is being erased. Try again when that has finished."
    return unavailable("PERSON_BEING_ERASED", message)


def encrypt(key: bytes, plain: bytes) -> bytes:
    return AESGCM(key).encrypt(_NONCE, plain, None)


def decrypt(key: bytes, data: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(_NONCE, data, None)
    except (InvalidTag, ValueError):
        raise damaged("about a person does not open with that person's key") from None


def lookup_of(name: str) -> bytes:
    """What an end user's row is found by. Every spelling of the name gives the same."""
    return lookup_of_indexed(indexed(person(name)))


def lookup_of_indexed(text: str) -> bytes:
    return sha256(f"end user {text}".encode()).digest()


def new_row(name: str, lookup: bytes, pseudonym: str = "") -> tuple[str, bytes, bytes, bytes]:
    """pseudonym, key, name and lookup. The name is encrypted so that no log or dump shows it."""
    key = secrets.token_bytes(32)
    stored_name = encrypt(_name_key(key), name.encode())
    return pseudonym or f"person-{secrets.token_hex(10)}", key, stored_name, lookup


def find(db: Connection, name: str) -> Person | None:
    """None if the store does not know them, or has erased them."""
    row = db.one(f"SELECT {_COLUMNS} FROM people WHERE lookup = ?", lookup_of(name))
    return _person(row) if row else None


def pseudonym_for_search(db: Connection, name: str) -> str:
    """What a column holds for this end user. A pseudonym stands for itself."""
    if not name:
        return ""
    found = db.value("SELECT pseudonym FROM people WHERE lookup = ?", lookup_of(name))
    return found or (name if _PSEUDONYM.fullmatch(name) else "unknown")


def pseudonym_sql(name: str) -> tuple[str, object]:
    """An expression for an end user's pseudonym, which is NULL if unknown, and its parameter."""
    if not name:
        return "?", ""
    return "(SELECT pseudonym FROM people WHERE lookup = ?)", lookup_of(name)


def load(db: Connection, pseudonyms: Iterable[str]) -> dict[str, Person]:
    """By pseudonym. Those who have been erased are left out."""
    found = {}
    for some in batches({indexed(each) for each in pseudonyms if each}, _AT_ONCE):
        where = f"key IS NOT NULL AND pseudonym IN ({placeholders(some)})"
        for row in db.all(f"SELECT {_COLUMNS} FROM people WHERE {where}", *some):
            found[row[0]] = _person(row)
    return found


def signed_in_as(db: Connection, callers: Iterable[str]) -> dict[str, str]:
    """The readable names of those that are OIDC identities, and have not been erased."""
    return {caller: known.name for caller, known in load(db, filter(is_signed_in, callers)).items()}


def is_current(db: Connection, pseudonym: str) -> bool:
    """For a write: whether more may be stored for them. An erasure waits for its transaction."""
    return not pseudonym or bool(db.value(f"SELECT {current_sql(db, pseudonym)}", pseudonym))


def current_sql(db: Connection, pseudonym: str) -> str:
    """`is_current` as a condition, which saves a statement. Its parameter is the pseudonym."""
    if not pseudonym:
        return "? = ''"
    return f"EXISTS (SELECT 1 FROM people WHERE pseudonym = ? AND erasure IS NULL {db.for_share})"


class People:
    """The Store's people. It caches recent ones, so that their calls need no further query."""

    def __init__(
        self,
        read: Callable[[Callable[[Connection], Any]], Awaitable[Any]],
        write: Callable[[Callable[[Connection], Any]], asyncio.Future[Any]],
    ) -> None:
        self._read = read
        self._write = write
        self._by_name: dict[str, Person] = {}
        self._sign_ins: dict[tuple[str, str, str], str] = {}
        self._request_scopes: dict[str, str] = {}

    async def enrol(self, name: str) -> Person:
        """Adds them if they are new. Raises RequestError while they are being erased."""
        return self.cached(name) or await self._write(partial(self.enrolled, name=name))

    async def find(self, name: str) -> Person | None:
        return self.cached(name) or await self._read(partial(find, name=name))

    async def sign_in(self, issuer: str, subject: str, name: str) -> str:
        """The caller name of this account, which is a pseudonym. Erasing `name` erases it too."""
        if known := self._sign_ins.get((issuer, subject, name)):
            return known
        lookup = sha256(f"sign-in {json.dumps([issuer, subject])}".encode()).digest()

        def work(db: Connection) -> str:
            end_user = self.enrolled(db, name).pseudonym
            caller = _enrol(db, name, lookup, f"{SIGNED_IN}{secrets.token_hex(16)}").pseudonym
            if end_user:  # A workload has none.
                sql = "INSERT INTO sign_ins VALUES (?, ?) ON CONFLICT DO NOTHING"
                db.run(sql, end_user, caller)
            self.request_scope(db, caller)
            return caller

        caller: str = await self._write(work)
        return _remember(self._sign_ins, (issuer, subject, name), caller)

    async def has_account(self, caller: str) -> bool:
        """Whether someone has signed in as this caller, and has not been erased since."""
        return is_signed_in(caller) and bool(await self._read(partial(load, pseudonyms=[caller])))

    async def actor(self, stored: str) -> str:
        """An actor that `stored_actor` gave, with their name again unless it has been erased."""
        if not is_signed_in(stored):
            return stored
        found = await self._read(partial(load, pseudonyms=[stored]))
        return found[stored].actor if found else stored

    def cached(self, name: str) -> Person | None:
        """It may be stale, so a write that uses it must check `current_sql`."""
        return self._by_name.get(person(name)) if name else NOBODY

    def enrolled(self, db: Connection, name: str) -> Person:
        """`enrol` within a write, and never from the cache."""
        if not name:
            return NOBODY
        self._by_name.pop(person(name), None)
        return _remember(self._by_name, person(name), _enrol(db, name, lookup_of(name)))

    def pseudonyms(self, db: Connection, names: Iterable[str]) -> dict[str, str]:
        """`enrolled` for many names at once. Those who are being erased are left out."""
        lookups = {name: lookup_of(name) for name in set(names) if name}
        found = {"": ""}
        if values := list(lookups.values()):
            where = f"lookup IN ({placeholders(values)}) {db.for_share}"
            sql = f"SELECT lookup, pseudonym, erasure FROM people WHERE {where}"
            known = {lookup: row for lookup, *row in db.all(sql, *values)}
            for name, lookup in lookups.items():
                pseudonym, erasure = known.get(lookup) or (self.enrolled(db, name).pseudonym, None)
                if erasure is None:
                    found[name] = pseudonym
        return found

    def request_scope(self, db: Connection, caller: str) -> str:
        """What a caller's request ids belong to. An erased account keeps it when it returns."""
        if not is_signed_in(caller):
            return caller
        if scope := self._request_scopes.get(caller):
            return scope
        account = load(db, [caller]).get(caller)
        return _remember(self._request_scopes, caller, account.lookup.hex()) if account else caller

    def clear_cache(self) -> None:
        self._by_name, self._sign_ins, self._request_scopes = {}, {}, {}


def _enrol(db: Connection, name: str, lookup: bytes, pseudonym: str = "") -> Person:
    select = f"SELECT {_COLUMNS}, erasure FROM people WHERE lookup = ? {db.for_share}"
    while not (row := db.one(select, lookup)):
        sql = f"INSERT INTO people ({_COLUMNS}) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        db.run(sql, *new_row(name, lookup, pseudonym))
    if row[-1] is not None:
        raise being_erased()
    return _person(row[:-1])


def _person(row: Row) -> Person:
    pseudonym, key, name, lookup = row
    return Person(pseudonym, key, decrypt(_name_key(key), name).decode(), lookup)


def _name_key(key: bytes) -> bytes:
    return hmac.digest(key, b"name", "sha256")


def _remember(cache: dict[_K, _V], key: _K, value: _V) -> _V:
    """Two threads use a cache, so when it is full it is emptied, which takes no lock."""
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value
    return value
