"""What each caller and end user has used, by tool and day, and what they hold just now.

Each replica writes only rows of its own, so that none waits for another's lock.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

from toolcell_runtime.core.caller import Account
from toolcell_runtime.core.people import person
from toolcell_runtime.store import body_sizes, conversations, people
from toolcell_runtime.store.database.database import Database
from toolcell_runtime.store.drivers import Connection, Row, batches, indexed
from toolcell_runtime.store.saved_files import WITHOUT_SANDBOX

DAY_SECONDS = 86_400
GROUPS = ("day", "caller", "end_user", "tool")

_ROWS_AT_ONCE = 200
_ADD = (
    "INSERT INTO usage (day, caller, end_user, tool, role, instance, batch,"
    " calls, failures, cpu_micros, wall_micros) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (day, caller, end_user, tool, role, instance) DO UPDATE SET"
    " batch = excluded.batch, calls = usage.calls + excluded.calls,"
    " failures = usage.failures + excluded.failures,"
    " cpu_micros = usage.cpu_micros + excluded.cpu_micros,"
    " wall_micros = usage.wall_micros + excluded.wall_micros"
    " WHERE usage.batch < excluded.batch"
)
# A caller's latest role. For a caller who signs in, only this table records it.
_LAST_ROLE = "SELECT role FROM usage WHERE usage.caller = {} ORDER BY day DESC LIMIT 1"
_BY_OWNER = (
    f"SELECT caller, end_user, coalesce(({_LAST_ROLE.format('owned.caller')}), ''), amount"
    " FROM (SELECT caller, end_user, {} AS amount FROM {} GROUP BY caller, end_user) AS owned"
)
_CONVERSATIONS = (
    "SELECT caller, coalesce(person, ''), coalesce(role, ''),"
    f" sum(size + {conversations.ENTRY_BYTES} * length) FROM conversations"
    " WHERE caller IS NOT NULL AND length > 0 GROUP BY caller, person, role"
)


def today() -> int:
    """Days since the Unix epoch, which begin at 00:00 UTC."""
    return int(time.time() // DAY_SECONDS)


@dataclass(slots=True)
class Totals:
    calls: int = 0
    failures: int = 0
    cpu_micros: int = 0
    wall_micros: int = 0


class UsageFilter(NamedTuple):
    """Both days are included. An empty name matches any."""

    first_day: int
    last_day: int
    caller: str = ""
    end_user: str = ""
    tool: str = ""


class UsageLog:
    """The Store's usage totals. They are added up in memory, and stored by `flush`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._added: dict[tuple[int, Account, str], Totals] = {}
        self._unsent: deque[tuple[int, list[tuple[tuple[int, Account, str], Totals]]]] = deque()
        self._batches = 0

    def totals(self, day: int, account: Account, tool: str) -> Totals:
        """What the next `flush` adds to the store. Add to it at once."""
        return self._added.setdefault((day, account, tool), Totals())

    async def flush(self) -> None:
        """Stores what has been added. Only one flush may run at a time.

        A batch that fails is sent again. Its number keeps it from counting twice.
        """
        await self._send_unsent()  # First, so that an outage does not pile up batches.
        added, self._added = self._added, {}
        for some in batches(added.items(), _ROWS_AT_ONCE):
            self._unsent.append((self._batches, some))
            self._batches += _ROWS_AT_ONCE
        await self._send_unsent()

    async def publish_held(self, calls: Counter[Account], workspaces: Counter[Account]) -> None:
        """Replaces what the other replicas know of this one's open calls and workspaces."""
        chain = self._database.chain
        rows = [
            (*await self._owner(a), a.role, calls[a], workspaces[a]) for a in calls + workspaces
        ]

        def work(db: Connection) -> None:
            db.run("DELETE FROM usage_held WHERE instance = ?", chain.number)
            db.run_many(
                "INSERT INTO usage_held (instance, caller, end_user, role, calls, workspaces)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                [(chain.number, *row) for row in rows],
            )

        await self._database.write(work)

    def calls_elsewhere(self, db: Connection) -> Counter[Account]:
        return _by_account(db, self._held_elsewhere(db, "calls"))

    def workspaces_elsewhere(self, db: Connection) -> Counter[Account]:
        """Those with a sandbox on another replica, and those that have only saved files."""
        saved = _BY_OWNER.format("count(*)", f"saved_files WHERE {WITHOUT_SANDBOX}")
        rows = self._held_elsewhere(db, "workspaces") + db.all(saved, time.time_ns())
        return _by_account(db, rows)

    async def report(
        self, wanted: UsageFilter, groups: Sequence[str], count: int
    ) -> list[tuple[dict[str, str | int], Totals]]:
        """Totals for each value of `groups`: the latest day first, then the most CPU time."""
        assert set(groups) <= set(GROUPS)

        def read(db: Connection) -> list[tuple[dict[str, str | int], Totals]]:
            end_user = wanted.end_user and people.pseudonym_for_search(db, wanted.end_user)
            names = {"caller": indexed(wanted.caller), "tool": indexed(wanted.tool)}
            names = {key: name for key, name in (names | {"end_user": end_user}).items() if name}
            sums = (f"sum({column})" for column in Totals.__slots__)
            order = ["day DESC"] * ("day" in groups) + ["sum(cpu_micros) DESC", *groups]
            rows = db.all(
                f"SELECT {', '.join((*groups, *sums))} FROM usage WHERE day BETWEEN ? AND ?"
                + "".join(f" AND {key} = ?" for key in names)
                + f" GROUP BY {', '.join(groups)} ORDER BY {', '.join(order)} LIMIT ?",
                *(wanted.first_day, wanted.last_day, *names.values(), count),
            )
            found = [
                (dict(zip(groups, row, strict=False)), Totals(*map(int, row[len(groups) :])))
                for row in rows
            ]
            if "end_user" in groups:
                shown = _names(db, (key["end_user"] for key, _ in found))
                for key, _ in found:
                    key["end_user"] = shown[key["end_user"]]
            return found

        return await self._database.read(read)

    async def signed_in_as(self, callers: Iterable[str]) -> dict[str, str]:
        return await self._database.read(partial(people.signed_in_as, callers=list(callers)))

    async def delete_old(self, days: float) -> None:
        database, before = self._database, today() - int(days)
        key = "day, caller, end_user, tool, role, instance"
        old = f"SELECT {key} FROM usage WHERE day < ? LIMIT {_ROWS_AT_ONCE}"
        sql = f"DELETE FROM usage WHERE ({key}) IN ({old} {database.driver.skip_locked})"
        while await database.query(old, before) and await database.execute(sql, before):
            pass
        gone = "usage_held WHERE instance NOT IN (SELECT number FROM instances WHERE live = 1)"
        if await database.query(f"SELECT 1 FROM {gone} LIMIT 1"):
            await database.execute(f"DELETE FROM {gone}")

    async def _send_unsent(self) -> None:
        chain = self._database.chain
        while self._unsent:
            first, items = self._unsent[0]
            # Each has a number of its own, since erased people's totals share one row.
            rows = [
                (day, *await self._owner(a), indexed(tool), a.role, chain.number, n, *astuple(sums))
                for n, ((day, a, tool), sums) in enumerate(items, first)
            ]
            await self._database.write(partial(Connection.run_many, sql=_ADD, rows=rows))
            self._unsent.popleft()

    async def _owner(self, account: Account) -> tuple[str, str]:
        known = account.person and await self._database.people.find(account.person)
        return indexed(account.caller), known.pseudonym if known else ""

    def _held_elsewhere(self, db: Connection, column: str) -> list[Row]:
        """A replica that has died holds nothing once its lease has run out."""
        return db.all(
            f"SELECT caller, end_user, role, {column} FROM usage_held"
            f" JOIN instances ON number = instance WHERE {column} > 0 AND instance <> ?"
            f" AND live = 1 AND expires >= {self._database.driver.now}",
            self._database.chain.number,
        )


def cpu_micros(db: Connection, day: int) -> Counter[Account]:
    sql = "SELECT caller, end_user, role, sum(cpu_micros) FROM usage WHERE day = ?"
    return _by_account(db, db.all(f"{sql} GROUP BY caller, end_user, role", day))


def stored_bytes(db: Connection) -> Counter[Account]:
    """Files, calls' bodies and conversations."""
    rows = db.all(_BY_OWNER.format("sum(size)", "chunks WHERE uses > 0")) + db.all(_CONVERSATIONS)
    bodies = body_sizes.totals(db)
    roles: dict[str, str] = {}
    for some in batches({name for name, _ in bodies}, _ROWS_AT_ONCE):
        values = ", ".join(["(?)"] * len(some))
        sql = f"SELECT column1, ({_LAST_ROLE.format('column1')}) FROM (VALUES {values}) AS callers"
        roles.update(db.all(sql, *some))
    rows += [(name, end_user, roles[name] or "", size) for (name, end_user), size in bodies.items()]
    return _by_account(db, rows)


def _by_account(db: Connection, rows: Sequence[Row]) -> Counter[Account]:
    names = _names(db, (row[1] for row in rows))
    found: Counter[Account] = Counter()
    for caller, end_user, role, amount in rows:
        found[Account(caller, person(names[end_user]), role)] += int(amount)
    return found


def _names(db: Connection, pseudonyms: Iterable[str]) -> Mapping[str, str]:
    """An erased person keeps their pseudonym."""
    names = {pseudonym: pseudonym for pseudonym in pseudonyms}
    return names | {key: known.name for key, known in people.load(db, names.keys() - {""}).items()}
