"""The sessions of people who have signed in to the console. They are kept only in memory."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field

from toolcell.v1.identities_pb2 import GetCallerResponse
from toolcell_cli.console.code_flow import CodeFlow, Tokens
from toolcell_runtime.credentials.issuer_client import IssuerError

log = logging.getLogger(__name__)

SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 10_000
MAX_SESSIONS_OF_ONE_PERSON = 20

_RENEW_SECONDS = 30


@dataclass
class Session:
    user: GetCallerResponse
    tokens: Tokens
    ends: float
    renewing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Sessions:
    """Each session by the secret in its cookie. Past a limit, the oldest gives way."""

    def __init__(self, flow: CodeFlow) -> None:
        self._flow = flow
        self._open: dict[str, Session] = {}

    def start(self, user: GetCallerResponse, tokens: Tokens) -> str:
        now = time.time()
        self._open = {key: each for key, each in self._open.items() if each.ends > now}
        theirs = [key for key, each in self._open.items() if each.user.caller == user.caller]
        if len(theirs) >= MAX_SESSIONS_OF_ONE_PERSON:
            self.end(theirs[0])
        elif len(self._open) >= MAX_SESSIONS:
            self.end(next(iter(self._open)))
        secret = secrets.token_urlsafe(32)
        self._open[secret] = Session(user, tokens, now + SESSION_SECONDS)
        return secret

    def end(self, secret: str) -> None:
        self._open.pop(secret, None)

    async def find(self, secret: str) -> Session | None:
        """None if it has ended, as it does when its ID token expires and cannot be renewed."""
        if not (session := self._open.get(secret)):
            return None
        async with session.renewing:  # An issuer may accept a refresh token only once.
            tokens, now = session.tokens, time.time()
            if tokens.refresh_token and tokens.expires - _RENEW_SECONDS < now < session.ends:
                try:
                    session.tokens = await self._flow.refresh(tokens)
                except IssuerError as error:
                    log.warning("A session of %s was not renewed. %s", session.user.caller, error)
        if min(session.ends, session.tokens.expires) <= time.time():
            self.end(secret)
        return self._open.get(secret)
