import click

from toolcell import home
from toolcell_cli.output import plain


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
    from toolcell_runtime.app import config as settings
    from toolcell_runtime.catalog import pins
    from toolcell_runtime.catalog.archive import Archive

    path = tool_versions.config_path()
    config, archive = settings.load(path), Archive(home())
    pin = config.grants[name].pin if name in config.grants else None
    if not pin:
        raise click.ClickException(
            plain(f"{name} is not pinned in {path}. Only what `toolcell accept` pins has versions.")
        )
    earlier = [archived for archived in archive.history(name) if archived.pin != pin]
    if not earlier:
        raise click.ClickException(f"This host has no earlier accepted version of {name}.")
    archived = earlier[-1]
    contract = archive.load(name, archived)
    tool_versions.resolve_program(contract, config, archived.pin)
    tool_versions.check_grant(contract, archived.pin, config)

    present = tool_versions.accepted_contract(archive, name, pin)
    tool_versions.check_rules_fit(present, contract, config)
    if present:
        tool_versions.print_differences(present, contract)
    if tool_versions.print_dropped_guards(present, contract) and not yes:
        click.confirm(f"Roll {name} back all the same?", abort=True)
    pins.write_pin(path, name, archived.pin)
    archive.note_in_force(name, archived)
    click.echo(plain(f"Pinned {name} to its previous version in {path}."))
