"""The few requests that the engine makes. Objects stay plain JSON, and a failure is EngineError."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes_asyncio import config as loader
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.engines.engine import EngineError
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig

REQUEST_SECONDS = 15
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

Json = dict[str, Any]


class ApiError(EngineError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {status}: {message}")
        self.status = status


@contextmanager
def _as_engine_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(error.status, "the pod cannot be attached to") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise EngineError(f"Kubernetes does not answer ({error or 'timed out'}).") from error


class Pods:
    """The pods of one namespace."""

    def __init__(self, settings: Configuration, namespace: str) -> None:
        self.namespace = namespace
        self._settings = settings
        # Each sandbox holds a connection, so the library's cap of 100 is lifted.
        self._session: aiohttp.ClientSession = RESTClientObject(settings, maxsize=0).pool_manager
        self._url = f"{settings.host}/api/v1/namespaces/{namespace}/pods"

    @classmethod
    async def connect(cls, config: KubernetesConfig) -> "Pods":
        settings = Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not config.kubeconfig:
                loader.load_incluster_config(settings)
                namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                file = str(config.kubeconfig) if config.kubeconfig else None
                found = await loader.load_kube_config(
                    file, config.context, settings, persist_config=False
                )
                namespace = (found.current_context or {})["context"].get("namespace", "default")
            return cls(settings, config.namespace or namespace)
        except (loader.ConfigException, OSError) as error:
            raise SetupError(
                f"Cannot find the cluster ({error}). Run in a pod with a service account token, "
                "or set [sandbox.kubernetes] kubeconfig."
            ) from error

    async def close(self) -> None:
        await self._session.close()

    async def create(self, pod: Json) -> None:
        await self._json("POST", "", json=pod)

    async def get(self, name: str) -> Json | None:
        return await self._json("GET", f"/{name}", missing_ok=True) or None

    async def labels(self, selector: str, limit: int = 0) -> dict[str, Mapping[str, str]]:
        """Of the pods that are not already being deleted, by name."""
        query = {"labelSelector": selector, "limit": limit}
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
            async with self._request("GET", "", params=query) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] != "MODIFIED":
                        break
                    yield event["object"]

    async def attach(self, name: str, container: str) -> aiohttp.ClientWebSocketResponse:
        query = {"container": container, "stdin": "true", "stdout": "true", "stderr": "true"}
        with _as_engine_errors():
            async with asyncio.timeout(REQUEST_SECONDS):
                socket: aiohttp.ClientWebSocketResponse = await self._session.ws_connect(
                    f"{self._url}/{name}/attach",
                    params=query,
                    protocols=["v4.channel.k8s.io"],
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    **await self._options("*/*"),
                )
        return socket

    async def _json(self, method: str, path: str, *, missing_ok: bool = False, **more: Any) -> Json:
        try:
            with _as_engine_errors():
                async with (
                    asyncio.timeout(REQUEST_SECONDS),
                    self._request(method, path, **more) as response,
                ):
                    return dict(await response.json())
        except ApiError as error:
            if missing_ok and error.status == 404:
                return {}
            raise

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, accept: str = "application/json", **more: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with _as_engine_errors():
            options = await self._options(accept) | more
            async with self._session.request(method, self._url + path, **options) as response:
                if response.status >= 400:
                    is_json = response.content_type == "application/json"
                    message = (await response.json()).get("message") if is_json else response.reason
                    raise ApiError(response.status, str(message))
                yield response

    async def _options(self, accept: str) -> dict[str, Any]:
        # Asked each time, since tokens are rotated.
        credentials = await self._settings.auth_settings()
        headers = {entry["key"]: entry["value"] for entry in credentials.values() if entry["value"]}
        return {
            "headers": {"accept": accept, **headers},
            "server_hostname": self._settings.tls_server_name,
            "proxy": self._settings.proxy,
        }
