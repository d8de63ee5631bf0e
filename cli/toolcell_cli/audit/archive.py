"""`toolcell audit archive`, and the option with which other commands read its files."""

import os
import queue
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell import RpcError, home
from toolcell.v1 import archives_pb2 as api
from toolcell.v1.archives_pb2_grpc import ArchivesStub
from toolcell_cli import options
from toolcell_cli.audit.filters import parse_time
from toolcell_cli.audit.maintenance import configured_store
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import plain, progress, utc_time

if TYPE_CHECKING:
    from toolcell_runtime.core.atomic import Draft
    from toolcell_runtime.store.archives.reading import ArchiveReader


def archive_option(purpose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--archive",
        "archives",
        type=options.EXISTING_PATH,
        multiple=True,
        help=f"An archive, or a folder of them, {purpose}. Can be repeated.",
    )


@contextmanager
def reading(paths: tuple[Path, ...]) -> Iterator["ArchiveReader"]:
    from toolcell_runtime.store.archives.reading import open_archives

    with progress("Reading"), open_archives(paths, configured_store(), home()) as reader:
        yield reader


@click.command()
@click.option(
    "--before",
    required=True,
    callback=parse_time,
    metavar="TIME",
    help="Archive the entries from before an ISO time or an age (90d).",
)
@click.option("--output", "-o", required=True, type=options.FILE, help="A new file to write.")
@options.yes_option
def archive(before: int, output: Path, yes: bool) -> None:
    """Move old entries, with their bodies and files, from the store to a signed file.

    Nothing is deleted until the file is whole and on disk. Calls that run or wait stay in the
    store, and an archived request id never runs again.
    """
    from toolcell_runtime.core.atomic import Draft

    name = plain(str(output))
    if os.path.lexists(output):
        raise click.ClickException(f"{name} exists. Name a new file.")
    if not yes:
        click.confirm(
            f"The entries from before {utc_time(before)} will be deleted from the store, and "
            f"{name} will be their only record. Archive them?",
            abort=True,
        )
    try:
        with closing(Draft(output.parent)) as draft, operator_stub(ArchivesStub) as archives:
            written = _receive(archives, before, draft, output)
    except OSError as error:
        message = f"Cannot write {name}: {error.strerror}. Nothing was archived."
        raise click.ClickException(message) from None
    if not written:
        return click.echo(f"No entries are from before {utc_time(before)}, so no file was written.")
    first = f" --first-archive {written.number}" if written.number > 1 else ""
    click.echo(
        f"{name} is archive {written.number}, with {written.entries:,} entries. Check it against "
        f"the store with: toolcell audit verify --archive {shlex.quote(name)}{first}"
    )
    return None


def _receive(
    archives: ArchivesStub, before: int, draft: "Draft", output: Path
) -> api.WrittenArchive | None:
    requests: queue.SimpleQueue[api.ArchiveLedgerRequest | None] = queue.SimpleQueue()
    requests.put(api.ArchiveLedgerRequest(before_unix_nano=before))
    written = None
    try:
        with progress("Archiving") as update:
            for reply in archives.ArchiveLedger(iter(requests.get, None)):
                draft.write(reply.data)
                if reply.HasField("written"):
                    draft.keep_as(output)
                    written = reply.written
                    requests.put(api.ArchiveLedgerRequest(stored_as=plain(output.name)))
                    update("Deleting the archived entries from the store")
    except RpcError as error:
        if error.reason == "ARCHIVED_MEANWHILE":
            draft.undo()
        elif written:
            raise click.ClickException(
                f"{plain(str(error))} Keep {plain(str(output))}: it is whole, and may have taken "
                "effect. If `toolcell audit events` shows it as archive.written, it has, and the "
                "runtime will finish deleting its entries."
            ) from None
        raise
    finally:
        requests.put(None)
    return written
