"""Finds the engine as the docker command does: DOCKER_HOST, then the context, then the default."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from toolcell_runtime.core.errors import SetupError

if TYPE_CHECKING:
    import docker

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_FIRST_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class DockerHost:
    """The address of a Docker engine, and the TLS settings for it."""

    host: str
    tls: bool = False
    verify: bool = True
    ca: str | None = None
    identity: tuple[str, str] | None = None
    """The client's certificate and key files."""


def find() -> DockerHost:
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    if host := os.environ.get("DOCKER_HOST"):
        verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
        if host.startswith("tcp://") and (verify or os.environ.get("DOCKER_TLS")):
            return _with_tls(host, Path(os.environ.get("DOCKER_CERT_PATH") or folder), verify)
        return DockerHost(host)
    # Not docker.ContextAPI, which finds no context without a config.json, drops TLS for a context
    # that has only a CA, and takes a corrupt config.json to mean the local engine.
    name = os.environ.get("DOCKER_CONTEXT")
    try:
        if not name and (settings := folder / "config.json").exists():
            name = json.loads(settings.read_bytes().strip() or "{}").get("currentContext")
        if not name or name == "default":
            return DockerHost(_DEFAULT_HOST)
        key = hashlib.sha256(name.encode()).hexdigest()
        context = json.loads((folder / "contexts/meta" / key / "meta.json").read_bytes())
        endpoint = context["Endpoints"]["docker"]
        if (keys := folder / "contexts/tls" / key / "docker").is_dir():
            return _with_tls(endpoint["Host"], keys, not endpoint.get("SkipTLSVerify"))
        return DockerHost(endpoint["Host"])
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(
            f"Docker's context {name or 'setting'!r} in {folder} cannot be read ({error}). "
            "Choose one with `docker context use`, or set DOCKER_HOST."
        ) from error


def connect(docker_host: DockerHost | None = None, *, timeout: int = 60) -> "docker.APIClient":
    """Returns a client, after checking that the engine answers. Blocks."""
    import docker
    from docker.constants import MINIMUM_DOCKER_API_VERSION

    docker_host = docker_host or find()
    if not docker_host.host.startswith(("unix://", "tcp://")):
        raise SetupError(
            f"Toolcell reaches Docker by unix:// or tcp://, not at {docker_host.host}. Run it "
            "beside the engine, or forward the socket (`ssh -L`) and set DOCKER_HOST."
        )

    class Client(docker.APIClient):
        def _set_auth_headers(self, headers: object) -> None:
            """Builds start from local images. The library would ask every credential helper."""

    def client(version: str, seconds: int) -> docker.APIClient:
        tls = docker_host.tls and docker.TLSConfig(
            docker_host.identity, docker_host.ca, docker_host.verify
        )
        made = Client(docker_host.host, version, seconds, tls)
        made.trust_env = False  # Else a proxy or CA bundle meant for the web applies to the engine.
        return made

    try:
        with client(MINIMUM_DOCKER_API_VERSION, _FIRST_ANSWER_SECONDS) as probe:
            return client(probe.version(api_version=False)["ApiVersion"], timeout)
    except (OSError, docker.errors.DockerException) as error:
        remedy = "Start it, install it (https://docs.docker.com/get-docker/) or set DOCKER_HOST."
        if "Permission denied" in str(error):
            remedy = "Add this user to the docker group, or use rootless Docker."
        elif "SSL" in str(error):
            remedy = f"Check the certificates: {error}"
        raise SetupError(f"No Docker engine answers at {docker_host.host}. {remedy}") from error


def _with_tls(host: str, folder: Path, verify: bool) -> DockerHost:
    ca, certificate, key = (folder / name for name in ("ca.pem", "cert.pem", "key.pem"))
    identity = (str(certificate), str(key)) if certificate.exists() else None
    return DockerHost(host, True, verify, str(ca) if ca.exists() else None, identity)
