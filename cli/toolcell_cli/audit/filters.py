"""The options that filter calls, and the times and outcomes that the console accepts too."""

import functools
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any

import click

from toolcell import Outcome
from toolcell.v1 import call_pb2
from toolcell.v1.audit_pb2 import RecordFilter
from toolcell_runtime.core.outcomes import FAILED, REFUSED

OUTCOMES: dict[str, Sequence["call_pb2.Outcome.ValueType"]] = {
    "failed": FAILED,
    "refused": REFUSED,
    **{Outcome.from_proto(number): [number] for number in call_pb2.Outcome.values()},
}
"""What a filter can ask for, and the outcomes that each name stands for."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_LAST_NANO = 2**63 - 1


def to_seconds(text: str) -> float | None:
    """A length of time such as 250ms or 2h, or None if the text is not one."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) ?([a-z]+)", text.strip().lower())
    return float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else None


def to_unix_nano(text: str, zone: tzinfo | None = None) -> int:
    """A time with no offset of its own is in `zone`, else in this machine's. Raises ValueError."""
    text = text.strip()
    try:
        if (ago := to_seconds(text)) is not None:
            seconds = time.time() - ago
        elif text.lower() in _DAYS_AGO:
            day = datetime.now(zone).date() - timedelta(_DAYS_AGO[text.lower()])
            seconds = datetime(day.year, day.month, day.day, tzinfo=zone).timestamp()
        else:
            moment = datetime.fromisoformat(text.upper())
            seconds = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            "give a time such as 2027-01-31, 2027-01-31T09:00Z, today or yesterday, "
            "or 15m, 2h or 7d for so long ago."
        ) from None
    # At least 1, since 0 would mean no bound at all.
    return min(max(round(seconds * 1e6) * 1000, 1), _LAST_NANO)


def parse_time(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else to_unix_nano(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_length(
    context: click.Context, option: click.Parameter, text: str | None
) -> float | None:
    if text is not None and to_seconds(text) is None:
        raise click.BadParameter("give a length of time with its unit, such as 250ms, 2s or 1m.")
    return None if text is None else to_seconds(text)


def _parse_outcomes(
    context: click.Context, option: click.Parameter, text: str | None
) -> Sequence[int]:
    if text is None:
        return ()
    asked = text.strip().upper().replace("-", "_").removeprefix("OUTCOME_")
    if not (outcomes := OUTCOMES.get(asked) or OUTCOMES.get(asked.lower())):
        raise click.BadParameter(f"choose one of {', '.join(OUTCOMES)}.")
    return outcomes


def check_text(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable must not widen a search or an export to every call.
    if text == "":
        raise click.BadParameter("it is empty.")
    if text and re.search("[\ud800-\udfff]", text):
        raise click.BadParameter("it is not UTF-8.")
    return text


_TIMES = "an ISO time, an age (2h), or the local midnight that began `today` or `yesterday`"
_OPTIONS = {
    "caller": ("--caller", check_text, "NAME", "Calls by this caller."),
    "end_user": ("--end-user", check_text, "NAME", "Calls made for this end user."),
    "tool": ("--tool", check_text, "NAME", "Calls of this tool."),
    "outcomes": (
        "--outcome",
        _parse_outcomes,
        "NAME",
        "Calls with this outcome, such as DENIED, or all that `failed` or were `refused`.",
    ),
    "since_unix_nano": ("--since", parse_time, "TIME", f"Calls since {_TIMES}."),
    "until_unix_nano": ("--until", parse_time, "TIME", f"Calls before {_TIMES}."),
    "min_seconds": ("--slower-than", _parse_length, "LENGTH", "Calls that ran at least this long."),
    "host": ("--host", check_text, "HOST", "Calls that reached this host, or were refused it."),
    "trace_id": ("--trace", check_text, "ID", "Calls in this trace."),
    "conversation_id": ("--conversation", check_text, "ID", "Calls in this conversation."),
}


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them on as one RecordFilter named `wanted`."""

    @functools.wraps(command)
    def with_filter(**given: Any) -> None:
        wanted = RecordFilter(**{name: given.pop(name) for name in _OPTIONS})
        if len(wanted.outcomes) == 1:  # An export's header then names it as it always has.
            wanted.outcome = wanted.outcomes.pop()
        command(wanted=wanted, **given)

    result: Callable[..., None] = with_filter
    for name, (flag, callback, metavar, text) in reversed(_OPTIONS.items()):
        result = click.option(flag, name, callback=callback, metavar=metavar, help=text)(result)
    return result


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --since and --until, as Unix nanoseconds or None."""
    for flag, text in (("--until", f"Before {_TIMES}."), ("--since", f"Since {_TIMES}.")):
        command = click.option(flag, callback=parse_time, metavar="TIME", help=text)(command)
    return command
