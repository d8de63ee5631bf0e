"""The options that filter calls, shared by `audit list`, `audit export` and `audit verify`."""

import functools
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from toolcell import Outcome
from toolcell.v1 import call_pb2
from toolcell.v1.audit_pb2 import RecordFilter

OUTCOME_NUMBERS = {Outcome.from_proto(number): number for number in call_pb2.Outcome.values()}

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LAST_NANO = 2**63 - 1


def parse_time(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    text = text.strip().upper()
    try:
        if ago := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([SMHDW])", text):
            seconds = time.time() - float(ago[1]) * _UNITS[ago[2].lower()]
        else:
            seconds = datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "give a time such as 2027-01-31, 2027-01-31T09:00Z, or 15m, 2h or 7d for so long ago."
        ) from None
    # At least 1, since 0 would mean no bound at all.
    return min(max(round(seconds * 1e6) * 1000, 1), _LAST_NANO)


def _parse_outcome(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if (
        name := text.strip().upper().replace("-", "_").removeprefix("OUTCOME_")
    ) not in OUTCOME_NUMBERS:
        raise click.BadParameter(f"choose one of {', '.join(OUTCOME_NUMBERS)}.")
    return OUTCOME_NUMBERS[Outcome(name)]


def check_text(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable must not widen a search or an export to every call.
    if text == "":
        raise click.BadParameter("it is empty.")
    if text and re.search("[\ud800-\udfff]", text):
        raise click.BadParameter("it is not UTF-8.")
    return text


_OPTIONS = {
    "caller": ("--caller", check_text, "NAME", "Calls by this caller."),
    "end_user": ("--end-user", check_text, "NAME", "Calls made for this end user."),
    "tool": ("--tool", check_text, "NAME", "Calls of this tool."),
    "outcome": ("--outcome", _parse_outcome, "NAME", "Calls with this outcome, such as DENIED."),
    "since_unix_nano": ("--since", parse_time, "TIME", "Calls since an ISO time or an age (2h)."),
    "until_unix_nano": ("--until", parse_time, "TIME", "Calls before an ISO time or an age (7d)."),
    "trace_id": ("--trace", check_text, "ID", "Calls in this trace."),
    "conversation_id": ("--conversation", check_text, "ID", "Calls in this conversation."),
}


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them on as one RecordFilter named `wanted`."""

    @functools.wraps(command)
    def with_filter(**given: Any) -> None:
        wanted = RecordFilter(**{name: given.pop(name) for name in _OPTIONS})
        command(wanted=wanted, **given)

    result: Callable[..., None] = with_filter
    for name, (flag, callback, metavar, text) in reversed(_OPTIONS.items()):
        result = click.option(flag, name, callback=callback, metavar=metavar, help=text)(result)
    return result
