from pathlib import Path

import click

from toolcell_cli import output


@click.command()
@click.option("--forget", is_flag=True, help="Take the trust back.")
def command(forget: bool) -> None:
    """Obey this folder's toolcell.toml from now on.

    That file can give tools your secrets, folders and network, so one that is merely found in the
    current folder may only name tools until you have trusted it.
    """
    from toolcell import configuration, home

    path = Path.cwd() / configuration.FILE_NAME
    if forget:
        configuration.trust_mark(home(), path).unlink(missing_ok=True)
    elif path.exists():
        configuration.trust(path, home())
    else:
        raise click.ClickException(f"There is no {configuration.FILE_NAME} in this folder.")
    click.echo(output.plain(f"{path} is {'no longer ' if forget else ''}trusted."))
