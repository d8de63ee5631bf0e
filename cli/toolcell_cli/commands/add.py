"""`toolcell add`: imports tools that already exist. Each importer is a module of `add`."""

import click

from toolcell_cli.add import mcp, openapi, python


@click.group()
def command() -> None:
    """Make tools from Python functions, an MCP server or an OpenAPI document.

    Each command writes an ordinary tool folder, builds its image and adds it to toolcell.toml. Run
    it again to import changes: it shows the differences and asks first.
    """


command.add_command(python.command, "python")
command.add_command(mcp.command, "mcp")
command.add_command(openapi.command, "openapi")
