"""Where a model's requests go, and which key may go with them.

What the environment holds for a provider (its key, and headers for its gateway) goes to that
provider, or to the address in its own PROVIDER_BASE_URL. Any other address gets no key but the one
that `api_key_env` names.
"""

import os
from dataclasses import dataclass
from urllib.parse import parse_qsl

from pydantic import HttpUrl

from toolcell import ConfigError
from toolcell_orchestrator.core.settings import ModelSettings

_OFFICIAL = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
# A local server takes any key. Without one, the SDKs would look for the provider's themselves.
NO_KEY = "none"


@dataclass(frozen=True, repr=False)
class Destination:
    """A base URL and the key to send there. It has no repr, so that the key is never logged."""

    # If empty, the SDK uses its default.
    url: str
    # If empty, the SDK finds a credential: Anthropic's has other ways to sign in.
    key: str
    # Headers that the SDK would take from the environment, and that this URL must not get.
    omitted_headers: tuple[str, ...]


def resolve_destination(settings: ModelSettings) -> Destination:
    provider = sdk_name(settings)
    prefix = provider.upper()
    url = _url(settings)
    official = is_official(settings)
    third_party = not (official or _same_url(url, url_from(f"{prefix}_BASE_URL")))
    variable = settings.api_key_env or ("" if third_party else f"{prefix}_API_KEY")
    key = key_from(variable)
    if not key and (settings.api_key_env or (official and provider == "openai")):
        raise missing_key_error(settings)

    if not third_party:
        token = provider == "anthropic" and os.environ.get("ANTHROPIC_AUTH_TOKEN")
        return Destination(url, key or ("" if token or official else NO_KEY), ())
    return Destination(url, key or NO_KEY, environment_headers(provider))


def environment_headers(provider: str) -> tuple[str, ...]:
    """The names of the headers that a provider's SDK takes from the environment."""
    lines = os.environ.get(f"{provider.upper()}_CUSTOM_HEADERS", "").split("\n")
    custom = (line.partition(":")[0].strip() for line in lines if ":" in line)
    return ("OpenAI-Organization", "OpenAI-Project", *custom)


def key_from(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds characters that no key has. Copy it again.")
    return key


def split_query(url: str) -> tuple[str, dict[str, str]]:
    """A URL without its query, and the query. The SDKs would add their paths after the query."""
    url, _, query = url.partition("?")
    return url.rstrip("/"), dict(parse_qsl(query, keep_blank_values=True))


def is_official(settings: ModelSettings) -> bool:
    """Whether the requests go to the provider itself, and not to a server that imitates it."""
    if settings.cloud:
        return False
    url = _url(settings)
    return not url or _same_url(url, _OFFICIAL[sdk_name(settings)])


def missing_key_error(settings: ModelSettings) -> ConfigError:
    variable = settings.api_key_env or f"{sdk_name(settings).upper()}_API_KEY"
    return ConfigError(
        f"{settings.model} needs a key: set {variable}, or give the base URL of a local server."
    )


def sdk_name(settings: ModelSettings) -> str:
    return "anthropic" if settings.api == "anthropic" else "openai"


def url_from(variable: str) -> str:
    url = os.environ.get(variable, "").strip()
    try:
        return str(HttpUrl(url)) if url else ""
    except ValueError:
        raise ConfigError(f"{variable} is not an http or https URL.") from None


def _url(settings: ModelSettings) -> str:
    return str(settings.base_url or url_from(f"{sdk_name(settings).upper()}_BASE_URL"))


def _same_url(one: str, other: str) -> bool:
    return one.rstrip("/").removesuffix("/v1") == other.rstrip("/").removesuffix("/v1")
