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
import msgspec

from toolcell import ConfigError
from toolcell_orchestrator.core.errors import ErrorKind, ModelError, classify_error
from toolcell_orchestrator.core.messages import Json
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.clouds import cloud_client
from toolcell_orchestrator.models.destination import (
    NO_KEY,
    environment_headers,
    missing_key_error,
    resolve_destination,
    sdk_name,
    split_query,
)

_CONNECT_SECONDS = 10
_NO_KEY_SENT = (
    "This address was sent no key. Name the variable that holds its key with --api-key-env or "
    "api_key_env."
)


class ModelTransport:
    """The HTTP connections to one model's server, with the credentials meant for that server."""

    def __init__(self, settings: ModelSettings, http_client: httpx2.AsyncClient | None) -> None:
        self.provider = sdk_name(settings)
        # Each SDK takes about a second to import, so only the one in use is.
        self._sdk = importlib.import_module(self.provider)
        self._owns_connections = http_client is None
        self._keyless = False
        self._headers: Json = {}
        self._names_model_in_url = bool(settings.cloud) and settings.api == "anthropic"
        self._sign_in_errors: tuple[type[Exception], ...] = ()
        self._stream_errors: tuple[type[Exception], ...] = ()
        options: Json = {
            "http_client": http_client,
            "timeout": httpx2.Timeout(settings.request_seconds, connect=_CONNECT_SECONDS),
            # ModelCaller does the retrying, because the SDKs stop once a stream has begun.
            "max_retries": 0,
        }
        if self.provider == "anthropic":
            # Its own span would count each request's tokens a second time.
            options["open_telemetry"] = {"traces": False}
        if settings.cloud:
            self._omit(environment_headers(self.provider))
            cloud = cloud_client(self._sdk, settings, options)
            self._client, self.provider = cloud.client, cloud.provider_name
            self._sign_in_errors, self._stream_errors = cloud.sign_in_errors, cloud.stream_errors
        else:
            self._client = self._direct_client(settings, options)
        self.url: httpx2.URL = self._client.base_url
        self._stream_class = self._sdk.AsyncStream[object]

    def _omit(self, headers: tuple[str, ...]) -> None:
        self._headers |= {name.lower(): self._sdk.omit for name in headers}

    def _direct_client(self, settings: ModelSettings, options: Json) -> Any:
        """The client for the provider itself, or for a server that imitates it."""
        target = resolve_destination(settings)
        key, (url, query) = target.key, split_query(target.url)
        self._keyless = key == NO_KEY
        self._omit(target.omitted_headers)
        if "authorization" in self._headers:
            self._headers["authorization"] = f"Bearer {key}"
        options = {**options, "api_key": key or None, "default_query": query}
        if self.provider == "openai":
            if "api-version" in query:
                # Azure's dated API versions read the key from this header.
                self._headers["api-key"] = key
            return self._sdk.AsyncOpenAI(base_url=url or None, **options)
        try:
            client = self._sdk.AsyncAnthropic(base_url=url.removesuffix("/v1") or None, **options)
        except self._sdk.CredentialsError as error:
            raise ConfigError(f"{missing_key_error(settings)} {error}") from None
        if not (key or client.auth_token or client.credentials):
            raise missing_key_error(settings)
        return client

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
        except self._stream_errors as error:
            raise ModelError(f"the stream is damaged: {error}") from error

    async def _post(self, path: str, body: bytes, *, stream: bool) -> Any:
        options: Json = {
            "cast_to": object,
            "stream": stream,
            "stream_cls": self._stream_class,
            "options": {"headers": self._headers},
        }
        # Claude's cloud clients move the model's name from the body to the URL.
        options |= (
            {"body": msgspec.json.decode(body)} if self._names_model_in_url else {"content": body}
        )
        try:
            return await self._client.post(path, **options)
        except self._sign_in_errors as error:
            raise ModelError(f"could not sign in: {error}", ErrorKind.PERMANENT) from error
        except self._sdk.APITimeoutError:
            raise
        except self._sdk.APIConnectionError:
            # The server may have closed an idle connection, so try a new one at once.
            return await self._client.post(path, **options)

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
