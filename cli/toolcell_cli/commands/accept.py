import click

from toolcell_cli import options


@click.command()
@click.argument("name")
@options.yes_option
def command(name: str, yes: bool) -> None:
    """Review the changes to the tool NAME, and pin this version in toolcell.toml.

    The pinned version is served, whatever happens to the tool's folder, until you accept another.
    """
    from toolcell_cli import tool_versions

    tool_versions.accept(name, yes)
