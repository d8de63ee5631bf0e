"""Decides when two names are the same person's, and which names are those of sign-ins."""

import re
from unicodedata import normalize

SIGNED_IN = "oidc:"
"""Begins the caller name of someone who has signed in. The rest is random."""

_SIGNED_IN_ACTOR = re.compile(rf" \(({SIGNED_IN}[0-9a-f]{{32}})\)\Z")


def is_signed_in(caller: str) -> bool:
    return caller.startswith(SIGNED_IN)


def stored_actor(actor: str) -> str:
    """A `Caller.actor` as it may be stored unencrypted: without the name of one who signed in."""
    found = _SIGNED_IN_ACTOR.search(actor)
    return found[1] if found else actor


def person(name: str) -> str:
    """The form in which an end user's name is compared and indexed. It is never shown.

    Names that differ only in letter case or Unicode normal form give the same text: this is the
    Unicode Standard's compatibility caseless match (section 3.13). The store holds the results, so
    a change here needs a migration.
    """
    if name.isascii():
        return name.lower()
    return normalize("NFKC", normalize("NFKD", normalize("NFD", name).casefold()).casefold())
