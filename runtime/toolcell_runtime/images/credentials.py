"""Finds the credentials for one registry in Docker's config.json, or asks its helper for them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from docker.auth import load_config, resolve_repository_name
from docker.errors import DockerException

from toolcell_runtime.core.errors import SetupError

# A helper that is missing is named in the error of the pull or push that needed it.
warnings.filterwarnings("ignore", "docker-credential-.* not installed")


@contextmanager
def credentials_for(image: str) -> Iterator[dict[str, Any]]:
    """If the registry's helper fails, there are none, since a public image needs none.

    A SetupError in the block then names the helper.
    """
    try:
        registry, _ = resolve_repository_name(image)
        config = load_config()
    except DockerException as error:
        raise SetupError(f"Cannot find the credentials for {image}: {error}") from None
    found, failure = None, ""
    try:
        found = config.resolve_authconfig(registry)
    except (DockerException, KeyError, ValueError) as error:
        failure = (
            f"No credentials were sent, because docker-credential-"
            f"{config.get_credential_store(registry)} failed: {error.__cause__ or error}\n"
            "  Repair that helper, or remove it from Docker's config.json."
        )
    try:
        yield dict(found or {})
    except SetupError as error:
        if not failure:
            raise
        raise SetupError(f"{error}\n  {failure}") from error
