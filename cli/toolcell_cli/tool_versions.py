"""Implements `toolcell accept` and `toolcell rollback`, which choose a tool's pinned version."""

import asyncio
import json
from pathlib import Path

import click

from toolcell import RpcError, configuration, home
from toolcell.v1 import status_pb2, status_pb2_grpc
from toolcell_cli.connection import is_serving, runtime_is_local
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import CommandError, plain, progress
from toolcell_cli.review import print_quoted, visible
from toolcell_runtime import images
from toolcell_runtime.app import config as settings
from toolcell_runtime.app.config import Config
from toolcell_runtime.catalog import pins
from toolcell_runtime.catalog.archive import Archive
from toolcell_runtime.catalog.config import Grant, Pin
from toolcell_runtime.catalog.grants import changed_parts, granted, pin_of
from toolcell_runtime.catalog.guards import Guards
from toolcell_runtime.catalog.loading import load_contracts, load_every_contract
from toolcell_runtime.catalog.tools import is_built_in
from toolcell_runtime.contracts import Contract
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import Program
from toolcell_runtime.policy.rules.checking import check_rules


def accept(name: str, yes: bool) -> None:
    path = _config_path()
    config = settings.load(path)
    contract = _find(name, config)
    if is_built_in(contract):
        click.echo(f"{name} comes with Toolcell, so there is nothing to accept.")
        return
    grant, archive = config.grants.get(name, Grant()), Archive(home())
    pin = pin_of(contract, _resolve_program(contract, config))
    if grant.pin and _is_same_version(grant.pin, pin, contract, config):
        archive.note_in_force(name, archive.keep(contract, grant.pin))
        click.echo(f"{name} is already pinned to this version.")
        return
    if grant.pin:  # Never replace a working version with one that could not be served.
        _check_grant(contract, pin, config)

    # The copy is what is shown, since the folder can change while it is being read.
    archived = archive.keep(contract, pin)
    after = archive.load(name, archived)
    before = _accepted_contract(archive, name, grant.pin) if grant.pin else None
    if grant.pin:
        _check_rules_fit(before, after, config)
    if grant.pin and before is None:
        click.echo("The version accepted earlier is not on this host, so here is the whole tool.")
    _print_differences(before, after)
    if grant.pin:
        click.echo(f"Changed: {', '.join(changed_parts(grant.pin, pin))}.")
    if grant.pin and grant.pin.image != pin.image:
        click.echo(f"Image before: {visible(grant.pin.image)}")
    click.echo(f"Image: {visible(pin.image)}")
    written = grant.model_dump(mode="json", exclude={"pin"}, exclude_unset=True)
    click.echo(f"Its grant: {json.dumps(written) if written else 'nothing'}")
    asks = "asks" if after.options.requires_approval else "does not ask"
    click.echo(f"Its contract {asks} for approval of each call.")
    print_dropped_guards(before, after)
    if not yes:
        click.confirm(f"Accept this version of {name}?", abort=True)

    _resolve_program(after, config, pin)  # Also tags its image, so that the engine keeps it.
    if grant.pin and (earlier := archive.find(name, grant.pin)):
        archive.note_in_force(name, earlier)
    archive.note_in_force(name, archived)
    pins.write_pin(path, name, pin)
    click.echo(f"Pinned {name} in {plain(str(path))}.")
    _check_grant(after, pin, config)  # Accepting grants nothing, so say what it lacks.
    wait_for_reload(path)


def rollback(name: str, yes: bool) -> None:
    path = _config_path()
    config, archive = settings.load(path), Archive(home())
    pin = config.grants[name].pin if name in config.grants else None
    if not pin:
        raise CommandError(
            f"{name} is not pinned in {path}. Only what `toolcell accept` pins has versions."
        )
    earlier = [archived for archived in archive.history(name) if archived.pin != pin]
    if not earlier:
        raise click.ClickException(f"This host has no earlier accepted version of {name}.")
    archived = earlier[-1]
    contract = archive.load(name, archived)
    _resolve_program(contract, config, archived.pin)
    _check_grant(contract, archived.pin, config)

    present = _accepted_contract(archive, name, pin)
    _check_rules_fit(present, contract, config)
    if present:
        _print_differences(present, contract)
    if print_dropped_guards(present, contract) and not yes:
        click.confirm(f"Roll {name} back all the same?", abort=True)
    pins.write_pin(path, name, archived.pin)
    archive.note_in_force(name, archived)
    click.echo(plain(f"Pinned {name} to its previous version in {path}."))
    wait_for_reload(path)


def wait_for_reload(path: Path) -> None:
    """Returns once the runtime that serves this file here, if any, has loaded it again."""
    if not (runtime_is_local() and is_serving() and configuration.was_last_served(path, home())):
        return
    try:
        with operator_stub(status_pb2_grpc.StatusStub) as stub, progress("Reloading the runtime"):
            # Asking reloads changed files. The first request may join a reload that began earlier.
            stub.GetStatus(status_pb2.GetStatusRequest())
            problem = stub.GetStatus(status_pb2.GetStatusRequest()).config_problem
    except (RpcError, click.ClickException) as error:
        problem = str(error)
    if problem:
        click.echo(plain(f"The runtime may not serve this version yet: {problem}"), err=True)


def _is_same_version(old: Pin, new: Pin, contract: Contract, config: Config) -> bool:
    """Compares by resolved image, since a pin from release 0.1.0 names it differently."""
    if (old.contract, old.code) != (new.contract, new.code):
        return False
    try:
        return pin_of(contract, _resolve_program(contract, config, old)) == new
    except SetupError:
        return False


def _find(name: str, config: Config) -> Contract:
    loaded = load_contracts(config, home())
    for contract in loaded.contracts:
        if contract.name == name:
            return contract
    known = ", ".join(each.name for each in loaded.contracts)
    faults = "".join(f"\n{where}: {fault}" for where, fault in loaded.problems.items())
    raise SetupError(f"No tool named {name!r} loads. The tools are: {known}.{faults}")


def _config_path() -> Path:
    if path := configuration.find():
        return path
    raise click.ClickException("There is no toolcell.toml here to write a pin in.")


def _resolve_program(contract: Contract, config: Config, pin: Pin | None = None) -> Program:
    """The tool's program, with the image that `pin` names, or else the one last built."""
    accepted = {contract.name: pin.image} if pin else {}
    with progress("Finding its image") as update:
        resolving = images.resolve([contract], config.images, home(), update, accepted)
        program = asyncio.run(resolving)[contract.name]
    if isinstance(program, SetupError):
        raise program
    return program


def _accepted_contract(archive: Archive, tool: str, pin: Pin) -> Contract | None:
    """The pinned version's contract, or None if this host has no intact copy of it."""
    archived = archive.find(tool, pin)
    try:
        return archive.load(tool, archived) if archived else None
    except SetupError:
        return None


def _check_grant(contract: Contract, pin: Pin, config: Config) -> None:
    """Raises SetupError, with the lines to add, if this version could not be served once pinned."""
    grant = config.grants.get(contract.name, Grant()).model_copy(update={"pin": pin})
    pinned = config.model_copy(update={"grants": {contract.name: grant}})
    granted(contract, pinned, built_in=False)


def _check_rules_fit(before: Contract | None, after: Contract, config: Config) -> None:
    """Raises SetupError if a rule would keep `after` from being served in place of `before`."""
    loaded = load_every_contract(config, home())
    others = {each.name: each for each in loaded.contracts if each.name != after.name}
    now = check_rules(config, others | ({after.name: before} if before else {}), loaded.problems)
    then = check_rules(config, others | {after.name: after}, loaded.problems, now)
    if problem := then.withheld.get(after.name):
        raise SetupError(f"{problem} Then run this command again: both take effect together.")


def _print_differences(before: Contract | None, after: Contract) -> None:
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
