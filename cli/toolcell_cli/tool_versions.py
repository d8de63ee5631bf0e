"""Shows and checks a version of a tool, for `toolcell accept` and `toolcell rollback`."""

import asyncio
from pathlib import Path

import click

from toolcell import configuration, home
from toolcell_cli.output import progress
from toolcell_cli.review import print_quoted, visible
from toolcell_runtime import images
from toolcell_runtime.app.config import Config
from toolcell_runtime.catalog import pins
from toolcell_runtime.catalog.archive import Archive
from toolcell_runtime.catalog.config import Grant, Pin
from toolcell_runtime.catalog.grants import granted
from toolcell_runtime.catalog.guards import Guards
from toolcell_runtime.catalog.loading import load_every_contract
from toolcell_runtime.contracts import Contract
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import Program
from toolcell_runtime.policy.rules.checking import check_rules


def config_path() -> Path:
    if path := configuration.find():
        return path
    raise click.ClickException("There is no toolcell.toml here to write a pin in.")


def resolve_program(contract: Contract, config: Config, pin: Pin | None = None) -> Program:
    """The tool's program, with the image that `pin` names, or else the one last built."""
    accepted = {contract.name: pin.image} if pin else {}
    with progress("Finding its image") as update:
        resolving = images.resolve([contract], config.images, home(), update, accepted)
        program = asyncio.run(resolving)[contract.name]
    if isinstance(program, SetupError):
        raise program
    return program


def accepted_contract(archive: Archive, tool: str, pin: Pin) -> Contract | None:
    """The pinned version's contract, or None if this host has no intact copy of it."""
    archived = archive.find(tool, pin)
    try:
        return archive.load(tool, archived) if archived else None
    except SetupError:
        return None


def check_grant(contract: Contract, pin: Pin, config: Config) -> None:
    """Raises SetupError, with the lines to add, if this version could not be served once pinned."""
    grant = config.grants.get(contract.name, Grant()).model_copy(update={"pin": pin})
    pinned = config.model_copy(update={"grants": {contract.name: grant}})
    granted(contract, pinned, config.limits, built_in=False)


def check_rules_fit(before: Contract | None, after: Contract, config: Config) -> None:
    """Raises SetupError if a rule would keep `after` from being served in place of `before`."""
    loaded = load_every_contract(config, home())
    others = {each.name: each for each in loaded.contracts if each.name != after.name}
    now = check_rules(config, others | ({after.name: before} if before else {}), loaded.problems)
    then = check_rules(config, others | {after.name: after}, loaded.problems, now)
    if problem := then.withheld.get(after.name):
        raise SetupError(f"{problem} Then run this command again: both take effect together.")


def print_differences(before: Contract | None, after: Contract) -> None:
    old = pins.snapshot(before) if before else {}
    for title, difference in pins.differences(old, pins.snapshot(after)):
        click.secho(f"In {visible(title)}:", bold=True)
        print_quoted(difference)


def print_dropped_guards(before: Contract | None, after: Contract) -> bool:
    """Prints each safeguard that `after` removes, and returns whether there are any."""
    dropped = Guards.of(before).dropped_in(Guards.of(after)) if before else []
    for guard in dropped:
        click.secho(f"This version drops {visible(guard)}.", bold=True)
    return bool(dropped)
