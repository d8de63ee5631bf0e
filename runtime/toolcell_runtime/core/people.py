"""Decides when two names are the same person's."""

from unicodedata import normalize


def person(name: str) -> str:
    """The form in which an end user's name is compared and indexed. It is never shown.

    Names that differ only in letter case or Unicode normal form give the same text: this is the
    Unicode Standard's compatibility caseless match (section 3.13). The store holds the results, so
    a change here needs a migration.
    """
    if name.isascii():
        return name.lower()
    return normalize("NFKC", normalize("NFKD", normalize("NFD", name).casefold()).casefold())
