"""The table `call_hosts`, by which calls are found from a host that they reached or asked for.

It has a row for each host in each outcome entry, written with that entry. A call can have several
outcomes, as a paused script does, and the table `calls` names only the current one.
"""

from collections import defaultdict

from toolcell.v1.record_pb2 import CallOutcome
from toolcell_runtime.core.errors import malformed
from toolcell_runtime.egress.addresses import parse_host_port
from toolcell_runtime.store.drivers import Connection, Row, indexed

FIRST_REVISION = "0005"

_INSERT = (
    "INSERT INTO call_hosts (outcome_entry, host, time, entry)"
    " SELECT ?, ?, time, entry FROM calls WHERE call_id = ?"
)


def named_by(outcome: CallOutcome) -> set[str]:
    """The hosts as the table has them."""
    hosts = (*(each.host for each in outcome.connections), *outcome.other_hosts)
    return {indexed(host) for host in hosts if host}


def add(db: Connection, position: int, outcome: CallOutcome) -> None:
    if outcome.connections or outcome.other_hosts:
        call_id = indexed(outcome.call_id)
        db.run_many(_INSERT, [(position, host, call_id) for host in named_by(outcome)])


def rows_between(db: Connection, first: int, last: int) -> dict[int, set[Row]]:
    """The host, time and entry of each row, by its outcome entry."""
    sql = "SELECT outcome_entry, host, time, entry FROM call_hosts"
    found: dict[int, set[Row]] = defaultdict(set)
    for row in db.all(f"{sql} WHERE outcome_entry BETWEEN ? AND ?", first, last):
        found[row[0]].add(row[1:])
    return found


def for_search(text: str) -> str:
    """The host as the broker would have recorded it. Raises RequestError if it is not one."""
    host = text.strip()
    if host.count(":") > 1 and not host.startswith("["):
        host = f"[{host}]"
    try:
        return indexed(parse_host_port(f"{host}:1").host)
    except ValueError:
        raise malformed(
            f"{text[:80]!r} is not a host. Give one name or address, such as api.example.com, "
            "with no scheme, port, path or *."
        ) from None
