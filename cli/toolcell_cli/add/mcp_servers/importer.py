"""Imports one MCP server: starts it in a sandbox, lists its tools and installs them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from toolcell import configuration
from toolcell.v1 import tool_pb2
from toolcell_cli import output
from toolcell_cli.add.flow import staged
from toolcell_cli.add.mcp_servers.definitions import imported_tool, tool_name
from toolcell_cli.add.mcp_servers.plan import PACKAGE_FILES, Plan, plan_for
from toolcell_cli.add.mcp_servers.source import Source
from toolcell_cli.add.report import confirm
from toolcell_cli.add.stage import Stage
from toolcell_cli.config_editing import as_toml, merged
from toolcell_cli.review import print_quoted
from toolcell_runtime.app import config as runtime_config
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.dockerfiles import check_image_name

_SERVER_FILE = "server.json"


def import_server(source: Source, parent: Path | None, yes: bool) -> None:
    """A source with nothing but a name imports that server again, as its folder describes it."""
    with staged(source.name, parent, kind="mcp") as stage:
        plan = _plan(source, stage.target)
        for name, upstream in plan.upstreams.items():
            stage.refuse_to_redirect_credentials(name, upstream["url"])
        _refuse_secrets_of_others(stage, plan)
        for note in plan.notes:
            click.echo(output.plain(note), err=True)
        _ask_before_starting(stage, plan, yes)
        sources = {name: {"file": str(stage.secret_path(name))} for name in plan.secrets}
        tables = {"servers": {plan.name: plan.grant}, "upstreams": plan.upstreams}
        settings = {key: table for key, table in (tables | {"secrets": sources}).items() if table}
        grant = {"server": plan.name}

        stage.write(plan.files | {_SERVER_FILE: _to_json(plan.server)})
        options = _options(plan, "toolcell_mcp:discover")
        found = stage.discover(options, {}, grant=grant, settings=settings, secrets=plan.secrets)
        plan.server["stateless"] = found.get("stateless") is True
        _install(stage, plan, found["tools"], grant, settings, yes)


def _install(
    stage: Stage,
    plan: Plan,
    definitions: list[dict[str, Any]],
    grant: dict[str, str],
    settings: dict[str, Any],
    yes: bool,
) -> None:
    options = _options(plan, "toolcell_mcp:call")
    tools, skipped = [], {}
    accepted: dict[str, Any] = {}
    for definition in definitions:
        name = tool_name(plan.name, definition["name"])
        try:
            if name in accepted:
                raise ValueError(f"{accepted[name]['name']} is already imported as {name}")
            tools.append(imported_tool(name, definition, options))
            accepted[name] = definition
        except ValueError as error:
            skipped[definition["name"]] = str(error)
    stage.write({_SERVER_FILE: _to_json(plan.server), "tools.json": _to_json(accepted)})
    stage.install(
        tools, yes=yes, grant=grant, settings=settings, secrets=plan.secrets, skipped=skipped
    )


def _plan(source: Source, folder: Path) -> Plan:
    if source.image:
        return _plan_for_image(source)
    if source.command or source.url:
        return plan_for(source)
    try:
        server = json.loads((folder / _SERVER_FILE).read_bytes())
    except (OSError, ValueError):
        raise SetupError(
            f"Give the server's command after --, or its --url. There is no earlier import to "
            f"repeat, since {folder / _SERVER_FILE} is missing or is not JSON."
        ) from None
    lists = (folder / name for name in PACKAGE_FILES)
    files = {path.name: path.read_text("utf-8-sig") for path in lists if path.exists()}
    return Plan(source.name, server, files)


def _plan_for_image(source: Source) -> Plan:
    """Runs the server as `docker run` would: in the image's folder, by default by its command."""
    check_image_name(source.image)
    config = runtime_config.load(configuration.find())
    with output.progress("Pulling") as update, open_builder(config.images, update) as builder:
        image = builder.find_or_pull(source.image)
    if source.uses_entrypoint or not source.command:
        source = replace(source, command=(*image.entrypoint, *(source.command or image.command)))
    if not source.command:
        raise SetupError(f"{source.image} has no entry point. Give the server's command after --.")
    plan = plan_for(source)
    if image.working_folder.strip("/"):
        plan.server["folder"] = image.working_folder
    return plan


def _refuse_secrets_of_others(stage: Stage, plan: Plan) -> None:
    """The servers `a` and `a_b` give one name to their variables B_KEY and KEY."""
    own = {*stage.setting("servers", plan.name).get("secrets", ())}
    for name in plan.upstreams.keys() & stage.config.upstreams.keys():
        own |= stage.config.upstreams[name].secrets
    used = {secret for grant in stage.config.grants.values() for secret in grant.secrets}
    used = used.union(*(upstream.secrets for upstream in stage.config.upstreams.values()))
    if taken := plan.secrets.keys() & used - own:
        raise SetupError(
            f"Its key would replace [secrets.{min(taken)}], which other tools use. Choose another "
            "name for this server."
        )


def _ask_before_starting(stage: Stage, plan: Plan, yes: bool) -> None:
    """Listing the tools already uses the server's grant, with all that toolcell.toml had in it."""
    grant = merged(stage.setting("servers", plan.name), plan.grant)
    if not any(grant.get(key) for key in ("hosts", "upstreams", "secrets", "folders")):
        return
    upstreams = {
        name: merged(stage.setting("upstreams", name), plan.upstreams.get(name, {}))
        for name in grant.get("upstreams", ())
    }
    tables = {"servers": {plan.name: grant}} | ({"upstreams": upstreams} if upstreams else {})
    click.secho("The server will get this now, to list its tools, and in each call:", bold=True)
    print_quoted(as_toml(tables))
    if not yes:
        confirm("List its tools?")


def _options(plan: Plan, handler: str) -> tool_pb2.ToolOptions:
    server = plan.server
    options = tool_pb2.ToolOptions(
        handler=handler,
        image=server.get("image", ""),
        category=plan.name,
        server=plan.name,
        stateful=not server.get("fresh"),
    )
    if "upstream" in server:
        options.needs.upstreams.append(server["upstream"])
    if "secrets" in server:
        options.needs.secrets.extend(server["secrets"].values())
    return options


def _to_json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
