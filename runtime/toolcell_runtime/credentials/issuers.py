"""Verifies OIDC tokens, and keeps each issuer's keys up to date.

- Keys are fetched in the background. Only a token that no known key signed waits for a fetch.
- However many such tokens arrive, an issuer is asked at most once in MIN_FETCH_SECONDS.
- When a fetch fails, the last keys stay in use.
- A token's signature is checked once, and again only after the keys or the settings change.
"""

import asyncio
import hashlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jwt

from toolcell_runtime.core.errors import unauthenticated, unavailable
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.credentials.issuer_client import IssuerClient, IssuerError
from toolcell_runtime.policy.config import IssuerConfig, KeySource
from toolcell_runtime.policy.jwts import NoMatchingKey, Principal, UnverifiedToken, signing_keys

log = logging.getLogger(__name__)

REFRESH_SECONDS = 300
RETRY_SECONDS = 15
MIN_FETCH_SECONDS = 2
MAX_WAITING_REQUESTS = 1000
MAX_REMEMBERED_TOKENS = 20_000


class IssuerKeys:
    """One issuer's signing keys, and the task that fetches them."""

    def __init__(
        self, source: KeySource, tasks: TaskSet, on_change: Callable[[], None], fetch_early: bool
    ) -> None:
        self.keys: list[jwt.PyJWK] = []
        self.problem = ""
        """Why the latest fetch failed. Empty if it did not."""
        self._source = source
        self._on_change = on_change
        self._published: list[Any] = []
        self._wanted = asyncio.Event()
        self._next_fetch = asyncio.Event()
        """Is set when the fetch that starts next has ended."""
        self._waiting = 0
        self.task = tasks.start(self._fetch_forever(fetch_early))

    async def refresh(self) -> None:
        """Waits for a fetch that starts after now, since an earlier one can miss a new key."""
        if self._waiting >= MAX_WAITING_REQUESTS:
            raise unavailable("ISSUER_UNAVAILABLE", "Too many requests wait for the issuer's keys.")
        self._waiting += 1
        self._wanted.set()
        try:
            await self._next_fetch.wait()
        finally:
            self._waiting -= 1

    async def _fetch_forever(self, fetch_early: bool) -> None:
        try:
            if not fetch_early:
                await self._wanted.wait()
            while True:
                self._wanted.clear()
                this_fetch, self._next_fetch = self._next_fetch, asyncio.Event()
                try:
                    await self._try_fetch()
                finally:
                    this_fetch.set()
                await asyncio.sleep(MIN_FETCH_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_SECONDS if self.problem else REFRESH_SECONDS):
                        await self._wanted.wait()
        finally:
            self._next_fetch.set()

    async def _try_fetch(self) -> None:
        try:
            await self._fetch()
            self.problem = ""
        except Exception as error:
            problem = f"The keys of {self._source.issuer} cannot be fetched. {error}"
            if problem != self.problem:
                log.warning("%s", problem, exc_info=not isinstance(error, IssuerError))
            self.problem = problem

    async def _fetch(self) -> None:
        source = self._source
        client = IssuerClient(source.issuer, source.ca, source.token_file)
        url = source.keys_url or (await client.discover("jwks_uri"))["jwks_uri"]
        if not isinstance(published := (await client.request(url)).get("keys"), list):
            raise IssuerError(f"{url} is not a JSON Web Key Set.")
        if published != self._published:
            self.keys, self._published = await asyncio.to_thread(signing_keys, published), published
            self._on_change()
        if not self.keys:
            raise IssuerError(f"{url} has no RSA key of 2048 bits or more, nor an elliptic one.")


class Issuers:
    """The issuers that [[oidc]] names, and the tokens of theirs that have been verified."""

    def __init__(self, *, fetch_early: bool = True) -> None:
        """Without `fetch_early`, an issuer is first asked when a token of its arrives."""
        self._fetch_early = fetch_early
        self._configs: Sequence[IssuerConfig] = ()
        self._keys: dict[KeySource, IssuerKeys] = {}
        self._verified: OrderedDict[bytes, Principal] = OrderedDict()
        self._tasks = TaskSet()

    def configure(self, configs: Sequence[IssuerConfig]) -> None:
        """An issuer whose keys come from the same place as before keeps them."""
        if configs is self._configs:
            return
        self._configs = configs
        self._verified.clear()
        sources = {config.key_source for config in configs}
        for source in self._keys.keys() - sources:
            self._keys.pop(source).task.cancel()
        for source in sources - self._keys.keys():
            self._keys[source] = IssuerKeys(
                source, self._tasks, self._verified.clear, self._fetch_early
            )

    async def close(self) -> None:
        await self._tasks.cancel()

    def problems(self) -> list[tuple[str, str]]:
        """Each issuer, and why its keys cannot be fetched. Empty text if they can."""
        return [(source.issuer, keys.problem) for source, keys in list(self._keys.items())]

    async def verify(self, token: str) -> Principal:
        """Raises RequestError, which says why the token is refused."""
        digest = hashlib.sha256(token.encode(errors="replace")).digest()
        if (principal := self._verified.get(digest)) is None:
            principal = self._verified[digest] = await self._verify_signature(token)
            if len(self._verified) > MAX_REMEMBERED_TOKENS:
                self._verified.popitem(last=False)
        principal.require_unexpired(time.time())
        return principal

    async def _verify_signature(self, text: str, may_fetch: bool = True) -> Principal:
        token = UnverifiedToken(text, self._configs)
        keys = self._keys[token.issuer.key_source]
        with suppress(NoMatchingKey):
            return token.verify(keys.keys)
        if may_fetch:
            await keys.refresh()
            # From the start, since the settings may have changed meanwhile.
            return await self._verify_signature(text, may_fetch=False)
        if keys.problem or not keys.keys:
            message = (
                "No known key signed the token, and its issuer's keys cannot be fetched just now. "
                "`toolcell status` shows an operator why."
            )
            raise unavailable("ISSUER_UNAVAILABLE", message)
        raise unauthenticated("BAD_CREDENTIAL", "None of its issuer's keys signed the token.")
