import click

from toolcell import configuration, home
from toolcell_cli import output


@click.command()
def command() -> None:
    """Switch the state folder to the current toolcell.toml, or to having none.

    A state folder remembers the configuration and the store that it was served with. Until you run
    this, it refuses a different store, and an empty file or another folder's file that lacks the
    earlier rules.
    """
    from toolcell_runtime.app import binding, config

    path = configuration.find()
    store = config.load(path).store.driver(home())
    binding.adopt(path, home())
    click.echo(
        output.plain(
            f"From its next start, {home()} is served under {path or 'no configuration'}, with "
            f"the store in {store.name}."
        )
    )
