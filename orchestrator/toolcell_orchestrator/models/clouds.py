"""Makes the SDK clients for Azure OpenAI, and for Claude on Amazon Bedrock and Google Vertex AI.

Each SDK finds the cloud's credentials in its usual way. As with any provider's key, they go only
to the cloud itself or to the address in its own environment variable.
"""

import asyncio
import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import quote

import httpx2

from toolcell import ConfigError
from toolcell_orchestrator.core.messages import Json
from toolcell_orchestrator.core.settings import ModelSettings
from toolcell_orchestrator.models.destination import key_from, split_query, url_from

_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
_AZURE_UNDATED_VERSIONS = ("v1", "preview")


@dataclass(frozen=True)
class CloudClient:
    """An SDK's client for one cloud."""

    client: Any
    provider_name: str
    """The cloud's name in OpenTelemetry's conventions."""
    sign_in_errors: tuple[type[Exception], ...] = ()
    """What a request raises when there are no credentials, or they are refused."""
    stream_errors: tuple[type[Exception], ...] = ()
    """What the cloud's own stream format raises when a stream is damaged."""


def cloud_client(sdk: ModuleType, settings: ModelSettings, options: Json) -> CloudClient:
    """`options` are the arguments that all of the SDK's clients take."""
    variable, make = _CLOUDS[settings.cloud]
    key = key_from(settings.api_key_env) if settings.api_key_env else ""
    if settings.api_key_env and not key:
        raise ConfigError(f"{settings.model} needs a key: set {settings.api_key_env}.")
    trusted = url_from(variable)
    url = str(settings.base_url or trusted)
    if not key and _origin(url) != _origin(trusted):
        raise ConfigError(
            f"{settings.model}: the cloud's credentials are not sent to a base URL. Put the "
            f"address in {variable}, or name the variable that holds its key with api_key_env."
        )
    return make(sdk, settings, url, key, options)


def _azure(
    sdk: ModuleType, settings: ModelSettings, url: str, key: str, options: Json
) -> CloudClient:
    if not url:
        raise ConfigError(f"{settings.model} needs an address: set AZURE_OPENAI_ENDPOINT.")
    base_url, query = _azure_address(url, settings)
    errors: tuple[type[Exception], ...] = ()
    if not key and (token := key_from("AZURE_OPENAI_AD_TOKEN")):
        credential: Json = {"azure_ad_token": token}
    elif key := key or key_from("AZURE_OPENAI_API_KEY"):
        credential = {"api_key": key}
    else:
        identity = _import_extra("azure.identity", settings, "set AZURE_OPENAI_API_KEY, or ")
        get = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), _AZURE_SCOPE)
        credential = {"azure_ad_token_provider": lambda: asyncio.to_thread(get)}
        errors = (_import_extra("azure.core.exceptions", settings).AzureError,)
    client = sdk.AsyncAzureOpenAI(
        base_url=base_url,
        api_version=query["api-version"],
        default_query=query,
        **credential,
        **options,
    )
    return CloudClient(client, "azure.ai.openai", errors)


def _azure_address(url: str, settings: ModelSettings) -> tuple[str, dict[str, str]]:
    """The base URL and its query, from a resource's endpoint or a deployment's whole URL."""
    url, query = split_query(url)
    url = re.sub(r"/(chat/completions|responses)$", "", url)
    root, deployment = re.split(r"/openai(?:/v1)?(?:/deployments/([^/]+))?$|$", url, maxsplit=1)[:2]
    default = "" if url.endswith("/openai/v1") else os.environ.get("OPENAI_API_VERSION", "").strip()
    version = query.setdefault("api-version", default or "v1")
    if version in _AZURE_UNDATED_VERSIONS:
        return f"{root}/openai/v1", query
    if settings.api == "openai-chat":
        return f"{root}/openai/deployments/{deployment or quote(settings.model_name, '')}", query
    return f"{root}/openai", query


def _bedrock(
    sdk: ModuleType, settings: ModelSettings, url: str, key: str, options: Json
) -> CloudClient:
    errors = _import_extra("botocore.exceptions", settings)
    url, query = split_query(url)
    try:
        client = sdk.AsyncAnthropicBedrock(
            base_url=url or None, default_query=query, api_key=key or None, **options
        )
    except ValueError:
        raise ConfigError(f"{settings.model} needs a region: set AWS_REGION.") from None
    except errors.BotoCoreError as error:
        raise ConfigError(f"{settings.model}: {error}") from None
    return CloudClient(
        client,
        "aws.bedrock",
        (errors.BotoCoreError, errors.ClientError, RuntimeError),
        (_import_extra("botocore.eventstream", settings).ParserError,),
    )


def _vertex(
    sdk: ModuleType, settings: ModelSettings, url: str, key: str, options: Json
) -> CloudClient:
    errors = () if key else (_import_extra("google.auth.exceptions", settings).GoogleAuthError,)
    region = os.environ.get("CLOUD_ML_REGION", "").strip()
    project = os.environ.get("ANTHROPIC_VERTEX_PROJECT_ID") or os.environ.get(
        "GOOGLE_CLOUD_PROJECT"
    )
    if not (region and project):
        raise ConfigError(
            f"{settings.model} needs a region and a project: set CLOUD_ML_REGION and "
            "ANTHROPIC_VERTEX_PROJECT_ID."
        )
    url, query = split_query(url)
    client = sdk.AsyncAnthropicVertex(
        base_url=url or None,
        default_query=query,
        region=region,
        project_id=project.strip(),
        access_token=key or None,
        **options,
    )
    return CloudClient(client, "gcp.vertex_ai", errors)


# For each cloud: the variable that holds its address, and the function that makes its client.
_CLOUDS: dict[str, tuple[str, Callable[..., CloudClient]]] = {
    "azure": ("AZURE_OPENAI_ENDPOINT", _azure),
    "bedrock": ("ANTHROPIC_BEDROCK_BASE_URL", _bedrock),
    "vertex": ("ANTHROPIC_VERTEX_BASE_URL", _vertex),
}


def _import_extra(module: str, settings: ModelSettings, alternative: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(
            f"{settings.model} cannot sign in: {alternative}install toolcell[{settings.cloud}]."
        ) from None


def _origin(url: str) -> tuple[str, bytes]:
    parsed = httpx2.URL(url)
    return parsed.scheme, parsed.netloc
