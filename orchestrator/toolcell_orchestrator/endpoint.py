"""Sends a request through the provider's official SDK, and reports each failure as a ModelError.

The SDK supplies credentials, headers, connections and event framing. Bodies go through its generic
`post` as bytes and come back as plain JSON: its typed methods walk the whole history on every turn
and build a model object for every event, and they would drop or add fields that must round-trip.
"""

import email.utils
import importlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2

from toolcell import ConfigError
from toolcell_orchestrator.errors import Fault, ModelError, reported
from toolcell_orchestrator.messages import Json
from toolcell_orchestrator.settings import ModelSettings

_CONNECT_SECONDS = 10


class Endpoint:
    def __init__(self, settings: ModelSettings, http_client: httpx2.AsyncClient | None) -> None:
        self.provider = "anthropic" if settings.api == "anthropic" else "openai"
        # Each SDK takes about a second to import, so only the one in use is.
        self._sdk = importlib.import_module(self.provider)
        self._owns_connections = http_client is None
        prefix = self.provider.upper()
        url = str(settings.base_url or os.environ.get(f"{prefix}_BASE_URL") or "").rstrip("/")
        variable = settings.api_key_env or f"{prefix}_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{variable} holds characters that no key has. Copy it again.")
        if not key and (settings.api_key_env or not (url or self.provider == "anthropic")):
            raise _no_key(settings, variable)
        if not key and url and not os.environ.get(f"{prefix}_AUTH_TOKEN"):
            # A local server takes any key, and the SDKs insist on one.
            key = "none"

        options: Json = {
            "api_key": key or None,
            "http_client": http_client,
            "timeout": httpx2.Timeout(settings.request_seconds, connect=_CONNECT_SECONDS),
            # The loop retries, because the SDKs do not once a stream has begun.
            "max_retries": 0,
        }
        if self.provider == "openai":
            self._client = self._sdk.AsyncOpenAI(base_url=url or None, **options)
        else:
            self._client = self._sdk.AsyncAnthropic(
                base_url=url.removesuffix("/v1") or None,
                # Its own span would count each request's tokens a second time.
                open_telemetry={"traces": False},
                **options,
            )
            if not (key or self._client.auth_token or self._client.credentials):
                raise _no_key(settings, variable)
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
            raise _refusal(error.body, error.response) from error
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ or error
            reason = str(cause) or type(cause).__name__
            raise ModelError(f"no answer from {self.url.netloc.decode()}: {reason}") from error
        except sdk.APIError as error:
            raise reported(error.body or error.message) from error

    async def _post(self, path: str, body: bytes, *, stream: bool) -> Any:
        options = {"cast_to": object, "stream": stream, "stream_cls": self._stream_class}
        try:
            return await self._client.post(path, content=body, **options)
        except self._sdk.APITimeoutError:
            raise
        except self._sdk.APIConnectionError:
            # Servers close connections that they offered to keep; a new one needs no backoff.
            return await self._client.post(path, content=body, **options)

    async def close(self) -> None:
        if self._owns_connections:
            await self._client.close()


def _no_key(settings: ModelSettings, variable: str) -> ConfigError:
    return ConfigError(
        f"{settings.model} needs a key: set {variable}, or give the base URL of a local server."
    )


def _refusal(body: object, response: httpx2.Response) -> ModelError:
    status = response.status_code if response.status_code != 200 else None
    error = reported(body, status, _retry_after(response.headers))
    advice = {"true": Fault.TRANSIENT, "false": Fault.PERMANENT}
    if error.fault in advice.values():
        error.fault = advice.get(response.headers.get("x-should-retry", ""), error.fault)
    return error


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
