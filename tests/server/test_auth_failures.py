import asyncio
from collections import Counter

from toolcell_runtime.core.errors import ErrorCode, RequestError, malformed
from toolcell_runtime.server.auth_failures import MAX_HOSTS_PER_REASON, AuthFailures

BAD = RequestError(ErrorCode.UNAUTHENTICATED, "BAD_CREDENTIAL", "Unknown.")
MISSING = RequestError(ErrorCode.PERMISSION_DENIED, "MISSING_RIGHT", "Not yours.")


def test_a_flood_is_counted_whole_in_a_few_lines_and_hides_no_other_reason(caplog):
    counts = Counter()

    async def flood():
        failures = AuthFailures(lambda amount, labels: counts.update({labels["reason"]: amount}))
        for number in range(5000):
            failures.record(BAD, "Execute", f"ipv4:192.0.2.{number % 200}:{number}")
        failures.record(MISSING, "ApproveCall", "ipv6:%5B::1%5D:9", "svc")
        failures.record(malformed("Not a matter of rights."), "Execute", "unix:")
        failures.flush()
        failures.record(BAD, "Execute", "ipv4:192.0.2.0:1")

    asyncio.run(flood())

    assert +counts == {"BAD_CREDENTIAL": 5001, "MISSING_RIGHT": 1}
    *first, missing, summary, next_window = (record.fields for record in caplog.records)
    assert len(first) == MAX_HOSTS_PER_REASON
    assert (missing["peer"], missing["caller"]) == ("ipv6:[::1]:9", "svc")
    assert summary["count"] == 5000 - len(first)
    assert next_window["peer"] == "ipv4:192.0.2.0:1"
