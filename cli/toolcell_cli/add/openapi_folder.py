"""Writes an API's folder of tools, and the upstream that they share."""

import json
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import click
from pydantic import ValidationError

from toolcell.v1 import tool_pb2
from toolcell_cli.add.stage import Stage
from toolcell_cli.config_editing import merged
from toolcell_cli.openapi.credentials import Login, declared_schemes
from toolcell_cli.openapi.document import Document
from toolcell_cli.openapi.operations import Api, Operation, read_api
from toolcell_cli.openapi.parameters import CREDENTIALS, Place
from toolcell_cli.openapi.schemas import shape_of
from toolcell_runtime.contracts.importing import ImportedTool
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.config import PLACEHOLDER, SecretSource, UpstreamConfig
from toolcell_runtime.egress.secrets import read_secret

_SHARED_WITH_CALL_API = ("bodies.py", "exchange.py")


def import_api(
    stage: Stage,
    name: str,
    source: str,
    url: str,
    only: Sequence[str],
    login: Login | None,
    *,
    yes: bool,
) -> None:
    _refuse_upstream_of_others(stage, name)
    document = Document.read(source)
    earlier = stage.setting("upstreams", name)
    upstream: dict[str, Any] = {"url": _base_url(url, document), "methods": None, "paths": None}
    granted = stage.setting("servers", name).get("upstreams", [])
    settings: dict[str, Any] = {
        "upstreams": {name: upstream},
        "servers": {name: {"upstreams": list(dict.fromkeys([*granted, name]))}},
    }
    copies = {}
    if login:
        secret = f"{name}_secret"
        value = read_secret(secret, SecretSource.model_construct(env=login.env, file=login.file))
        # A runtime that is already running, or is started from another shell, lacks the variable.
        copies = {} if login.file else {secret: value}
        file = login.file or stage.secret_path(secret)
        settings["secrets"] = {secret: {"file": str(file), "env": None}}
        upstream |= _sending(login.settings(document, secret), secret, earlier)
    config = _checked(name, merged(earlier, upstream))
    if found := PLACEHOLDER.search(config.url):  # It would send any secret of that name.
        raise SetupError(f"The API's URL has {found[0]}. Replace that with the value.")
    stage.refuse_to_redirect_credentials(name, config.url, settings.get("secrets", ()))

    api = read_api(document, name.lower().replace("-", "_"), only, _supplied_by(config))
    upstream["operations"] = list(dict.fromkeys(each.rule for each in api.operations))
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


def _base_url(url: str, document: Document) -> str:
    return url + document.base_path if re.fullmatch("https?://[^/?#]+", url) else url


def _sending(way: dict[str, Any], secret: str, earlier: dict[str, Any]) -> dict[str, Any]:
    """The changes to an upstream that send the secret in this way, and in no earlier one."""
    changes: dict[str, Any] = {}
    if f"{{{secret}}}" in earlier.get("basic_auth", {}).values():
        changes["basic_auth"] = None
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
