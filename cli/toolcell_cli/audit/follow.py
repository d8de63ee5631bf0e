"""`toolcell audit follow`: prints the ledger's entries as they are written, for a SIEM."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from toolcell import RpcError
from toolcell.backoff import backoff_seconds
from toolcell.v1 import audit_pb2 as api
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli import options
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import CommandError, message_to_dict, plain

_TRANSIENT = ("UNAVAILABLE", "CANCELLED", "CONNECTION_LOST")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command()
@click.option(
    "--cursor",
    "cursor_file",
    type=options.FILE,
    help="A file that keeps the place. If it exists, only the entries after that are printed.",
)
@click.option(
    "--from-now", is_flag=True, help="With no cursor yet, skip the entries already written."
)
@click.option("--once", is_flag=True, help="Stop at the end of the ledger, and wait for no more.")
@click.option("--http", is_flag=True, help="Add each call's HTTP requests to its outcome.")
@click.option(
    "--accept-gaps",
    is_flag=True,
    help="Where entries were archived unread or lost in a restore, print a gap line and go on.",
)
def follow(cursor_file: Path | None, once: bool, **asked: Any) -> None:
    """Print the ledger's entries as JSON lines, and then each new one as it is written.

    It covers every replica, and connects again by itself if the runtime restarts.
    """
    request = api.FollowLedgerRequest(cursor=_read_cursor(cursor_file), **asked)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with operator_stub(AuditStub) as audit:
        for batch in _batches(audit, request, reconnect=not once):
            if batch.cursor != request.cursor:
                with _signals_held():
                    _print(batch)
                    _write_cursor(cursor_file, batch.cursor)
                request.cursor = batch.cursor
            if once and batch.caught_up:
                return


def _batches(
    audit: AuditStub, request: api.FollowLedgerRequest, reconnect: bool
) -> Iterator[api.FollowLedgerResponse]:
    """After a lost connection, it goes on from the cursor that `request` then has."""
    has_connected, retries = False, 0
    while True:
        try:
            for batch in audit.FollowLedger(request):
                has_connected, retries = True, 0
                yield batch
        except RpcError as error:
            is_transient = error.code.name in _TRANSIENT or error.reason in _TRANSIENT
            if not (reconnect and has_connected and is_transient):
                raise
            if not retries:
                click.echo(plain(f"The stream ended ({error.code.name}). Retrying."), err=True)
        time.sleep(backoff_seconds(retries, 0.25, 5, 0.5))
        retries += 1


def _print(batch: api.FollowLedgerResponse) -> None:
    lines = [{"type": "gap", **message_to_dict(gap)} for gap in batch.gaps]
    for each in batch.entries:
        at = datetime.fromtimestamp(each.entry.time_unix_nano / 1e9, UTC)
        line = {"type": each.entry.WhichOneof("subject"), "time": f"{at:%Y-%m-%dT%H:%M:%S.%fZ}"}
        line |= message_to_dict(each.entry) | {"hash": each.hash.hex()}
        lines.append(line | ({"http": message_to_dict(each.http)} if each.HasField("http") else {}))
    # In ASCII, so that recorded text cannot hold terminal escapes or line separators.
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"Cannot write the entries: {error.strerror}.") from None
    with suppress(OSError):  # It is no file. A file must be on the disk before the cursor is.
        os.fsync(sys.stdout.fileno())


def _read_cursor(path: Path | None) -> str:
    try:
        return path.read_text("utf-8-sig", "replace").strip() if path and path.exists() else ""
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None


def _write_cursor(path: Path | None, cursor: str) -> None:
    from toolcell_runtime.core.atomic import replacing

    try:
        if path:
            with replacing(path.resolve()) as file:
                file.write(f"{cursor}\n".encode())
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def _signals_held() -> Iterator[None]:
    """A signal waits for the block's end, so that the cursor matches what was printed.

    A second one does not, since a reader that has stalled could keep the block from ending.
    """
    held: list[int] = []

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        restore()

    earlier = {number: signal.getsignal(number) for number in _SIGNALS}
    for number in _SIGNALS:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
    if held:
        signal.raise_signal(held[0])
