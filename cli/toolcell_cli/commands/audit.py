"""`toolcell audit`: read, export and verify the ledger, and look after its keys and backups."""

import click

from toolcell_cli.audit import (
    archive,
    conversations,
    erase,
    events,
    follow,
    maintenance,
    records,
    restore,
    verify,
)


@click.group()
def command() -> None:
    """Read, export and verify the record of every call."""


for each in (
    records.list_calls,
    records.show,
    conversations.conversations,
    conversations.timeline,
    events.events,
    follow.follow,
    records.export,
    records.checkpoint,
    verify.verify,
    archive.archive,
    erase.erase,
    maintenance.keygen,
    maintenance.public_key,
    maintenance.rotate_key,
    maintenance.backup,
    restore.report_restore,
    restore.confirm_restore,
):
    command.add_command(each)
