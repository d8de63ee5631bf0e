"""The viewer's time zone, and the period that a page covers."""

import time
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from starlette.exceptions import HTTPException

from toolcell_cli.audit.filters import to_unix_nano

# Each preset's label, start and end.
PERIODS = {
    "any": ("Any time", "", ""),
    "15 minutes": ("15 min", "15m", ""),
    "hour": ("1 hour", "1h", ""),
    "6 hours": ("6 hours", "6h", ""),
    "day": ("24 hours", "24h", ""),
    "week": ("7 days", "7d", ""),
    "month": ("30 days", "30d", ""),
    "today": ("Today", "today", ""),
    "yesterday": ("Yesterday", "yesterday", "today"),
}

_HALF_A_YEAR = 182 * 86_400 * 10**9


@cache
def zone_names() -> dict[str, str]:
    """By their lower-case form."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


class Clock:
    """Writes times in one zone. Without a known name, that is the zone of this machine."""

    def __init__(self, name: str = "") -> None:
        self.name = name and zone_names().get(name.lower(), "")
        self.zone = ZoneInfo(self.name) if self.name else None

    @property
    def label(self) -> str:
        now = datetime.now().astimezone(self.zone)
        name, offset = self.name or f"{now:%Z}", f"{now:%z}"
        return name if name == "UTC" else f"{name} (UTC{offset[:3]}:{offset[3:]})"

    def local(self, unix_nano: int) -> datetime:
        return datetime.fromtimestamp(unix_nano // 10**9).astimezone(self.zone)

    def full(self, unix_nano: int) -> str:
        return f"{self.local(unix_nano):%Y-%m-%d %H:%M:%S %Z}"

    def seconds(self, unix_nano: int) -> str:
        return f"{self.local(unix_nano):%Y-%m-%d %H:%M:%S}"

    def minutes(self, unix_nano: int) -> str:
        moment = self.local(unix_nano)
        year = "" if abs(time.time_ns() - unix_nano) < _HALF_A_YEAR else f" {moment.year}"
        return f"{moment:%a} {moment.day} {moment:%b}{year} {moment:%H:%M}"

    def span(self, since: int, until: int) -> str:
        end = self.local(until)
        same_day = self.local(since).date() == end.date()
        return f"{self.minutes(since)} – {f'{end:%H:%M}' if same_day else self.minutes(until)}"

    def in_link(self, unix_nano: int) -> str:
        """With its offset, so that a link means the same to someone in another zone."""
        return self.local(unix_nano).isoformat()

    def in_form(self, unix_nano: int) -> str:
        return f"{self.local(unix_nano):%Y-%m-%dT%H:%M}" if unix_nano else ""


@dataclass(frozen=True)
class Period:
    """A preset, or two times. A time of 0 is no bound."""

    preset: str
    since: int
    until: int
    query: dict[str, str]
    """What a link needs in order to keep it."""


def period(clock: Clock, preset: str, since: str, until: str, default: str) -> Period:
    if preset and preset not in PERIODS:
        raise HTTPException(400, f"The period must be one of: {', '.join(PERIODS)}.")
    if preset or not (since or until):
        preset = preset or default
        _, since, until = PERIODS[preset]
    try:
        start, end = (to_unix_nano(text, clock.zone) if text else 0 for text in (since, until))
    except ValueError as error:
        raise HTTPException(400, f"The period cannot be read: {error}") from None
    if end and end <= start:
        raise HTTPException(400, "The period must begin before it ends.")
    times = {name: clock.in_link(at) for name, at in (("since", start), ("until", end)) if at}
    return Period(preset, start, end, {"period": preset} if preset else times)
