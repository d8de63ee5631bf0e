"""What a verification found. `toolcell audit verify --json` prints these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolcell_runtime.store.audit import archived, lines
from toolcell_runtime.store.database import chain

MAX_PROBLEMS = 1000


@dataclass(frozen=True)
class Problem:
    reason: str
    chain: str = ""
    sequence: int = 0
    """The first bad entry."""

    def found_in(self, path: Path) -> "Problem":
        return replace(self, reason=f"{self.reason}, in {path}")

    def __str__(self) -> str:
        where = f"chain {self.chain}, entry {self.sequence}: " if self.chain else ""
        return where + self.reason


@dataclass(frozen=True)
class Uncovered:
    """Entries that could have been rewritten or dropped with no outside checkpoint to show it."""

    chain: str
    first: int
    last: int


@dataclass(frozen=True)
class Boundary:
    """Where one archive ends, and the next archive or the store begins."""

    number: int
    before: int
    """The archive took the entries from before this time, in Unix nanoseconds."""
    time: int
    """When it was signed, in Unix seconds."""
    digest: str
    heads: str
    """A digest of every chain's sequence and hash there."""

    @classmethod
    def of(cls, summary: lines.Summary, heads: Mapping[str, chain.Head]) -> "Boundary":
        described = (archived.described(name, *head) for name, head in heads.items() if head[0])
        place = summary.number, int(summary.before), summary.time, summary.digest
        return cls(*place, archived.digest_of(described))


@dataclass
class VerificationReport:
    """What a verification found, and what it could not check."""

    store: str = ""
    keys: list[str] = field(default_factory=list)
    """The ids of the public keys that were trusted."""
    chains: int = 0
    entries: int = 0
    withheld: int = 0
    signed: int = 0
    """Entries under any valid checkpoint, those that came with the ledger included."""
    covered: int = 0
    """Entries under an outside checkpoint."""
    bodies: int = 0
    """Bodies that were checked against their commitments."""
    files: int = 0
    """Files from the blob store that were checked against the hashes in their bodies."""
    redacted_bodies: int = 0
    """Redacted bodies that were checked against the export's signature."""
    omitted_bodies: int = 0
    """Bodies that the export does not hold."""
    unchecked_bodies: int = 0
    """Bodies that are there to be read, and could not be checked."""
    erased_bodies: int = 0
    sealed_bodies: int = 0
    """Encrypted bodies that were checked against an archive's signature."""
    archive: Boundary | None = None
    """Set if what was verified is an archive with a right signature."""
    follows: Boundary | None = None
    """The latest of the earlier archives, which were not checked."""
    archives: int = 0
    """The earlier archives that were checked along with it."""
    ignored_archives: list[str] = field(default_factory=list)
    """Files that were given as earlier archives, and are copies or no part of this ledger."""
    undeleted_rows: int = 0
    """Archived rows that are still in the store. They were not checked."""
    outside_checkpoints: int = 0
    """The valid ones that were given, whichever part of the ledger they are of."""
    covered_chains: list[str] = field(default_factory=list)
    """The chains that an outside checkpoint covers in part or whole."""
    export_time: int = 0
    """When the export was signed, in Unix seconds. 0 for a store or an unsigned export."""
    vouching_chains: int = 0
    """Chains that record the heads of those before them. Those of release 0.1.0 do not."""
    restores: list[int] = field(default_factory=list)
    """When the store was found to have gone back to an earlier state, in Unix seconds."""
    not_checked: list[str] = field(default_factory=list)
    """What could have been changed without this report showing it."""
    uncovered: list[Uncovered] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def add(self, reason: str, chain_id: str = "", sequence: int = 0) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem(reason, chain_id, sequence))
