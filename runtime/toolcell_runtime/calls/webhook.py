"""Announces calls that wait for approval.

An announcement is made from the intent alone, which holds no argument, so it has none to leak.
It is signed as https://www.standardwebhooks.com specifies.
"""

import asyncio
import base64
import contextlib
import hmac
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from toolcell.v1 import record_pb2
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import ApprovalsConfig

if TYPE_CHECKING:
    import httpx2

log = logging.getLogger(__name__)

MAX_QUEUED = 1000
ATTEMPT_SECONDS = 10
PAUSES_SECONDS = (0, 1, 5)
DRAIN_SECONDS = 3
MIN_SECRET_BYTES = 24

_SECRET_PREFIX = "whsec_"


@dataclass(frozen=True)
class WebhookSettings:
    """The webhook of `[approvals]`, with its environment variables read."""

    url: str | None = None
    secret: bytes | None = field(default=None, repr=False)
    """None for the one that is derived from the store's signing key."""

    @classmethod
    def of(cls, config: ApprovalsConfig) -> "WebhookSettings":
        return cls(_url(config), _secret(config))


def _url(config: ApprovalsConfig) -> str | None:
    url = os.environ.get(config.webhook_env, "") if config.webhook_env else config.webhook
    if url is None:
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.strip()
    source = f"the variable {config.webhook_env}" if config.webhook_env else "`webhook`"
    raise SetupError(f"[approvals]: {source} must hold an http:// or https:// URL.")


def _secret(config: ApprovalsConfig) -> bytes | None:
    if (variable := config.webhook_secret_env) is None:
        return None
    text = os.environ.get(variable, "").strip().removeprefix(_SECRET_PREFIX)
    with contextlib.suppress(ValueError):
        if len(secret := base64.b64decode(text, validate=True)) >= MIN_SECRET_BYTES:
            return secret
    raise SetupError(
        f"[approvals]: the variable {variable} must hold at least {MIN_SECRET_BYTES} random bytes "
        "in base64. `openssl rand -base64 32` makes such a secret."
    )


def format_secret(secret: bytes) -> str:
    return _SECRET_PREFIX + base64.b64encode(secret).decode()


def signed_headers(
    secret: bytes, message_id: str, unix_seconds: int, body: bytes
) -> dict[str, str]:
    signature = hmac.digest(secret, f"{message_id}.{unix_seconds}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(unix_seconds),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def announcement(intent: record_pb2.Intent) -> dict[str, str]:
    return {
        "event": "approval.requested",
        # Chat services render this as markup, so it holds no free text.
        "text": f"{intent.caller} asks to run {intent.tool}. "
        f"Review it with: toolcell approvals show {intent.call_id}",
        "call_id": intent.call_id,
        "tool": intent.tool,
        "caller": intent.caller,
        "end_user": intent.end_user,
        "rule": intent.decision.rule,
        "reason": intent.decision.reason,
        "trace_id": intent.trace_id,
        "expires": datetime.fromtimestamp(intent.expire_unix_nano // 10**9, UTC).isoformat(),
    }


class Webhook:
    """Posts announcements in the background, one at a time, each attempt signed afresh."""

    def __init__(self, derive_secret: Callable[[str], bytes]) -> None:
        self._derive_secret = derive_secret
        self._queue = asyncio.Queue[tuple[str, WebhookSettings, dict[str, str]]](MAX_QUEUED)

    def secret(self, settings: WebhookSettings) -> bytes:
        return settings.secret or self._derive_secret("approvals webhook")

    def announce(self, settings: WebhookSettings, intent: record_pb2.Intent) -> None:
        try:
            if settings.url:
                self._queue.put_nowait((settings.url, settings, announcement(intent)))
        except asyncio.QueueFull:
            log.warning("Call %s was not announced: the webhook is too far behind.", intent.call_id)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sender = asyncio.create_task(self._send_all())
        try:
            yield
            # A runtime started for one command stops right after its call.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._queue.join(), DRAIN_SECONDS)
        finally:
            sender.cancel()
            await asyncio.wait([sender])

    async def _send_all(self) -> None:
        while True:
            url, settings, body = await self._queue.get()
            for pause in PAUSES_SECONDS:
                await asyncio.sleep(pause)
                if not (problem := await _post(url, body, self.secret(settings))):
                    break
            else:
                log.warning("Call %s was not announced: %s.", body["call_id"], problem)
            self._queue.task_done()


async def _post(url: str, body: dict[str, str], secret: bytes) -> str:
    """Returns what went wrong, if anything, without the URL, which is often a secret."""
    content = json.dumps(body).encode()
    headers = signed_headers(secret, f"msg_{body['call_id']}", int(time.time()), content)
    try:
        async with (
            asyncio.timeout(ATTEMPT_SECONDS),
            await asyncio.to_thread(_client) as client,
            client.stream("POST", url, content=content, headers=headers) as response,
        ):
            return "" if response.is_success else f"the webhook answered {response.status_code}"
    except Exception as error:
        return f"the webhook failed with {type(error).__name__}"


def _client() -> "httpx2.AsyncClient":
    """Slow: it imports the library and reads the system's certificates."""
    import httpx2

    # At INFO it logs each URL.
    logging.getLogger(httpx2.__name__).setLevel(logging.WARNING)
    return httpx2.AsyncClient(timeout=None)
