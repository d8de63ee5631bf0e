"""The `[sandbox.kubernetes]` section of toolcell.toml."""

import ipaddress
import os
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from toolcell_runtime.core.sections import ConfigPath, Section


def split_canary(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        raise ValueError("write it as IP:PORT, since a sandbox cannot look names up") from None
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65_536):
        raise ValueError("its port must be from 1 to 65535")
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified:
        raise ValueError("a pod has a loopback of its own, so this address would show nothing")
    return str(address), int(port)


def _checked(text: str) -> str:
    split_canary(text)
    return text


# Kubernetes drops a key that it does not know, and a toleration with no `key` matches every taint.
TolerationKey = Literal["key", "operator", "value", "effect", "tolerationSeconds"]


class KubernetesConfig(Section):
    kubeconfig: ConfigPath | None = None
    """The kubeconfig file. If unset, the pod's service account is used, or else kubectl's file."""
    context: str | None = None
    """The context to use in the kubeconfig file. If unset, its current one."""
    namespace: str | None = Field(None, pattern=r"^[a-z0-9-]{1,63}$")
    """The namespace for sandbox pods. If unset, the service account's or the context's. A runtime
    in a pod must use its own namespace."""
    canaries: list[Annotated[str, AfterValidator(_checked)]] = Field([], max_length=16)
    """Listeners, as `IP:PORT`, that any pod can reach unless a NetworkPolicy stops it. A sandbox
    that reaches one is refused. If empty, the API server's Service. Required for a runtime outside
    the cluster."""
    policy_seconds: float = Field(10, ge=0, le=120)
    """How long a NetworkPolicy may take to apply to a new pod."""
    silence_seconds: int = Field(60, ge=5, le=3600)
    """A pod ends when it has not heard from its runtime for this long."""
    cpu_request: float = Field(0.05, ge=0.001)
    """The cores that the scheduler sets aside for a pod. Its memory request equals its limit."""
    seccomp_profile: str | None = None
    """A seccomp profile on each node, by its path in the kubelet's seccomp folder. If unset,
    `RuntimeDefault`."""
    image_pull_secrets: tuple[str, ...] = ()
    """The names of the Secrets with which sandbox images are pulled."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The `nodeSelector` of each sandbox pod."""
    tolerations: tuple[dict[TolerationKey, str | int], ...] = ()
    """The `tolerations` of each sandbox pod."""

    def canary_addresses(self) -> list[tuple[str, int]]:
        if self.canaries:
            return [split_canary(text) for text in self.canaries]
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
        try:
            return [split_canary(f"{host}:{port}")]
        except ValueError:
            return []
