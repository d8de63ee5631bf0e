"""Warns of tokens and certificates before they expire."""

from dataclasses import dataclass
from datetime import UTC, datetime

DAY_SECONDS = 86_400
WARNING_SECONDS = 14 * DAY_SECONDS


@dataclass(frozen=True)
class Expiry:
    """When one credential was issued and when it expires, in seconds since the Unix epoch."""

    label: str
    """What its metric is labelled with: a token's caller, or a certificate's key in [server]."""
    description: str
    remedy: str
    issued: float
    expires: float

    def warning(self, now: float) -> str:
        """What to tell the operator. Empty while the expiry is far off."""
        lifetime = self.expires - self.issued
        # A credential that lasts only hours is renewed by a program, and is always near its end.
        notice = lifetime / 4 if lifetime <= DAY_SECONDS / 2 else WARNING_SECONDS
        if self.expires - now > notice:
            return ""
        verb = "expires" if self.expires > now else "expired"
        when = datetime.fromtimestamp(self.expires, UTC)
        return f"{self.description} {verb} at {when:%Y-%m-%dT%H:%M:%SZ}. {self.remedy}"
