"""Checks a store's table of people against its chains, so that nobody is erased unrecorded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from google.protobuf.message import DecodeError

from toolcell.v1.record_pb2 import Entry, Intent
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.core.people import is_signed_in, person
from toolcell_runtime.store import people, sealed
from toolcell_runtime.store.drivers import Connection

_FIRST_WITH_PSEUDONYMS = "0007"


class PeopleChecker:
    """Opens entries' sealed parts, and says what the other tables must hold for each person."""

    def __init__(self, db: Connection, revision: str) -> None:
        self.has_pseudonyms = revision >= _FIRST_WITH_PSEUDONYMS
        self._db = db
        self._revision = revision
        # The table is believed while the chains are read, and compared with their events after.
        sql = "SELECT pseudonym FROM people WHERE erasure IS NOT NULL OR key IS NULL"
        self._erased = {each for (each,) in db.all(sql)} if self.has_pseudonyms else set()
        self._recorded: set[str] = set()
        self._named: dict[str, str] = {}
        """The pseudonym in each intent of the latest page that has one, by its call."""
        self._spent_requests = 0
        self._unrecorded_old_calls = 0
        """The erased calls from before pseudonyms, less the number that the events give."""
        self._load = lru_cache(10_000)(self._load_one)
        self._pseudonym = lru_cache(10_000)(lambda name: people.pseudonym_for_search(db, name))

    def is_erased(self, pseudonym: str) -> bool:
        """True as soon as their erasure has begun."""
        return pseudonym in self._erased or (pseudonym == people.UNLINKED and bool(self._erased))

    def reveal(self, entries: Sequence[Entry]) -> list[str]:
        """Opens what is sealed in each entry, and returns what is wrong with each."""
        self._named = {e.intent.call_id: e.intent.end_user for e in entries if e.sealed}
        return [self._reveal(entry) for entry in entries]

    def column_for(self, intent: Intent, found: str) -> str:
        """What `calls.end_user` must hold for a revealed intent. It does hold `found`."""
        end_user = intent.end_user
        if not self.has_pseudonyms:
            return end_user if self._revision == "0001" else person(end_user)
        # An entry from before pseudonyms has only a name, which leads to nobody who was erased.
        pseudonym = self._named.get(intent.call_id, found)
        if not (end_user and self.is_erased(pseudonym)):
            return self._pseudonym(end_user)
        self._unrecorded_old_calls += intent.call_id not in self._named
        return pseudonym

    def request_scope(self, caller: str) -> str | None:
        """As `People.request_scope`, or None if the account has been erased."""
        if not is_signed_in(caller):
            return caller
        if account := self._load(caller):
            return account.lookup.hex()
        return None if self.is_erased(caller) else caller

    def differences(self) -> Iterator[str]:
        for pseudonym in sorted(self._erased - self._recorded):
            yield f"{pseudonym} is erased in the table people, with no event"
        for pseudonym in sorted(self._recorded - self._erased):
            yield f"{pseudonym} is not erased in the table people, contrary to the events"
        if (surplus := self._unrecorded_old_calls) > 0:
            yield f"calls from before pseudonyms are marked as erased, with no event: {surplus:,}"
        count = "SELECT count(*) FROM spent_requests WHERE archive IS NULL"
        if self._spent_requests and self._db.value(count) < self._spent_requests:
            yield "the table spent_requests lacks request ids of erased people"

    def _note(self, entry: Entry) -> None:
        if entry.event.kind in (people.ERASING, people.ERASED):
            # If it has been tampered with, verifying its chain reports that.
            with suppress(ValueError, KeyError, TypeError):
                details = json.loads(entry.event.details_json)
                self._recorded.update(details["pseudonyms"])
                self._spent_requests += details.get("request_ids", 0)
                self._unrecorded_old_calls -= details.get("old_calls", 0)

    def _reveal(self, entry: Entry) -> str:
        self._note(entry)
        if not entry.sealed:
            return ""
        named = {pseudonym for part in entry.sealed for pseudonym in part.pseudonyms}
        known = {each: found for each in named if (found := self._load(each))}
        if named - known.keys() - self._erased:
            return "the key of a person whom it names is missing or has been changed"
        try:
            sealed.open_with(entry, sealed.keys_of(entry, known))
        except (RequestError, DecodeError):
            return "what it says about a person does not open with their key"
        return ""

    def _load_one(self, pseudonym: str) -> people.Person | None:
        with suppress(RequestError, TypeError):
            return people.load(self._db, [pseudonym]).get(pseudonym)
        return None
