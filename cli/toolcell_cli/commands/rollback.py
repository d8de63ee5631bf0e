import click

from toolcell import home
from toolcell_cli.output import plain


@click.command()
@click.argument("name", metavar="TOOL")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if guards are lost.")
def command(name: str, yes: bool) -> None:
    """Serve the version of TOOL that was accepted before the present one.

    The tool's folder is left as it is. Running the command again undoes it.
    """
    from toolcell_cli import pinning
    from toolcell_runtime.app import config as settings
    from toolcell_runtime.catalog import pins
    from toolcell_runtime.catalog.archive import Archive

    path = pinning.config_path()
    config, archive = settings.load(path), Archive(home())
    pin = config.grants[name].pin if name in config.grants else None
    if not pin:
        raise click.ClickException(
            plain(f"{name} is not pinned in {path}. Only what `toolcell accept` pins has versions.")
        )
    earlier = [kept for kept in archive.history(name) if kept.pin != pin]
    if not earlier:
        raise click.ClickException(f"This host has no earlier accepted version of {name}.")
    kept = earlier[-1]
    contract = archive.load(name, kept)
    pinning.program_of(contract, config, kept.pin)
    pinning.check_grant(contract, kept.pin, config)

    present = pinning.accepted_contract(archive, name, pin)
    pinning.check_rules_fit(present, contract, config)
    if present:
        pinning.print_differences(present, contract)
    if pinning.print_dropped_guards(present, contract) and not yes:
        click.confirm(f"Roll {name} back all the same?", abort=True)
    pins.write_pin(path, name, kept.pin)
    archive.note_in_force(name, kept)
    click.echo(plain(f"Pinned {name} to its previous version in {path}."))
