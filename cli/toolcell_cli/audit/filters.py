"""The options that choose calls."""

import functools
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LAST_NANO = 2**63 - 1


def moment(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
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


def _outcome(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    from toolcell.v1.call_pb2 import Outcome

    known = {outcome_name(number): number for number in Outcome.values()}
    if (name := text.strip().upper().replace("-", "_").removeprefix("OUTCOME_")) not in known:
        raise click.BadParameter(f"choose one of {', '.join(known)}.")
    return known[name]


def _text(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable must not widen a search or an export to every call.
    if text == "":
        raise click.BadParameter("it is empty.")
    if text and re.search("[\ud800-\udfff]", text):
        raise click.BadParameter("it is not UTF-8.")
    return text


def outcome_name(number: Any) -> str:
    from toolcell.v1.call_pb2 import Outcome

    return Outcome.Name(number).removeprefix("OUTCOME_") if number else "RUNNING"


_OPTIONS = {
    "caller": ("--caller", _text, "NAME", "Calls by this caller."),
    "end_user": ("--end-user", _text, "NAME", "Calls made for this end user."),
    "tool": ("--tool", _text, "NAME", "Calls of this tool."),
    "outcome": ("--outcome", _outcome, "NAME", "Such as OK, DENIED, PENDING_APPROVAL or RUNNING."),
    "since_unix_nano": ("--since", moment, "TIME", "From this ISO time, or so long ago (2h, 7d)."),
    "until_unix_nano": ("--until", moment, "TIME", "Before this ISO time, or so long ago."),
    "trace_id": ("--trace", _text, "ID", "Calls in this trace."),
    "conversation_id": ("--conversation", _text, "ID", "Calls in this conversation."),
}


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them on as one RecordFilter named `wanted`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        from toolcell.v1.audit_pb2 import RecordFilter

        wanted = RecordFilter(**{name: given.pop(name) for name in _OPTIONS})
        command(wanted=wanted, **given)

    result: Callable[..., None] = gathered
    for name, (flag, callback, metavar, text) in reversed(_OPTIONS.items()):
        result = click.option(flag, name, callback=callback, metavar=metavar, help=text)(result)
    return result
