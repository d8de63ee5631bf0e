"""Writes an API's folder of tools, and the upstream that they share."""

import json
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, unquote

import click
from pydantic import ValidationError

from toolcell.v1 import tool_pb2
from toolcell_cli import output
from toolcell_cli.add.keys import query_without_keys, split_after_keys
from toolcell_cli.add.stage import Stage
from toolcell_cli.config_editing import merged
from toolcell_cli.openapi.credentials import (
    Login,
    OAuthClient,
    client_credentials_flow,
    declared_schemes,
)
from toolcell_cli.openapi.document import Document, server_urls
from toolcell_cli.openapi.operations import Api, Operation, read_api
from toolcell_cli.openapi.parameters import CREDENTIALS, Place
from toolcell_cli.openapi.schemas import shape_of
from toolcell_runtime.contracts.importing import ImportedTool
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.config import (
    MIN_SECRET_CHARACTERS,
    PLACEHOLDER,
    SecretSource,
    UpstreamConfig,
)
from toolcell_runtime.egress.secrets import read_secret

_SHARED_WITH_CALL_API = ("bodies.py", "exchange.py")


def import_api(
    stage: Stage,
    name: str,
    source: str,
    url: str,
    only: Sequence[str],
    login: Login | None,
    client: OAuthClient | None,
    *,
    yes: bool,
) -> None:
    _refuse_upstream_of_others(stage, name)
    with output.progress("Importing") as update:
        update("Reading the document")
        document = Document.read(source)
    earlier = stage.setting("upstreams", name)
    upstream, copies = _destination(name, url, document)
    upstream |= {"methods": None, "paths": None}
    granted = stage.setting("servers", name).get("upstreams", [])
    sources = {each: {"file": str(stage.secret_path(each)), "env": None} for each in copies}
    settings: dict[str, Any] = {
        "upstreams": {name: upstream},
        "servers": {name: {"upstreams": list(dict.fromkeys([*granted, name]))}},
    }
    flow, token_url = client_credentials_flow(document, login.scheme if login and client else None)
    if login:
        secret = f"{name}_secret"
        value = read_secret(secret, SecretSource.model_construct(env=login.env, file=login.file))
        # A runtime that is already running, or is started from another shell, lacks the variable.
        copies |= {} if login.file else {secret: value}
        file = login.file or stage.secret_path(secret)
        sources[secret] = {"file": str(file), "env": None}
        if client:
            way = {"oauth": client.settings(token_url, upstream["url"], secret)}
        else:
            way = login.settings(document, secret)
        for key, change in _sending(way, secret, earlier).items():
            upstream[key] = change | upstream.get(key, {}) if key == "query" else change
    if sources:
        settings["secrets"] = sources
    config = _checked(name, merged(earlier, upstream))
    stage.refuse_to_redirect_credentials(name, config.url, sources)

    api = read_api(document, name.lower().replace("-", "_"), only, _supplied_by(config))
    upstream["operations"] = list(dict.fromkeys(each.rule for each in api.operations))
    if client and (scopes := client.scopes or sorted(api.scopes[flow])):
        upstream["oauth"]["scopes"] = list(scopes)
    stage.write(folder_files(api, name))
    stage.install(
        imported_tools(api, name),
        yes=yes,
        grant={"server": name},
        settings=settings,
        secrets=copies,
        skipped=api.skipped,
    )
    if not config.secrets and declared_schemes(document):
        click.echo(
            "The document asks for credentials, and none is sent. To send one, run this command "
            "again with --secret-env or --secret-file."
        )
    elif flow and login and not (client or login.scheme):
        click.echo("If that secret is an OAuth client's, run this command again with --client-id.")


def _refuse_upstream_of_others(stage: Stage, name: str) -> None:
    """The import replaces what the upstream allows, for every tool that is granted it."""
    if stage.setting("upstreams", name).get("operations") and stage.target.exists():
        return  # An earlier import wrote it.
    for tool, grant in stage.config.grants.items():
        if name in grant.upstreams and stage.setting("grants", tool).get("server") != name:
            raise SetupError(
                f"[upstreams.{name}] is granted to {tool}, which would then be allowed the "
                "imported operations, without their approvals. Choose another name."
            )


def imported_tools(api: Api, upstream: str) -> list[ImportedTool]:
    shared = {"$defs": api.definitions}
    return [
        ImportedTool(
            each.tool,
            each.description,
            each.arguments,
            each.result,
            _options(each, upstream),
            shared,
        )
        for each in api.operations
    ]


def folder_files(api: Api, upstream: str) -> dict[str, str]:
    """The handler's code, and api.json, which it reads."""
    images = resources.files("toolcell_images")
    code = [file for file in (images / "openapi").iterdir() if file.name.endswith(".py")]
    code += [images / "tools" / "call_api" / name for name in _SHARED_WITH_CALL_API]
    operations = _one_entry_a_line({each.tool: each.recipe for each in api.operations})
    shapes = _one_entry_a_line({name: shape_of(api.definitions[name]) for name in api.results})
    text = f'{{"upstream": "{upstream}",\n"operations": {operations},\n"shapes": {shapes}}}\n'
    return {file.name: file.read_text("utf-8") for file in code} | {"api.json": text}


def _options(operation: Operation, upstream: str) -> tool_pb2.ToolOptions:
    only_reads = operation.recipe["method"] in ("GET", "HEAD")
    return tool_pb2.ToolOptions(
        handler="handler:call",
        needs=tool_pb2.Needs(upstreams=[upstream]),
        category=f"{upstream}.{operation.tag}".rstrip("."),
        read_only=only_reads,
        requires_approval=not only_reads,
    )


def _one_entry_a_line(table: dict[str, Any]) -> str:
    """Compact, yet a second import's diff shows only the entries that changed."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _destination(name: str, url: str, document: Document) -> tuple[dict[str, Any], dict[str, str]]:
    """The upstream's `url` and `query`, and the keys that were taken out of them, by name.

    A key must not reach toolcell.toml, which people commit and whose grants the ledger records.
    """
    keys: dict[str, str] = {}

    def keep(label: str, value: str) -> str:
        if len(value.strip()) < MIN_SECRET_CHARACTERS:
            raise SetupError(
                f"{label} in the URL seems to be a secret, and has under {MIN_SECRET_CHARACTERS} "
                f"characters, which is too few to mask. If it is none, leave it out of the URL."
            )
        keys[secret := f"{name}_url_{len(keys) + 1}"] = value
        return secret

    if not (parts := re.fullmatch(r"(?i)(https?://[^/?#]+)([^?#]*)(?:\?([^#]*))?", url.strip())):
        raise SetupError('--url must start with "https://" and a host, and hold no "#".')
    origin, path, query = parts[1], parts[2] or document.base_path, parts[3] or ""
    if found := PLACEHOLDER.search(path + unquote(query)):  # It would send any secret of that name.
        raise SetupError(f"The API's URL has {found[0]}. Replace that with the value.")
    if len(names := [each for each, _ in parse_qsl(query, True)]) > len(set(names)):
        raise SetupError("The query of --url has a parameter twice. Give each once.")
    public = "/".join((document.base_path, *server_urls(document.root))).split("/")
    upstream: dict[str, Any] = {"url": origin + "".join(split_after_keys(path, keep, public))}
    if parameters := query_without_keys(query, keep):
        upstream["query"] = parameters
    return upstream, keys


def _sending(way: dict[str, Any], secret: str, earlier: dict[str, Any]) -> dict[str, Any]:
    """The changes to an upstream that send the secret in this way, and in no earlier one."""
    changes: dict[str, Any] = {}
    for key in ("basic_auth", "oauth"):
        if f"{{{secret}}}" in earlier.get(key, {}).values():
            changes[key] = None
    changes |= way
    for key in ("headers", "query"):
        stale = [name for name, value in earlier.get(key, {}).items() if f"{{{secret}}}" in value]
        if stale:
            changes[key] = dict.fromkeys(stale) | way.get(key, {})
    return changes


def _checked(name: str, upstream: dict[str, Any]) -> UpstreamConfig:
    try:
        return UpstreamConfig.model_validate(upstream)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place = ".".join(["upstreams", name, *map(str, error["loc"])])
        raise SetupError(f"{place}: {error['msg'].removeprefix('Value error, ')}.") from None


def _supplied_by(upstream: UpstreamConfig) -> set[Place]:
    places = {("header", name.lower()) for name in upstream.headers}
    places |= {("query", name.lower()) for name in upstream.query}
    return places | ({CREDENTIALS} if upstream.secrets else set())
