import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell import configuration, home
from toolcell_cli.output import plain, progress
from toolcell_cli.review import print_quoted, visible

if TYPE_CHECKING:
    from toolcell_runtime.config import Config
    from toolcell_runtime.contracts import Contract
    from toolcell_runtime.images import Program


@click.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def command(name: str, yes: bool) -> None:
    """Review what has changed in a tool, and pin its grant to this version."""
    from toolcell_runtime import config as settings
    from toolcell_runtime.catalog import is_built_in
    from toolcell_runtime.policy import Grant, granted, pins
    from toolcell_runtime.policy.grants import changed_parts, pin_of

    path = configuration.find()
    if path is None:
        raise click.ClickException("There is no toolcell.toml here to write a pin in.")
    config = settings.load(path)
    contract, program = _find(name, config, home())
    grant, pin = config.grants.get(name, Grant()), pin_of(contract, program)
    texts = pins.snapshot(contract, program)
    if grant.pin == pin:
        pins.keep(home(), pin, texts)
        click.echo(f"{name} is already pinned to this version.")
        return

    before = pins.recall(home(), grant.pin) if grant.pin else None
    if grant.pin and before is None:
        click.echo("The version accepted earlier is not on this host, so here is the whole tool.")
    for title, difference in pins.differences(before or {}, texts):
        click.secho(f"In {visible(title)}:", bold=True)
        print_quoted(difference)
    if grant.pin:
        click.echo(f"Changed: {', '.join(changed_parts(grant.pin, pin))}.")
    if grant.pin and grant.pin.image != pin.image:
        click.echo(f"Image before: {visible(grant.pin.image)}")
    click.echo(f"Image: {visible(pin.image)}")
    terms = grant.model_dump(mode="json", exclude={"pin"}, exclude_unset=True)
    click.echo(f"Its grant: {json.dumps(terms) if terms else 'nothing'}")
    if not yes:
        click.confirm(f"Accept this version of {name}?", abort=True)

    pins.keep(home(), pin, texts)
    pins.write_pin(path, name, pin)
    click.echo(f"Pinned {name} in {plain(str(path))}.")
    # Accepting grants nothing, so say if the tool still lacks something.
    config = settings.load(path)
    granted(contract, program, config, config.limits, built_in=is_built_in(contract))


def _find(name: str, config: "Config", state: Path) -> tuple["Contract", "Program"]:
    import asyncio

    from toolcell_runtime import images
    from toolcell_runtime.catalog import load_contracts
    from toolcell_runtime.errors import SetupError

    loaded = load_contracts(config, state)
    contract = next((each for each in loaded.contracts if each.name == name), None)
    if contract is None:
        known = ", ".join(each.name for each in loaded.contracts)
        faults = "".join(f"\n{where}: {fault}" for where, fault in loaded.problems.items())
        raise SetupError(f"No tool named {name!r} loads. The tools are: {known}.{faults}")
    with progress("Finding its image") as update:
        program = asyncio.run(images.resolve([contract], config.images, state, update))[name]
    if isinstance(program, SetupError):
        raise program
    return contract, program
