"""`toolcell add`: imports tools that already exist. Each importer is a module of `add`."""

import importlib
import importlib.util

import click

_IMPORTERS = ("python", "mcp", "openapi")


@click.group()
def command() -> None:
    """Make tools from Python functions, an MCP server or an OpenAPI document.

    Each command writes an ordinary tool folder, builds its image and adds it to toolcell.toml. Run
    it again to import changes: it shows the differences and asks first.
    """


for _name in _IMPORTERS:
    if importlib.util.find_spec(_module := f"toolcell_cli.add.{_name}"):
        command.add_command(importlib.import_module(_module).command, _name)
