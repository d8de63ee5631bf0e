"""What `toolcell add` prints. Invisible characters in an author's text are spelled out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from toolcell_cli.add.installing import files_in
from toolcell_cli.config_editing import Table, as_toml
from toolcell_cli.output import CommandError, plain, progress
from toolcell_cli.review import print_quoted, visible
from toolcell_cli.tool_versions import print_dropped_guards
from toolcell_runtime.catalog import pins
from toolcell_runtime.contracts import Contract

_MAX_LISTED = 20


def print_skipped(skipped: Mapping[str, str]) -> None:
    for name, reason in skipped.items():
        click.echo(f"Skipped {visible(name)}: {visible(reason.rstrip('.'))}.", err=True)


def print_changes(
    old: Path, new: Path, before: Sequence[Contract], after: Sequence[Contract]
) -> bool:
    """Prints how the folder would change, and returns whether it would."""
    with progress("Comparing"):
        differences = list(pins.differences(_texts(old), _texts(new)))
    for name, difference in differences:
        click.secho(f"In {visible(str(old / name))}:", bold=True)
        print_quoted(difference)
    earlier = {contract.name: contract for contract in before}
    for contract in after:
        print_dropped_guards(earlier.pop(contract.name, None), contract)
    if earlier:
        click.secho(f"These tools will be removed: {_listed([*earlier])}.", bold=True)
    if not differences:
        click.echo(plain(f"Nothing in {old} has changed."))
    return bool(differences)


def print_grants(values: Table, changes: Table, config: Path) -> bool:
    """Prints the settings that are new, and returns whether there are any."""
    new = _new_in(changes, values)
    grants = new.pop("grants", {})
    if not (new or grants):
        return False
    click.secho(plain(f"This will be added to {config}:"), bold=True)
    if new:
        print_quoted(as_toml(new))
    _print_grouped(grants)
    return True


def print_inherited(grants: Mapping[str, Table], config: Path) -> bool:
    if grants:
        click.secho(plain(f"The new code will get what {config} already grants:"), bold=True)
        _print_grouped(grants)
    return bool(grants)


def _print_grouped(grants: Mapping[str, Table]) -> None:
    alike: dict[str, list[str]] = {}
    for name, grant in grants.items():
        alike.setdefault(as_toml(grant), []).append(name)
    for text, names in alike.items():
        click.echo(f"The grant of {_listed(names)}:")
        print_quoted(text or "# Only a pin, which marks the tool as reviewed.")


def print_secrets(paths: Sequence[Path]) -> None:
    for path in paths:
        verb = "replaced" if path.exists() else "written"
        click.echo(plain(f"The secret file {path}, which only you can read, will be {verb}."))


def confirm(question: str) -> None:
    """Ends the import unless the user agrees."""
    try:
        click.confirm(question, abort=True)
    except click.Abort as aborted:
        if isinstance(aborted.__context__, EOFError):
            click.echo()
            raise CommandError("No answer came. To agree without being asked, add --yes.") from None
        raise


def print_added(contracts: Sequence[Contract], folder: Path, config: Path) -> None:
    click.echo(plain(f"Wrote {folder}, which {config} now serves."))
    click.echo(f"Its tools: {_listed([contract.name for contract in contracts])}.")
    if waiting := [each.name for each in contracts if each.options.requires_approval]:
        click.echo(f"Calls that wait for approval: {_listed(waiting)}.")


def _new_in(changes: Table, values: Any) -> dict[str, Any]:
    values = values if isinstance(values, Mapping) else {}
    new = {}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            if (inner := _new_in(value, values.get(key))) or key not in values:
                new[key] = inner
        elif value is not None and value != values.get(key):
            new[key] = value
    return new


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _texts(folder: Path) -> dict[str, str]:
    texts = {}
    for name in files_in(folder):
        path = folder / name
        if not path.is_symlink():
            data = path.read_bytes()
            # A contract is always shown, however long it is.
            texts[name] = (
                data.decode(errors="replace") if name.endswith(".proto") else pins.shown(data)
            )
    return texts
