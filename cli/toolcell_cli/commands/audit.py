"""`toolcell audit`: read, export and verify the ledger, and look after its keys and backups."""

import click

from toolcell_cli.audit import reading, restoring, upkeep, verifying


@click.group()
def command() -> None:
    """Read, export and verify the record of every call."""


for each in (
    reading.list_calls,
    reading.show,
    reading.events,
    reading.export,
    reading.checkpoint,
    verifying.verify,
    upkeep.keygen,
    upkeep.public_key,
    upkeep.rotate_key,
    upkeep.backup,
    restoring.report_restore,
    restoring.confirm_restore,
):
    command.add_command(each)
