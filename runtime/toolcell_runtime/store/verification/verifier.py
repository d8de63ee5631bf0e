"""Checks chains against their hashes, against signed checkpoints and against each other.

It reads no store and no export: `sources` turns either into links. Memory does not grow with the
number of entries or of checkpoints.
"""

import sqlite3
from collections.abc import Iterable
from itertools import groupby, islice
from typing import NamedTuple

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.audit import archived, lines
from toolcell_runtime.store.database import chain
from toolcell_runtime.store.keys import PublicKeys, signature_flaw
from toolcell_runtime.store.verification.report import (
    MAX_PROBLEMS,
    Boundary,
    Problem,
    Uncovered,
    VerificationReport,
)


class Link(NamedTuple):
    """One entry of a chain, from a store or an export."""

    chain: str
    sequence: int
    hash: bytes
    digest: bytes
    entry: Entry | None
    """None if it is withheld."""
    flaw: str = ""
    """What is wrong with something that belongs to the entry, such as its body."""
    wanted: bool = True
    """False if a filter leaves it out."""


class _Checked(NamedTuple):
    number: int
    length: int
    hash: bytes
    broken: bool


class Verifier:
    """Fills in `report`. Set its store's id, add every checkpoint and cut, then call `check`."""

    def __init__(self, keys: PublicKeys) -> None:
        self.report = VerificationReport(keys=list(keys))
        self.cuts: dict[str, chain.Head] = {}
        """Where each chain goes on from the archives before it."""
        self.is_archive = False
        """If so, the chains go on elsewhere, so what is said of later entries cannot be checked."""
        self._remains: list[str] = []
        self._keys = keys
        self._reported: set[str] = set()
        self._seen: dict[str, _Checked] = {}
        self._signed_by_others: set[str] = set()
        self._closed_at: dict[str, int] = {}
        self._restored = self._confirmed = 0
        # An unnamed database spills to a temporary file: a year's checkpoints are many.
        self._scratch = sqlite3.connect("")
        self._scratch.executescript(
            "CREATE TABLE checkpoints (chain, sequence, hash, outside,"
            " PRIMARY KEY (chain, sequence, hash, outside)) WITHOUT ROWID;"
            "CREATE TABLE heads (chain, sequence, hash, witness,"
            " PRIMARY KEY (chain, sequence, hash)) WITHOUT ROWID;"
            "CREATE TABLE hashes (id INTEGER PRIMARY KEY, hash);"
        )

    def close(self) -> None:
        self._scratch.close()

    def add_checkpoint(
        self, where: str, line: lines.Line | str, *, outside: bool, known_good: bool = False
    ) -> None:
        """`known_good` skips its signature, which is by far the slowest part."""
        if not isinstance(line, lines.Checkpoint):
            problem = f"is not a checkpoint{f': {line}' if isinstance(line, str) else ''}"
        elif not known_good and (
            flaw := signature_flaw(self._keys, line.key, line.signature, line.message)
        ):
            problem = flaw
        elif line.store != self.report.store:
            problem = f"is a checkpoint of the store {line.store}, not of {self.report.store}"
        else:
            if line.signer == chain.CLOSING_SIGNER:
                self._closed_at[line.chain] = line.sequence
            elif line.signer != line.chain:
                self._signed_by_others.add(line.chain)
            self.report.outside_checkpoints += outside
            row = line.chain, line.sequence, bytes.fromhex(line.hash), outside
            self._scratch.execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?, ?, ?)", row)
            return
        if problem not in self._reported and len(self._reported) < MAX_PROBLEMS:
            self._reported.add(problem)
            self.report.add(f"{where} {problem}")

    def expect(self, chain_id: str, sequence: int, hash_: bytes, witness: str) -> None:
        """Requires the chain to have this hash at this entry. `witness` names who says so."""
        if 0 < sequence < 2**chain.SEQUENCE_BITS:
            row = chain_id, sequence, hash_, witness
            self._scratch.execute("INSERT OR IGNORE INTO heads VALUES (?, ?, ?, ?)", row)

    @property
    def heads(self) -> dict[str, chain.Head]:
        """Where each chain was found to end."""
        return {name: chain.Head(each.length, each.hash) for name, each in self._seen.items()}

    def check(self, links: Iterable[Link], follows: lines.Summary | None = None) -> None:
        """`follows` is the summary of the archive that made the cuts."""
        for chain_id, its_links in groupby(links, lambda link: link.chain):
            if chain_id in self._seen:
                self.report.add("the chain starts again", chain_id, next(its_links).sequence)
            else:
                self.report.chains += 1
                self._seen[chain_id] = self._check_chain(chain_id, self.report.chains, its_links)
        for chain_id in sorted(self.cuts.keys() - self._seen.keys()):
            self.report.chains += 1
            self._seen[chain_id] = self._check_chain(chain_id, self.report.chains, ())
        if follows or self.cuts:
            self._check_remains(follows)
        if not self.is_archive:
            self._check_for_missing_chains()
        self._check_heads()
        for chain_id, last in self._closed_at.items():
            if (checked := self._seen.get(chain_id)) and checked.length > last:
                reason = "it was added after the runtime that wrote this chain had closed it"
                self.report.add(reason, chain_id, last + 1)
        if self._restored > self._confirmed and not self.is_archive:
            self.report.add(
                "a runtime found that the store had lost entries or been restored, and no operator "
                "has confirmed that. `toolcell audit events` has the details, as store.restored"
            )
        if self._signed_by_others:
            self.report.not_checked.append(
                "who wrote the last entries of chains that another instance signed as it found "
                f"them, as after a crash. Chains signed so: {len(self._signed_by_others):,}"
            )
        if self.report.chains and not (self.report.vouching_chains or follows or self.is_archive):
            self.report.not_checked.append(
                "whether a whole chain is missing, unless a checkpoint names it. Chains of release "
                "0.1.0 do not vouch for each other"
            )

    def _check_remains(self, summary: lines.Summary | None) -> None:
        if summary is None:
            self.report.add("entries have been dropped, and no signed archive says so")
            return
        self.report.follows = Boundary.of(summary, self.cuts)
        cuts = (archived.described(name, *head) for name, head in self.cuts.items())
        if flaw := signature_flaw(self._keys, summary.key, summary.signature, summary.message):
            self.report.add(f"the summary of archive {summary.number} {flaw}")
        elif summary.store != self.report.store:
            self.report.add(f"the summary of archive {summary.number} is that of another store")
        elif summary.remains != archived.digest_of((*cuts, *self._remains)):
            self.report.add(
                f"archive {summary.number} did not leave the chains as they are: more has been "
                "dropped, or an older entry that it kept has been changed, added or removed"
            )

    def _check_for_missing_chains(self) -> None:
        named = (
            "SELECT chain, max(sequence), witness FROM (SELECT chain, sequence, witness FROM heads"
            " UNION ALL SELECT chain, sequence, 'a checkpoint' FROM checkpoints) GROUP BY chain"
        )
        missing = (
            Problem(f"the whole chain is missing: {witness} shows {length} entries", chain_id, 1)
            for chain_id, length, witness in self._scratch.execute(named)
            if chain_id not in self._seen
        )
        # First, since other problems, such as a call that lacks its intent, follow from these.
        self.report.problems[:0] = islice(missing, MAX_PROBLEMS)

    def _check_heads(self) -> None:
        """Reports the first head of each chain that the chain does not have."""
        heads = self._scratch.execute("SELECT * FROM heads ORDER BY chain, sequence")
        for chain_id, its_heads in groupby(heads, lambda head: head[0]):
            if not (checked := self._seen.get(chain_id)) or checked.broken:
                continue
            agreed = cut = self.cuts.get(chain_id, chain.START).sequence
            for _, sequence, hash_, witness in its_heads:
                if sequence < cut or (self.is_archive and sequence > checked.length):
                    continue
                if sequence > checked.length:
                    reason = f"the chain is cut off: {witness} shows {sequence} entries"
                    self.report.add(reason, chain_id, checked.length + 1)
                    break
                row = chain.entry_id(checked.number, sequence), hash_
                sql = "SELECT 1 FROM hashes WHERE id = ? AND hash = ?"
                if not self._scratch.execute(sql, row).fetchone():
                    reason = f"it or a later one was rewritten: entry {sequence} contradicts "
                    self.report.add(reason + witness, chain_id, min(agreed + 1, sequence))
                    break
                agreed = sequence

    def _note_entry(self, entry: Entry) -> None:
        if entry.HasField("other_chains"):
            self.report.vouching_chains += entry.sequence == 1
            for head in entry.other_chains.heads:
                self.expect(head.chain, head.sequence, head.hash, f"the chain {entry.chain}")
                if head.closed:
                    self._closed_at.setdefault(head.chain, head.sequence)
        if entry.event.kind == chain.RESTORED:
            self._restored = max(self._restored, entry.time_unix_nano)
            self.report.restores.append(entry.time_unix_nano // 10**9)
        elif entry.event.kind == chain.RESTORE_CONFIRMED:
            self._confirmed = max(self._confirmed, entry.time_unix_nano)

    def _note_cut(self, chain_id: str, number: int) -> None:
        """A checkpoint or a head at the cut can be checked, though its entry is archived."""
        if cut := self.cuts.get(chain_id):
            row = chain.entry_id(number, cut.sequence), cut.hash
            self._scratch.execute("INSERT INTO hashes VALUES (?, ?)", row)
            sql = "SELECT hash FROM checkpoints WHERE chain = ? AND sequence = ? AND hash <> ?"
            for (other,) in self._scratch.execute(sql, (chain_id, *cut)).fetchall():
                self.expect(chain_id, cut.sequence, other, "a checkpoint")

    def _note_kept(self, link: Link) -> None:
        """An archived entry that is here as well. The archive's summary commits to it."""
        self._remains.append(archived.described(link.chain, link.sequence, link.hash, link.digest))
        if link.entry is not None:
            self._note_entry(link.entry)
        if flaw := link.flaw or _divergence(link.entry):
            self.report.add(flaw, link.chain, link.sequence)

    def _check_chain(self, chain_id: str, number: int, links: Iterable[Link]) -> _Checked:
        """Reports the first flaw, and the first break, after which nothing can be trusted."""
        report = self.report
        cut, previous = self.cuts.get(chain_id, chain.START)
        checkpoints = self._scratch.execute(
            "SELECT sequence, hash, outside FROM checkpoints WHERE chain = ? AND sequence > ?"
            " ORDER BY sequence",
            [chain_id, cut],
        )
        due = checkpoints.fetchone()
        length = signed = covered = last_given = cut
        flawed, broken = False, None
        self._note_cut(chain_id, number)
        for link in links:
            if 0 < link.sequence <= cut == length:
                self._note_kept(link)
                continue
            if reason := _break_at(link, length + 1, previous):
                broken = length + 1, reason
                break
            length, previous = link.sequence, link.hash
            report.entries += 1
            row = chain.entry_id(number, length), link.hash
            self._scratch.execute("INSERT INTO hashes VALUES (?, ?)", row)
            if link.entry is not None:
                self._note_entry(link.entry)
            if link.entry is not None and link.wanted:
                last_given = length
            else:
                report.withheld += 1
            if not flawed and (flaw := link.flaw or _divergence(link.entry)):
                flawed = True
                report.add(flaw, chain_id, length)
            while due and due[0] == length and due[1] == link.hash:
                signed, covered = length, length if due[2] else covered
                due = checkpoints.fetchone()
            if due and due[0] == length:
                reason = f"it or a later one was rewritten: entry {length} contradicts a checkpoint"
                broken = min(signed + 1, length), reason
                break
        if due and not broken and not self.is_archive:
            broken = length + 1, f"the chain is cut off: a checkpoint shows {due[0]} entries"
        if broken:
            report.add(broken[1], chain_id, broken[0])
        report.signed += signed - cut
        report.covered += covered - cut
        if covered > cut:
            report.covered_chains.append(chain_id)
        if last_given > covered:
            report.uncovered.append(Uncovered(chain_id, covered + 1, length))
        return _Checked(number, length, previous, bool(broken))


def _break_at(link: Link, expected: int, previous: bytes) -> str:
    if link.sequence != expected:
        return f"it is missing or out of order: entry {link.sequence} comes in its place"
    entry = link.entry
    if entry and entry.chain == link.chain and entry.sequence != expected:
        return f"it is out of order: it says that it is entry {entry.sequence}"
    if chain.link(previous, link.digest) != link.hash:
        return "it has been changed: its hash does not follow from it and the entry before"
    if entry and entry.chain != link.chain:
        return "it is not an entry of this chain"
    return ""


def _divergence(entry: Entry | None) -> str:
    if entry and entry.event.kind == chain.DIVERGED:
        return "its writer found that the store had lost or changed entries before this one"
    return ""
