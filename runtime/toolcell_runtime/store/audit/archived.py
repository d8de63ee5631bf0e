"""What the store says has been archived.

An archive takes the start of each chain, up to an entry called the chain's cut. Some entries up to
a cut are kept in the store as well, because the store still needs them. The latest archive's
signed summary commits to the cuts and to the kept entries.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple

from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.store.audit import lines
from toolcell_runtime.store.database.chain import SEQUENCE_BITS, START, Head
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.keys import damaged

WRITTEN, FINISHED = "archive.written", "archive.finished"
"""The events with which an archive takes effect, and with which its entries have been deleted."""


class RequestIds(NamedTuple):
    """The request ids of all archived calls, as a total that does not depend on their order."""

    how_many: int = 0
    total: str = "0"

    def plus(self, hashes: Iterable[bytes]) -> "RequestIds":
        numbers = [int.from_bytes(sha256(each).digest()) for each in hashes]
        total = (int(self.total, 16) + sum(numbers)) % 2**256
        return RequestIds(self.how_many + len(numbers), f"{total:x}")


class Archived(NamedTuple):
    """How the store stands after its latest archive."""

    summary: lines.Summary | None = None
    finished: bool = True
    """False until the entries that it took have been deleted."""
    request_ids: RequestIds = RequestIds()
    cuts: Mapping[int, Head] = {}
    """By the chain's number."""

    @property
    def number(self) -> int:
        return self.summary.number if self.summary else 0

    def cut(self, chain_number: int) -> Head:
        return self.cuts.get(chain_number, START)

    @property
    def finished_details(self) -> dict[str, object]:
        count, total = self.request_ids
        return {"number": self.number, "request_ids": count, "request_ids_sum": total}


def read(db: Connection) -> Archived:
    columns = "number, summary, finished, request_ids, request_ids_sum"
    if not (row := db.one(f"SELECT {columns} FROM archives ORDER BY number DESC LIMIT 1")):
        return Archived()
    number, text, finished, *request_ids = row
    if not isinstance(summary := lines.parse(str(text)), lines.Summary) or summary.number != number:
        raise damaged(f"about archive {number} has been changed")
    return Archived(summary, bool(finished), RequestIds(*request_ids), cuts(db))


def cuts(db: Connection) -> dict[int, Head]:
    rows = db.all("SELECT number, sequence, hash FROM archived_chains")
    if not all(
        isinstance(n, int) and 0 < n < 2**SEQUENCE_BITS and isinstance(h, bytes) for _, n, h in rows
    ):
        raise damaged("about where archives cut the chains has been changed")
    return {number: Head(sequence, hash_) for number, sequence, hash_ in rows}


def require_latest(db: Connection, number: int) -> None:
    """For work that reads the ledger in many steps, and began when this archive was the latest."""
    if (latest := db.value("SELECT max(number) FROM archives") or 0) != number:
        raise overtaken(latest)


def overtaken(number: int) -> RequestError:
    message = f"Archive {number} was written meanwhile, which moved entries. Try again."
    return RequestError(ErrorCode.ABORTED, "ARCHIVED_MEANWHILE", message)


def described(chain_id: str, sequence: int, hash_: bytes, digest: bytes = b"") -> str:
    """A cut, or with its digest a kept entry, as one line for `digest_of`."""
    return f"{chain_id} {sequence} {hash_.hex()} {digest.hex()}".rstrip() + "\n"


def digest_of(descriptions: Iterable[str]) -> str:
    return sha256("".join(sorted(descriptions)).encode(errors="replace")).hexdigest()
