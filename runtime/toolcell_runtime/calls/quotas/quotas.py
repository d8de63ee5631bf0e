"""Refuses calls and workspaces that would pass a quota, and counts those that go ahead."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from toolcell.v1 import call_pb2
from toolcell_runtime.calls.admission import Ticket
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.quotas.meter import ROUND_SECONDS, Meter
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.core.caller import WORKSPACE_FILE_TOOLS, Account
from toolcell_runtime.core.errors import ErrorCode, RequestError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.policy.quotas import Subject
from toolcell_runtime.store.usage import DAY_SECONDS, Totals, today
from toolcell_runtime.telemetry import Telemetry

_FREEING_TOOLS = WORKSPACE_FILE_TOOLS - {"workspace_put"}
_SUCCESSES = (call_pb2.OUTCOME_OK, call_pb2.OUTCOME_PENDING_APPROVAL)
_NOTHING_RAN = "nothing ran"
# For what returns only when somebody acts. Clients do not retry by themselves after so long.
_LATER_SECONDS = 60.0
# A conversation that has begun must be able to record what ran, so it may pass a limit a little.
_SHARE_FOR_BEGUN_CONVERSATIONS = 1.1


class Quotas:
    """Enforces the quotas on one replica. A call's checks read only memory.

    A refusal is a RequestError that is raised before the call's intent is recorded, so its request
    id stays free. A call that has begun is never stopped.
    """

    def __init__(self, meter: Meter, telemetry: Telemetry) -> None:
        self.meter = meter
        self._script_places: WeakKeyDictionary[Ticket, asyncio.Lock] = WeakKeyDictionary()
        self._count_refusal = telemetry.counter(
            "toolcell.quota.refusals", "Requests refused for a quota.", "{request}"
        )

    @property
    def store_problem(self) -> str:
        """Why the store takes no new calls, or "" if it is below its cap."""
        cap, used = self.meter.store_cap / MIB, self.meter.store_bytes / MIB
        if not cap or used < cap:
            return ""
        return (
            f"The store holds {_number(used)} MiB, and its cap is {_number(cap)} MiB "
            "(quotas.store_mib). Nothing new is accepted until an operator archives or erases old "
            "data, or raises the cap."
        )

    def require_store_room(self, share_of_cap: float = 1.0) -> None:
        problem = self.store_problem
        if problem and self.meter.store_bytes >= share_of_cap * self.meter.store_cap:
            self._count_refusal(1, {"quota": "store_mib", "scope": "store"})
            raise RequestError(
                ErrorCode.RESOURCE_EXHAUSTED, "STORE_FULL", problem, retry_after=_LATER_SECONDS
            )

    def require_allowance(self, request: CallRequest) -> None:
        """Checks the store's cap, CPU time and stored bytes. Files can still be read or removed."""
        self.require_store_room()
        intent, files = request.intent, request.files
        if intent.workspace_id and intent.tool in _FREEING_TOOLS and not files:
            return
        # The files of a call that has waited for approval are stored already.
        self.require_cpu_and_storage(
            request.caller.account, files.size if files and not request.approval else 0
        )

    def require_cpu_and_storage(self, account: Account, more_bytes: int = 0) -> None:
        if refusal := self._out_of_cpu(account) or self._out_of_storage(account, more_bytes):
            raise self._counted(refusal)

    def require_storage(self, account: Account) -> None:
        self.require_store_room()
        if refusal := self._out_of_storage(account, 0):
            raise self._counted(refusal)

    def require_conversation_room(self, account: Account, size: int, *, is_new: bool) -> None:
        share = 1.0 if is_new else _SHARE_FOR_BEGUN_CONVERSATIONS
        self.require_store_room(share)
        effect = "nothing was added to the conversation"
        if refusal := self._out_of_storage(account, size if is_new else 0, share, effect):
            raise self._counted(refusal)

    @asynccontextmanager
    async def holding_call(self, control: CallControl) -> AsyncIterator[None]:
        """Counts a call from before it queues until it has run.

        A script lends its place to one of its calls at a time. Its other calls take places of
        their own while there are some, and otherwise wait for the script's. None is refused.
        """
        account, script = control.request.caller.account, control.script_ticket
        refusal = self._out_of_calls(account)
        place = script and self._script_places.setdefault(script, asyncio.Lock())
        if place and (refusal or not place.locked()):
            with control.interruptible():
                await place.acquire()
            release = place.release
        elif refusal:
            raise self._counted(refusal)
        else:
            release = self.meter.calls.take(account, self.meter.table.of(account))
        try:
            yield
        finally:
            release()

    async def hold_workspace(self, account: Account, *, is_new: bool) -> Callable[[], None]:
        """Counts a workspace that gets a sandbox here. Returns the function for when it has none.

        One that is not new was counted already for its saved files, and is never refused.
        """
        if is_new and any(self._limits(account, "workspaces")):
            await self.meter.recount_workspaces()
            for subject, most in self._limits(account, "workspaces"):
                if (used := self.meter.workspaces[subject]) >= most:
                    what = f"has {used:,} of the {most:,} workspaces that it may have"
                    when = (
                        "Another can be opened when one is closed or expires: "
                        "`toolcell workspace list` and ListWorkspaces show them."
                    )
                    raise self._counted(_refusal(subject, "workspaces", what, when))
        return self.meter.workspaces.take(account, self.meter.table.of(account))

    def count_call(self, request: CallRequest, call: call_pb2.Call) -> None:
        """Counts a call that has run, or one run of a script that pauses."""
        earlier = request.paused or call_pb2.Call()
        wall = call.usage.wall_seconds - earlier.usage.wall_seconds
        cpu = call.usage.cpu_seconds - earlier.usage.cpu_seconds
        if request.intent.workspace_id:
            cpu = 0  # The workspace reports it, since its calls and its other processes overlap.
        elif not (cpu or call.usage.peak_memory_bytes):
            cpu = wall  # Its sandbox was lost before it could report, which must not be free.
        used = Totals(
            calls=int(not request.paused),
            failures=int(call.outcome not in _SUCCESSES),
            cpu_micros=round(cpu * 1e6),
            wall_micros=round(wall * 1e6),
        )
        self.meter.count(request.caller.account, request.intent.tool, used)

    def used_up(self, account: Account) -> str:
        """The key of a quota that keeps the account from running anything more. Empty if none."""
        refusal = self._out_of_cpu(account) or self._out_of_storage(account, 0)
        return refusal.metadata["quota"] if refusal else ""

    def _limits(self, account: Account, key: str) -> Iterator[tuple[Subject, float]]:
        if key in (table := self.meter.table).keys_in_use:
            for subject, quota in table.of(account).items():
                if (most := getattr(quota, key)) is not None:
                    yield subject, most

    def _out_of_calls(self, account: Account) -> RequestError | None:
        for subject, most in self._limits(account, "concurrent_calls"):
            if (used := self.meter.calls[subject]) >= most:
                what = f"has {used:,} of the {most:,} calls that it may have open at once"
                when = "Another can start when one of them ends."
                return _refusal(subject, "concurrent_calls", what, when, ROUND_SECONDS)
        return None

    def _out_of_cpu(self, account: Account) -> RequestError | None:
        for subject, most in self._limits(account, "cpu_seconds_per_day"):
            if self.meter.cpu_micros[today(), subject] >= most * 1e6:
                seconds = DAY_SECONDS - time.time() % DAY_SECONDS
                hours, minutes = divmod(math.ceil(seconds / 60), 60)
                what = f"has used its {_number(most)} s of CPU time for today"
                when = f"It returns at 00:00 UTC, in {hours} h {minutes} min. Do not retry sooner."
                return _refusal(subject, "cpu_seconds_per_day", what, when, seconds)
        return None

    def _out_of_storage(
        self, account: Account, more_bytes: int, share: float = 1.0, effect: str = _NOTHING_RAN
    ) -> RequestError | None:
        for subject, most in self._limits(account, "stored_mib"):
            if (used := self.meter.stored_bytes[subject]) + max(more_bytes, 1) > share * most * MIB:
                what = f"has stored {_number(used / MIB)} of its {_number(most)} MiB"
                if more_bytes:
                    what += f", and this request brings {_number(more_bytes / MIB)} MiB more"
                days = self.meter.file_days
                until = f"for {days:g} days" if days else "until an operator removes them"
                when = (
                    "To free space, delete conversations or snapshots, or close saved workspaces. "
                    f"The arguments, results, output and files of earlier calls are kept {until}."
                )
                return _refusal(subject, "stored_mib", what, when, effect=effect)
        return None

    def _counted(self, refusal: RequestError) -> RequestError:
        self._count_refusal(1, refusal.metadata)
        return refusal


def _refusal(
    subject: Subject,
    key: str,
    what: str,
    when: str,
    seconds: float = _LATER_SECONDS,
    effect: str = _NOTHING_RAN,
) -> RequestError:
    """It names no person, since its text may reach a log."""
    who = {"caller": "This caller", "end_user": "This end user", "role": f"The role {subject.name}"}
    return RequestError(
        ErrorCode.RESOURCE_EXHAUSTED,
        "QUOTA_EXCEEDED",
        f"{who[subject.scope]} {what} (quota {key}), so {effect}. {when}",
        retry_after=seconds,
        quota=key,
        scope=subject.scope,
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
