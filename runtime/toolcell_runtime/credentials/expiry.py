"""Warns of tokens and certificates before they expire."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from toolcell_runtime.policy.access import AccessState

log = logging.getLogger(__name__)

DAY_SECONDS = 86_400
WARNING_SECONDS = 14 * DAY_SECONDS
_CHECK_SECONDS = 300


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


def token_expiries(access: AccessState) -> list[Expiry]:
    """The expiries of the tokens that work now, will expire, and have not been rotated."""
    return [
        Expiry(
            label=token["caller"],
            description=f"The token {token['token_id']} of {token['caller']}",
            remedy=f"Replace it with `toolcell tokens rotate {token['token_id']}`.",
            issued=token["create_unix_nano"] / 1e9,
            expires=token["expire_unix_nano"] / 1e9,
        )
        for token in access.tokens_by_hash.values()
        if token["expire_unix_nano"] > time.time_ns()
        and "replaced_by" not in token
        and token["token_id"] not in access.suspended_token_ids
    ]


def warnings(expiries: Iterable[Expiry]) -> list[str]:
    now = time.time()
    return [warning for expiry in expiries if (warning := expiry.warning(now))]


async def warn_forever(expiries: Callable[[], Iterable[Expiry]], changed: asyncio.Event) -> None:
    """Logs each expiry as soon as it is near, and then once a day."""
    logged: dict[str, float] = {}
    while True:
        changed.clear()
        now = time.time()
        logged = {warning: at for warning, at in logged.items() if now - at < DAY_SECONDS}
        for warning in warnings(expiries()):
            if warning not in logged:
                log.warning("%s", warning)
                logged[warning] = now
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), _CHECK_SECONDS)
