from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import output

if TYPE_CHECKING:
    from toolcell import Tool

_FORMATS = ["plain", "openai", "openai-strict", "anthropic", "anthropic-strict", "mcp"]


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--format",
    "dialect",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="Print the definitions as JSON, ready for that API.",
)
@output.json_option
def command(names: tuple[str, ...], dialect: str | None, as_json: bool) -> None:
    """List the tools that you can call, or only NAMES."""
    from toolcell_cli.connection import connect

    with connect() as client:
        tools = client.list_tools(dialect or "plain")
    if unknown := set(names) - {tool.name for tool in tools}:
        raise click.ClickException(f"There is no tool named {min(unknown)!r}.")
    tools = [tool for tool in tools if not names or tool.name in names]
    if dialect or as_json:
        output.print_json([tool.definition(dialect or "plain") for tool in tools])
    else:
        output.print_table(["TOOL", "ARGUMENTS", "DESCRIPTION"], map(_row, tools))


def _row(tool: "Tool") -> tuple[Any, ...]:
    required = tool.input_schema.get("required", [])
    fields = tool.input_schema.get("properties", {})
    arguments = ", ".join(name if name in required else f"[{name}]" for name in fields)
    return tool.name, arguments, " ".join(tool.description.split()).partition(". ")[0].rstrip(".")
