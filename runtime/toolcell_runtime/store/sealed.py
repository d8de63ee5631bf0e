"""Encrypts what an entry says about a person, so that destroying their key erases it.

The fields move to `Entry.sealed` before the entry is hashed, and a pseudonym stands in for a name.
Each sealed part has a key of its own, so an export can open its entries and reveal nothing else.
"""

import hmac
import secrets
from collections.abc import Iterable, Sequence

from toolcell.v1.record_pb2 import Approval, Entry, Intent, Sealed
from toolcell_runtime.core.people import is_signed_in, stored_actor
from toolcell_runtime.store import people
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.people import Person

_INTENT_FIELDS = ("end_user", "request_id", "conversation_id", "model_call_id", "workspace_id")
_SALT_BYTES = 16


def intent_entry(intent: Intent, end_user: Person) -> Entry:
    """Seals the end user's name and groups, the ids that the caller chose and a rule's reason."""
    entry = Entry(intent=intent)
    if not end_user.pseudonym:
        return entry
    hidden, clear = Entry(), entry.intent
    for name in _INTENT_FIELDS:
        setattr(hidden.intent, name, getattr(clear, name))
        setattr(clear, name, "")
    if clear.decision.reason:
        hidden.intent.decision.reason, clear.decision.reason = clear.decision.reason, ""
    if clear.identity.groups:  # An operator can give roles by email address.
        hidden.intent.identity.groups.extend(clear.identity.groups)
        clear.identity.ClearField("groups")
    clear.end_user = end_user.pseudonym
    _add(entry, hidden, [end_user])
    return entry


def seal_actor(db: Connection, entry: Entry, end_user: str = "") -> Entry:
    """A copy of an event or an approval, with the name of someone who signed in sealed.

    `end_user` is the pseudonym of the person whom an approved call is for. The comment is sealed
    for them and for the approver together, so erasing either erases it.
    """
    subject, field = ("event", "actor") if entry.HasField("event") else ("approval", "approver")
    actor = getattr(getattr(entry, subject), field)
    caller = stored_actor(actor)
    account = caller if is_signed_in(caller) else ""
    if not (concerned := [each for each in (end_user, account) if each]):
        return entry
    known, result = people.load(db, concerned), Entry()
    result.CopyFrom(entry)
    setattr(getattr(result, subject), field, caller)
    if account in known:
        name = known[account].actor if actor == account else actor
        hidden = Entry()
        setattr(getattr(hidden, subject), field, name)
        _add(result, hidden, [known[account]])
    if comment := entry.approval.comment:
        result.approval.comment = ""
        if len(known) == len(concerned):
            _add(result, Entry(approval=Approval(comment=comment)), [known[p] for p in concerned])
    return result


def reveal(db: Connection, entries: Sequence[Entry]) -> list[list[bytes]]:
    """Puts back what is sealed in each entry and not erased. Returns the keys for `open_with`."""
    known = people.load(db, (p for e in entries for part in e.sealed for p in part.pseudonyms))
    keys = [keys_of(entry, known) for entry in entries]
    for entry, its_keys in zip(entries, keys, strict=True):
        open_with(entry, its_keys)
    return keys


def keys_of(entry: Entry, known: dict[str, Person]) -> list[bytes]:
    """One for each sealed part. That of an erased part is empty."""
    return [
        _key(part, (known[p] for p in part.pseudonyms))
        if all(p in known for p in part.pseudonyms)
        else b""
        for part in entry.sealed
    ]


def open_with(entry: Entry, keys: Sequence[bytes]) -> None:
    """Replaces `sealed` by what the keys open. Raises RequestError if a key is wrong."""
    if not (parts := [part.data for part in entry.sealed]):
        return
    entry.ClearField("sealed")
    for data, key in zip(parts, keys, strict=False):
        if key:
            entry.MergeFromString(people.decrypt(key, data))


def _add(entry: Entry, hidden: Entry, concerned: Sequence[Person]) -> None:
    part = entry.sealed.add(
        pseudonyms=[each.pseudonym for each in concerned], salt=secrets.token_bytes(_SALT_BYTES)
    )
    part.data = people.encrypt(_key(part, concerned), hidden.SerializeToString())


def _key(part: Sealed, concerned: Iterable[Person]) -> bytes:
    return hmac.digest(b"".join(each.key for each in concerned), part.salt, "sha256")
