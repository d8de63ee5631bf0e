"""The few requests that the engine makes. Objects stay plain JSON, and a failure is EngineError."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from kubernetes_asyncio.client.rest import RESTClientObject

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.engines.engine import EngineError
from toolcell_runtime.sandbox.engines.kubernetes.credentials import Credentials
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig

REQUEST_SECONDS = 15
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

Json = dict[str, Any]
_T = TypeVar("_T")


class ApiError(EngineError):
    """The API server refused a request. If it is busy, `retry_after` is the wait in seconds."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None) -> None:
        super().__init__(f"Kubernetes answered {status}: {message}")
        self.status = status
        asked = headers.get("Retry-After", "") if headers else ""
        busy = status == HTTPStatus.TOO_MANY_REQUESTS or (status >= 500 and asked)
        self.retry_after = (int(asked) if asked.isdecimal() else 1) if busy else None


@contextmanager
def _as_engine_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(error.status, "the pod cannot be attached to", error.headers) from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise EngineError(f"Kubernetes does not answer ({str(error) or 'timed out'}).") from error


class Pods:
    """The pods of one namespace. A request waits up to `patience` seconds for a busy server."""

    def __init__(self, credentials: Credentials, patience: float) -> None:
        self.namespace = credentials.namespace
        self._credentials = credentials
        self._patience = patience
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        self._url = f"{credentials.settings.host}/api/v1/namespaces/{self.namespace}/pods"

    @classmethod
    async def connect(cls, config: KubernetesConfig, patience: float = REQUEST_SECONDS) -> "Pods":
        pods = cls(await Credentials.find(config), patience)
        try:
            pods._session()
        except OSError as error:
            raise SetupError(f"Cannot read the cluster's certificates ({error}).") from error
        return pods

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def ping(self, selector: str) -> None:
        """A server that says that it is busy has answered."""
        query = {"labelSelector": selector, "limit": 1}
        try:
            await self._json("GET", "", params=query, accept=_ONLY_METADATA, patient=False)
        except ApiError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise

    async def annotate(self, name: str, annotations: Mapping[str, str]) -> None:
        patch = json.dumps({"metadata": {"annotations": annotations}})
        body = aiohttp.BytesPayload(patch.encode(), content_type="application/merge-patch+json")
        await self._json("PATCH", f"/{name}", data=body, missing_ok=True)

    async def create(self, pod: Json) -> None:
        await self._json("POST", "", json=pod)

    async def get(self, name: str) -> Json | None:
        return await self._json("GET", f"/{name}", missing_ok=True) or None

    async def labels(self, selector: str) -> dict[str, Mapping[str, str]]:
        """Of the pods that are not already being deleted, by name."""
        query = {"labelSelector": selector}
        found = await self._json("GET", "", params=query, accept=_ONLY_METADATA)
        pods = (pod["metadata"] for pod in found.get("items") or ())
        return {pod["name"]: pod["labels"] for pod in pods if "deletionTimestamp" not in pod}

    async def delete(self, name: str) -> None:
        await self._json("DELETE", f"/{name}", missing_ok=True)

    async def watch(self, name: str) -> AsyncGenerator[Json]:
        """The pod as it is now and after each change, until it is gone."""
        while pod := await self.get(name):
            yield pod
            query = {
                "watch": "true",
                "fieldSelector": f"metadata.name={name}",
                "resourceVersion": pod["metadata"]["resourceVersion"],
            }
            with _as_engine_errors():
                async with await self._send(
                    partial(self._request, "GET", "", params=query)
                ) as sent:
                    async for line in sent.content:
                        event = json.loads(line)
                        if event["type"] != "MODIFIED":
                            break
                        yield event["object"]

    async def attach(self, name: str, container: str) -> aiohttp.ClientWebSocketResponse:
        query = {"container": container, "stdin": "true", "stdout": "true", "stderr": "true"}

        async def attempt() -> aiohttp.ClientWebSocketResponse:
            options = await self._options("*/*")
            socket: aiohttp.ClientWebSocketResponse = await self._session().ws_connect(
                f"{self._url}/{name}/attach",
                params=query,
                protocols=["v4.channel.k8s.io"],
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
                **options,
            )
            return socket

        return await self._send(attempt)

    async def _json(
        self, method: str, path: str, *, missing_ok: bool = False, patient: bool = True, **more: Any
    ) -> Json:
        async def attempt() -> Json:
            async with await self._request(method, path, **more) as response:
                return dict(await response.json())

        try:
            return await self._send(attempt, patient)
        except ApiError as error:
            if missing_ok and error.status == HTTPStatus.NOT_FOUND:
                return {}
            raise

    async def _send(self, attempt: Callable[[], Awaitable[_T]], patient: bool = True) -> _T:
        """Tries again with new credentials after a 401, and after the wait that a 429 asks for."""
        deadline, renewed = time.monotonic() + self._patience * patient, False
        while True:
            version = self._credentials.version
            try:
                with _as_engine_errors():
                    async with asyncio.timeout(REQUEST_SECONDS):
                        return await attempt()
            except ApiError as error:
                if error.status == HTTPStatus.UNAUTHORIZED and not renewed:
                    renewed = True
                    with _as_engine_errors():
                        async with asyncio.timeout(REQUEST_SECONDS):
                            await self._credentials.renew(version)
                elif error.retry_after is None or time.monotonic() + error.retry_after >= deadline:
                    raise
                else:  # Spread out, so that the pods that were refused together are not again.
                    await asyncio.sleep(error.retry_after + random.uniform(0.05, 0.25))

    async def _request(
        self, method: str, path: str, accept: str = "application/json", **more: Any
    ) -> aiohttp.ClientResponse:
        options = await self._options(accept) | more
        response = await self._session().request(method, self._url + path, **options)
        if response.status < HTTPStatus.BAD_REQUEST:
            return response
        async with response:
            is_json = response.content_type == "application/json"
            message = (await response.json()).get("message") if is_json else response.reason
        raise ApiError(response.status, str(message), response.headers)

    async def _options(self, accept: str) -> dict[str, Any]:
        settings = self._credentials.settings
        return {
            "headers": {"accept": accept, **await self._credentials.headers()},
            "server_hostname": settings.tls_server_name,
            "proxy": settings.proxy,
        }

    def _session(self) -> aiohttp.ClientSession:
        """A renewed certificate needs new connections, while pods stay attached by the old ones."""
        settings = self._credentials.settings
        if settings.cert_file not in self._sessions:
            # Each sandbox holds a connection, so the library's cap of 100 is lifted.
            self._sessions[settings.cert_file] = RESTClientObject(settings, maxsize=0).pool_manager
        return self._sessions[settings.cert_file]
