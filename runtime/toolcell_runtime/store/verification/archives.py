"""Checks that archives join up with each other and with what remains of the ledger."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store.audit import archived
from toolcell_runtime.store.drivers import Connection
from toolcell_runtime.store.verification.report import VerificationReport


class ArchiveChecker:
    """Checks a store's tables about its archives against the events of its chains."""

    def __init__(self, db: Connection, state: archived.Archived) -> None:
        self._db = db
        self._state = state
        self._events: dict[str, list[dict[str, object]]] = {
            archived.WRITTEN: [],
            archived.FINISHED: [],
        }

    def note(self, entry: Entry) -> None:
        if entry.event.kind in self._events:
            with suppress(ValueError, TypeError):  # Verifying its chain reports that.
                self._events[entry.event.kind].append(dict(json.loads(entry.event.details_json)))

    def differences(self) -> Iterator[str]:
        state = self._state
        written, finished = (
            [each for each in events if each.get("number") not in range(state.number)]
            for events in self._events.values()
        )
        digests = [state.summary.digest] if state.summary else []
        expected = [state.finished_details] if state.summary and state.finished else []
        if [each.get("digest") for each in written] != digests or finished != expected:
            yield "the table archives does not agree with the events"
        if state.summary and self._request_ids() != state.request_ids:
            yield "the request ids of archived calls have been changed in the table spent_requests"

    def _request_ids(self) -> archived.RequestIds:
        found, last = archived.RequestIds(), b""
        sql = "SELECT hash, archive FROM spent_requests WHERE hash > ? ORDER BY hash LIMIT 5000"
        while rows := self._db.all(sql, last):
            found, last = found.plus(each for each, archive in rows if archive), rows[-1][0]
        return found


def join(
    report: VerificationReport,
    archives: Sequence[tuple[Path, VerificationReport]],
    first: int = 1,
    as_of: int | None = None,
) -> None:
    """Adds to `report` those of the archives that come before it, back to the number `first`."""
    unused = dict(archives)
    # An archive, an export or a backup cannot know of the archives that were written after it.
    unknown_from = as_of or report.export_time or math.inf
    ours, covered = report.follows, set(report.covered_chains)
    for path, part in archives:
        report.problems += [each.found_in(path) for each in part.problems]
        if part.archive is None or part.store != report.store:
            report.add(f"{path} is not a whole archive of the store {report.store}")
            del unused[path]
    for number in range(ours.number if ours else 0, first - 1, -1):
        numbered = {p: r for p, r in unused.items() if r.archive and r.archive.number == number}
        for path in numbered:
            del unused[path]
        # After a missing archive there is nothing to compare with, so the number alone decides.
        fitting = [part for part in numbered.values() if ours in (None, part.archive)]
        if not fitting:
            names = ", ".join(map(str, numbered))
            report.add(f"archive {number} is missing" + (names and f": {names} is another file"))
            ours = None
            continue
        report.ignored_archives += [str(p) for p, r in numbered.items() if r is not fitting[0]]
        _add(report, fitting[0], covered)
        report.follows = ours = fitting[0].follows
    for path, part in unused.items():
        if part.archive and part.archive.number >= first and part.archive.time < unknown_from:
            report.add(
                f"{path} is archive {part.archive.number}, which the ledger does not record. It "
                "either never took effect, or the store has gone back to an earlier state"
            )
        else:
            report.ignored_archives.append(str(path))


def _add(report: VerificationReport, part: VerificationReport, covered: set[str]) -> None:
    for name in ("entries", "signed", "covered", "sealed_bodies", "omitted_bodies"):
        setattr(report, name, getattr(report, name) + getattr(part, name))
    report.archives += 1
    for gap in part.uncovered:  # A checkpoint in a later part covers all of its chain before it.
        if gap.chain in covered:
            report.covered += gap.last - gap.first + 1
        else:
            report.uncovered.append(gap)
    covered.update(part.covered_chains)
