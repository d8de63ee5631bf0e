"""`toolcell trust`: trusts the toolcell.toml in the current folder."""

from pathlib import Path

import click

from toolcell import configuration, home
from toolcell_cli import output


@click.command()
@click.option("--forget", is_flag=True, help="Stop trusting the file.")
def command(forget: bool) -> None:
    """Trust the toolcell.toml in the current folder.

    That file can give tools your secrets, folders and network. Until you trust it, a toolcell.toml
    found in the current folder may only set tool_folders.
    """
    path = Path.cwd() / configuration.FILE_NAME
    if forget:
        configuration.trust_marker(home(), path).unlink(missing_ok=True)
    elif path.exists():
        configuration.trust(path, home())
    else:
        raise click.ClickException(f"There is no {configuration.FILE_NAME} in this folder.")
    click.echo(output.plain(f"{path} is {'no longer ' if forget else ''}trusted."))
