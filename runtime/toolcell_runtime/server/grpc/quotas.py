"""The Quotas service: totals of use, and how near everyone is to their quotas."""

import asyncio
import math
from collections import Counter
from datetime import date, timedelta

from toolcell.v1 import access_pb2
from toolcell.v1 import quotas_pb2 as api
from toolcell_runtime.calls.quotas.meter import Meter
from toolcell_runtime.core.caller import Account, Caller
from toolcell_runtime.core.errors import (
    denied,
    malformed,
)
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.core.people import person
from toolcell_runtime.policy.quota_config import Quota
from toolcell_runtime.policy.quotas import QuotaTable, Subject
from toolcell_runtime.store.usage import GROUPS, UsageFilter, UsageLog, today

_EPOCH = date(1970, 1, 1)
_DEFAULT_ROWS, _MAX_ROWS = 1000, 100_000
_UNITS = {"concurrent_calls": 1, "cpu_seconds_per_day": 1e6, "workspaces": 1, "stored_mib": MIB}


class Quotas:
    descriptor = api.DESCRIPTOR.services_by_name["Quotas"]

    def __init__(self, meter: Meter, log: UsageLog) -> None:
        self._meter = meter
        self._log = log
        # Reports take turns, so that they cannot use up the store's readers. Callers have a queue
        # of their own, so that they cannot keep an operator waiting.
        self._turns = {True: asyncio.Lock(), False: asyncio.Lock()}

    async def GetUsage(self, request: api.GetUsageRequest, caller: Caller) -> api.GetUsageResponse:
        wanted = _filter(request, caller)
        if unknown := sorted(set(request.group_by) - set(GROUPS)):
            raise malformed(f"Usage is grouped by {', '.join(GROUPS)}, not {unknown[0][:50]!r}.")
        groups = [each for each in GROUPS if each in request.group_by] or ["day", "caller", "tool"]
        count = _row_count(request.max_rows)
        async with self._turns[_sees_everyone(caller)]:
            await self._meter.exchange()
            found = await self._log.report(wanted, groups, count + 1)
        reply = api.GetUsageResponse(truncated=len(found) > count)
        for key, totals in found[:count]:
            reply.rows.add(
                day=str(_EPOCH + timedelta(int(key["day"]))) if "day" in key else "",
                caller=str(key.get("caller", "")),
                end_user=str(key.get("end_user", "")),
                tool=str(key.get("tool", "")),
                calls=totals.calls,
                failures=totals.failures,
                cpu_seconds=totals.cpu_micros / 1e6,
                wall_seconds=totals.wall_micros / 1e6,
            )
        names = await self._log.signed_in_as(row.caller for row in reply.rows)
        for row in reply.rows:
            row.signed_in_as = names.get(row.caller, "")
        return reply

    async def GetQuotas(
        self, request: api.GetQuotasRequest, caller: Caller
    ) -> api.GetQuotasResponse:
        count, table = _row_count(request.max_rows), self._meter.table
        async with self._turns[_sees_everyone(caller)]:
            quotas, used = await asyncio.to_thread(_by_subject, table, await self._meter.survey())
        if not _sees_everyone(caller):
            quotas = _visible_to(caller, table)
        rows = [_row(subject, quota, used) for subject, quota in quotas.items()]
        rows.sort(key=lambda row: (-_fullest(row), -row.cpu_seconds_per_day.used, row.name))
        callers = [row for row in rows[:count] if row.scope == "caller"]
        names = await self._log.signed_in_as(row.name for row in callers)
        for row in callers:
            row.signed_in_as = names.get(row.name, "")
        return api.GetQuotasResponse(rows=rows[:count], truncated=len(rows) > count)


def _sees_everyone(caller: Caller) -> bool:
    return not caller.rights.isdisjoint((access_pb2.RIGHT_AUDIT, access_pb2.RIGHT_OPERATE))


def _visible_to(caller: Caller, table: QuotaTable) -> dict[Subject, Quota]:
    """An end user's quotas show only if they signed in. A service could name anyone."""
    account = caller.account
    return table.of(account if caller.is_signed_in_person else account._replace(person=""))


def _filter(request: api.GetUsageRequest, caller: Caller) -> UsageFilter:
    name, end_user = request.caller, request.end_user
    if not _sees_everyone(caller):
        is_another = caller.person and person(end_user) not in ("", caller.person)
        if name not in ("", caller.name) or is_another:
            message = 'Seeing the use of others needs the right "audit" or "operate".'
            raise denied("MISSING_RIGHT", message)
        name, end_user = caller.name, caller.end_user or end_user
    last = _day("last_day", request.last_day, today())
    first = _day("first_day", request.first_day, last - 6)
    if first > last:
        raise malformed("The first day is after the last.")
    return UsageFilter(first, last, name, end_user, request.tool)


def _day(field: str, text: str, default: int) -> int:
    try:
        return (date.fromisoformat(text) - _EPOCH).days if text else default
    except ValueError:
        raise malformed(f"{field} must be a date such as 2027-01-31.") from None


def _row_count(asked: int) -> int:
    return min(asked or _DEFAULT_ROWS, _MAX_ROWS)


def _by_subject(
    table: QuotaTable, survey: dict[str, Counter[Account]]
) -> tuple[dict[Subject, Quota], Counter[tuple[Subject, str]]]:
    quotas, used = table.named(), Counter[tuple[Subject, str]]()
    for key, amounts in survey.items():
        for account, amount in amounts.items():
            for subject, quota in table.of(account).items():
                quotas.setdefault(subject, quota)
                used[subject, key] += amount
    return quotas, used


def _row(subject: Subject, quota: Quota, used: Counter[tuple[Subject, str]]) -> api.QuotaRow:
    row = api.QuotaRow(scope=subject.scope, name=subject.name)
    for key, unit in _UNITS.items():
        use = api.QuotaUse(used=used[subject, key] / unit, limit=getattr(quota, key))
        getattr(row, key).CopyFrom(use)
    return row


def _fullest(row: api.QuotaRow) -> float:
    """The largest share that is used of any of its quotas."""
    uses: list[api.QuotaUse] = [getattr(row, key) for key in _UNITS]
    return max((use.used / use.limit for use in uses if use.limit), default=-math.inf)
