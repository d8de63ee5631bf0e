"""Finds the cluster and the credentials for it, and renews those that expire."""

import asyncio
import logging
import math
import os
import time
from pathlib import Path
from typing import Self

from kubernetes_asyncio import config as loading
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.kube_config import KubeConfigLoader

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.engines.engine import EngineError
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_EXPIRY = "exec_plugin_expiry"
_SHARE_OF_LIFETIME = 0.8

_log = logging.getLogger(__name__)


class Credentials:
    """A kubeconfig's credentials, or else the pod's own token, which the library reads again."""

    def __init__(
        self, settings: Configuration, namespace: str, loader: KubeConfigLoader | None
    ) -> None:
        self.settings = settings
        self.namespace = namespace
        self.version = 0
        """Goes up with each renewal, so that requests that are refused together cause only one."""
        self._loader = loader
        self._renewing = asyncio.Lock()
        self._note_expiry()

    @classmethod
    async def find(cls, config: KubernetesConfig) -> Self:
        settings, loader = Configuration(), None
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not config.kubeconfig:
                loading.load_incluster_config(settings)
                namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                file = str(config.kubeconfig) if config.kubeconfig else None
                loader = await loading.load_kube_config(
                    file, config.context, settings, persist_config=False
                )
                namespace = (loader.current_context or {})["context"].get("namespace", "default")
        except (loading.ConfigException, OSError) as error:
            raise SetupError(
                f"Cannot find the cluster ({error}). Run in a pod with a service account token, "
                "or set [sandbox.kubernetes] kubeconfig."
            ) from error
        return cls(settings, config.namespace or namespace, loader)

    async def headers(self) -> dict[str, str]:
        if time.time() >= self._renew_at:
            try:
                await self.renew(self.version)
            except EngineError as error:  # The old token may still work. If not, a 401 says so.
                _log.warning("%s", error)
        entries = (await self.settings.auth_settings()).values()
        return {entry["key"]: entry["value"] for entry in entries if entry["value"]}

    async def renew(self, refused_version: int) -> None:
        """Runs the kubeconfig's plugin, or reads its token file, again."""
        async with self._renewing:
            if not self._loader or refused_version != self.version:
                return
            # Otherwise the library may keep a token that is refused.
            vars(self._loader).pop(_EXPIRY, None)
            self._renew_at = math.inf  # Meanwhile, and after a failure, requests use the old one.
            try:
                await self._loader.load_and_set(self.settings)
            except (loading.ConfigException, OSError) as error:
                raise EngineError(
                    f"The kubeconfig's credentials cannot be renewed: {error}"
                ) from None
            self.version += 1
            self._note_expiry()

    def _note_expiry(self) -> None:
        now, expiry = time.time(), getattr(self._loader, _EXPIRY, None)
        lifetime = expiry.timestamp() - now if expiry else math.inf
        self._renew_at = now + max(1, lifetime * _SHARE_OF_LIFETIME)
