import click


@click.command()
@click.argument("name", metavar="TOOL")
@click.option(
    "--yes",
    "-y",
    is_flag=True,
    help="Do not ask for confirmation, even if the earlier version has fewer safeguards.",
)
def command(name: str, yes: bool) -> None:
    """Serve the version of TOOL that was accepted before the present one.

    The tool's folder is left as it is. Running the command again undoes it.
    """
    from toolcell_cli import tool_versions

    tool_versions.rollback(name, yes)
