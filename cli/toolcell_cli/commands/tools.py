"""`toolcell tools`: lists the tools that can be called."""

from typing import Any

import click

from toolcell import Dialect, Tool
from toolcell_cli import output
from toolcell_cli.connection import connect


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--format",
    "dialect",
    type=click.Choice([dialect.value for dialect in Dialect], case_sensitive=False),
    help="Print the tools' definitions as JSON, in the form that this API takes.",
)
@output.json_option
def command(names: tuple[str, ...], dialect: str | None, as_json: bool) -> None:
    """List the tools that you can call, or only NAMES."""
    with connect() as client:
        tools = client.list_tools(dialect or "plain")
    if unknown := set(names) - {tool.name for tool in tools}:
        raise click.ClickException(f"There is no tool named {min(unknown)!r}.")
    tools = [tool for tool in tools if not names or tool.name in names]
    if dialect or as_json:
        output.print_json([tool.definition(dialect or "plain") for tool in tools])
    else:
        output.print_table(["TOOL", "ARGUMENTS", "DESCRIPTION"], map(_row, tools))


def _row(tool: Tool) -> tuple[Any, ...]:
    required = tool.input_schema.get("required", [])
    fields = tool.input_schema.get("properties", {})
    arguments = ", ".join(name if name in required else f"[{name}]" for name in fields)
    return tool.name, arguments, " ".join(tool.description.split()).partition(". ")[0].rstrip(".")
