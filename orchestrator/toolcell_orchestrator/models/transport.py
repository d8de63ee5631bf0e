"""Sends a request through the provider's official SDK, and reports each failure as a ModelError.

The SDK supplies credentials, headers, connections and event framing. Bodies go through its generic
`post` as bytes and come back as plain JSON: its typed methods walk the whole history on every turn
and build a model object for every event, and they would drop or add fields that must round-trip.
"""

import email.utils
import importlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2

from toolcell import ConfigError
from toolcell_orchestrator.core.errors import ErrorKind, ModelError, classify_error
from toolcell_orchestrator.core.messages import Json
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.destination import NO_KEY, missing_key_error, resolve_destination

_CONNECT_SECONDS = 10
_NO_KEY_SENT = (
    "This address was sent no key. Name the variable that holds its key with --api-key-env or "
    "api_key_env."
)


class ModelTransport:
    """The HTTP connections to one model's server, with the credentials meant for that server."""

    def __init__(self, settings: ModelSettings, http_client: httpx2.AsyncClient | None) -> None:
        target = resolve_destination(settings)
        self.provider, url, key = target.provider, target.url, target.key
        # Each SDK takes about a second to import, so only the one in use is.
        self._sdk = importlib.import_module(self.provider)
        self._owns_connections = http_client is None
        self._keyless = key == NO_KEY
        self._headers: Json = {name.lower(): self._sdk.omit for name in target.omitted_headers}
        if "authorization" in self._headers:
            self._headers["authorization"] = f"Bearer {key}"

        options: Json = {
            "api_key": key or None,
            "http_client": http_client,
            "timeout": httpx2.Timeout(settings.request_seconds, connect=_CONNECT_SECONDS),
            # ModelCaller does the retrying, because the SDKs stop once a stream has begun.
            "max_retries": 0,
        }
        if self.provider == "openai":
            self._client = self._sdk.AsyncOpenAI(base_url=url or None, **options)
        else:
            try:
                self._client = self._sdk.AsyncAnthropic(
                    base_url=url.removesuffix("/v1") or None,
                    # Its own span would count each request's tokens a second time.
                    open_telemetry={"traces": False},
                    **options,
                )
            except self._sdk.CredentialsError as error:
                raise ConfigError(f"{missing_key_error(settings)} {error}") from None
            if not (key or self._client.auth_token or self._client.credentials):
                raise missing_key_error(settings)
        self.url: httpx2.URL = self._client.base_url
        self._stream_class = self._sdk.AsyncStream[object]

    async def send(self, path: str, body: bytes, on_event: Callable[[Json], None] | None) -> Any:
        """Returns the response's JSON, or with `on_event` streams the response to it."""
        sdk = self._sdk
        try:
            response = await self._post(path, body, stream=on_event is not None)
            if on_event is None:
                return response
            async with response:
                async for event in response:
                    on_event(event)
            return None
        except sdk.APIStatusError as error:
            failure = _status_error(error.body, error.response)
            if self._keyless and failure.status in (401, 403):
                failure.args = (f"{failure} ({_NO_KEY_SENT})",)
            raise failure from error
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ or error
            reason = str(cause) or type(cause).__name__
            raise ModelError(f"no answer from {self.url.netloc.decode()}: {reason}") from error
        except sdk.APIError as error:
            raise classify_error(error.body or error.message) from error

    async def _post(self, path: str, body: bytes, *, stream: bool) -> Any:
        options = {
            "cast_to": object,
            "stream": stream,
            "stream_cls": self._stream_class,
            "options": {"headers": self._headers},
        }
        try:
            return await self._client.post(path, content=body, **options)
        except self._sdk.APITimeoutError:
            raise
        except self._sdk.APIConnectionError:
            # The server may have closed an idle connection, so try a new one at once.
            return await self._client.post(path, content=body, **options)

    async def close(self) -> None:
        if self._owns_connections:
            await self._client.close()


def _status_error(body: object, response: httpx2.Response) -> ModelError:
    status = response.status_code if response.status_code != 200 else None
    error = classify_error(body, status, _retry_after(response.headers))
    advice = {"true": ErrorKind.TRANSIENT, "false": ErrorKind.PERMANENT}
    if error.kind in advice.values():
        error.kind = advice.get(response.headers.get("x-should-retry", ""), error.kind)
    return error


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
