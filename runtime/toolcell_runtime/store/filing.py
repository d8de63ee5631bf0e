"""Files calls after they end: adds them to the search indexes and to the totals.

This happens in batches, which keeps it off a call's path. The column `filed` is 1 once it is done.
Any replica may file any call, and each call is filed exactly once.
"""

from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, placeholders
from toolcell_runtime.store.ledger import durations
from toolcell_runtime.store.ledger.ended import ended_calls
from toolcell_runtime.store.ledger.records import PENDING, RUNNING
from toolcell_runtime.store.statistics import table as tool_totals

# Small, since a call's write may have to wait behind one batch.
_BATCH = 64


async def file_ended_calls(database: Database, batch: int = _BATCH) -> None:
    ended = (
        f"SELECT entry FROM calls WHERE filed = 0 AND outcome NOT IN ({RUNNING}, {PENDING})"
        f" LIMIT {batch}"
    )

    def file(db: Connection) -> int:
        if entries := [entry for (entry,) in db.all(f"{ended} {database.driver.skip_locked}")]:
            db.run(f"UPDATE calls SET filed = 1 WHERE entry IN ({placeholders(entries)})", *entries)
            calls = ended_calls(db, entries)
            durations.add(db, calls)
            tool_totals.add(db, database.chain.number, calls)
        return len(entries)

    if await database.query(ended):
        while await database.write(file) == batch:
            pass
