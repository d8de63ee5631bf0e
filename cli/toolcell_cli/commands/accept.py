import json
from typing import TYPE_CHECKING

import click

from toolcell import home
from toolcell_cli.output import plain
from toolcell_cli.review import visible

if TYPE_CHECKING:
    from toolcell_runtime.app.config import Config
    from toolcell_runtime.catalog.config import Pin
    from toolcell_runtime.contracts import Contract


@click.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def command(name: str, yes: bool) -> None:
    """Review the changes to the tool NAME, and pin this version in toolcell.toml.

    The pinned version is served, whatever happens to the tool's folder, until you accept another.
    """
    from toolcell_cli import tool_versions
    from toolcell_runtime.app import config as settings
    from toolcell_runtime.catalog import pins
    from toolcell_runtime.catalog.archive import Archive
    from toolcell_runtime.catalog.config import Grant
    from toolcell_runtime.catalog.grants import changed_parts, pin_of
    from toolcell_runtime.catalog.tools import is_built_in

    path = tool_versions.config_path()
    config = settings.load(path)
    contract = _find(name, config)
    if is_built_in(contract):
        click.echo(f"{name} comes with Toolcell, so there is nothing to accept.")
        return
    grant, archive = config.grants.get(name, Grant()), Archive(home())
    pin = pin_of(contract, tool_versions.resolve_program(contract, config))
    if grant.pin and _is_same_version(grant.pin, pin, contract, config):
        archive.note_in_force(name, archive.keep(contract, grant.pin))
        click.echo(f"{name} is already pinned to this version.")
        return
    if grant.pin:  # Never replace a working version with one that could not be served.
        tool_versions.check_grant(contract, pin, config)

    # The copy is what is shown, since the folder can change while it is being read.
    archived = archive.keep(contract, pin)
    after = archive.load(name, archived)
    before = tool_versions.accepted_contract(archive, name, grant.pin) if grant.pin else None
    if grant.pin:
        tool_versions.check_rules_fit(before, after, config)
    if grant.pin and before is None:
        click.echo("The version accepted earlier is not on this host, so here is the whole tool.")
    tool_versions.print_differences(before, after)
    if grant.pin:
        click.echo(f"Changed: {', '.join(changed_parts(grant.pin, pin))}.")
    if grant.pin and grant.pin.image != pin.image:
        click.echo(f"Image before: {visible(grant.pin.image)}")
    click.echo(f"Image: {visible(pin.image)}")
    granted = grant.model_dump(mode="json", exclude={"pin"}, exclude_unset=True)
    click.echo(f"Its grant: {json.dumps(granted) if granted else 'nothing'}")
    asks = "asks" if after.options.requires_approval else "does not ask"
    click.echo(f"Its contract {asks} for approval of each call.")
    tool_versions.print_dropped_guards(before, after)
    if not yes:
        click.confirm(f"Accept this version of {name}?", abort=True)

    tool_versions.resolve_program(
        after, config, pin
    )  # This also tags its image, so that the engine keeps it.
    if grant.pin and (earlier := archive.find(name, grant.pin)):
        archive.note_in_force(name, earlier)
    archive.note_in_force(name, archived)
    pins.write_pin(path, name, pin)
    click.echo(f"Pinned {name} in {plain(str(path))}.")
    tool_versions.check_grant(after, pin, config)  # Accepting grants nothing, so say what it lacks.


def _is_same_version(old: "Pin", new: "Pin", contract: "Contract", config: "Config") -> bool:
    """Compares by resolved image, since a pin from release 0.1.0 names it differently."""
    from toolcell_cli import tool_versions
    from toolcell_runtime.catalog.grants import pin_of
    from toolcell_runtime.core.errors import SetupError

    if (old.contract, old.code) != (new.contract, new.code):
        return False
    try:
        return pin_of(contract, tool_versions.resolve_program(contract, config, old)) == new
    except SetupError:
        return False


def _find(name: str, config: "Config") -> "Contract":
    from toolcell_runtime.catalog.loading import load_contracts
    from toolcell_runtime.core.errors import SetupError

    loaded = load_contracts(config, home())
    for contract in loaded.contracts:
        if contract.name == name:
            return contract
    known = ", ".join(each.name for each in loaded.contracts)
    faults = "".join(f"\n{where}: {fault}" for where, fault in loaded.problems.items())
    raise SetupError(f"No tool named {name!r} loads. The tools are: {known}.{faults}")
