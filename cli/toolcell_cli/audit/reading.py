"""The commands that ask a runtime, with their user's rights."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from toolcell_cli.audit.filters import filter_options, outcome_name
from toolcell_cli.output import json_option, plain, print_json, print_table

if TYPE_CHECKING:
    from toolcell.v1.audit_pb2 import GetRecordResponse, RecordFilter
    from toolcell.v1.audit_pb2_grpc import AuditStub

_MASKED = "An ordinary argument repeats a sensitive value. --unmask shows that argument whole."
_limit_option = click.option(
    "--limit", "-n", type=click.IntRange(1, 100_000), default=20, help="How many. Default 20."
)


@contextmanager
def _audit() -> Iterator["AuditStub"]:
    from toolcell.v1.audit_pb2_grpc import AuditStub
    from toolcell_cli.connection import connect

    with connect(operator=True, sandboxes=False) as client:
        yield client.service(AuditStub)


def _pages(method: Callable[[Any], Any], request: Any, field: str, limit: int) -> list[Any]:
    found: list[Any] = []
    while True:
        request.page_size = limit - len(found)
        page = method(request)
        found += getattr(page, field)
        request.page_token = page.next_page_token
        if not page.next_page_token:
            return found
        if len(found) >= limit:
            click.echo("There are more. Raise --limit to see them.", err=True)
            return found


def _as_json(message: Any) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(message, preserving_proto_field_name=True)


def when(unix_nano: int) -> str:
    return f"{datetime.fromtimestamp(unix_nano // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _line(text: str) -> str:
    """A caller's text must not pass for another row or field."""
    return plain(text).replace("\r", "\\r").replace("\n", "\\n")


@click.command("list")
@filter_options
@_limit_option
@json_option
def list_calls(wanted: "RecordFilter", limit: int, as_json: bool) -> None:
    """List calls, newest first."""
    from toolcell.v1.audit_pb2 import ListRecordsRequest

    with _audit() as audit:
        records = _pages(audit.ListRecords, ListRecordsRequest(filter=wanted), "records", limit)
    if as_json:
        return print_json([_as_json(record) for record in records])
    rows = [
        (
            when(record.intent.time_unix_nano),
            record.intent.call_id,
            *map(_line, (record.intent.caller, record.intent.end_user, record.intent.tool)),
            outcome_name(record.outcome.outcome),
            f"{record.outcome.usage.wall_seconds:.3f}" if record.outcome.HasField("usage") else "",
        )
        for record in records
    ]
    return print_table(["TIME", "CALL", "CALLER", "FOR", "TOOL", "OUTCOME", "SECONDS"], rows)


@click.command()
@click.argument("call_id")
@click.option(
    "--unmask",
    is_flag=True,
    help="Show ordinary arguments whole, even where they repeat a sensitive value. It is recorded.",
)
@json_option
def show(call_id: str, unmask: bool, as_json: bool) -> None:
    """Show all that is known of one call. Sensitive values are redacted."""
    from toolcell.v1.audit_pb2 import GetRecordRequest

    with _audit() as audit:
        request = GetRecordRequest(call_id=plain(call_id).strip().lower(), unmask=unmask)
        answer = audit.GetRecord(request)
    if as_json:
        return print_json(_as_json(answer))
    for label, text in _facts(answer):
        if text:
            click.echo(f"{label:<14}{_line(text)}")
    call = answer.call
    for label, output in (("error", call.error), ("stdout", call.stdout), ("stderr", call.stderr)):
        if output:
            click.echo(f"{label}\n" + "\n".join(f"  | {row}" for row in plain(output).splitlines()))
    return None


def _facts(answer: "GetRecordResponse") -> Iterator[tuple[str, str]]:
    def pairs(message: Any) -> str:
        return " ".join(f"{name}={value}" for name, value in _as_json(message).items())

    record, intent, outcome = answer.record, answer.record.intent, answer.record.outcome
    yield from {
        "call": intent.call_id,
        "time": when(intent.time_unix_nano),
        "caller": intent.caller,
        "end user": intent.end_user,
        "through": intent.acting_service,
        "tokens": " ".join(intent.token_ids),
        "trace": intent.trace_id,
        "conversation": intent.conversation_id,
        "model call": intent.model_call_id,
        "request id": intent.request_id,
        "workspace": intent.workspace_id,
        "fallback for": intent.fallback_for,
        "tool": intent.tool,
        "version": intent.tool_version,
        "contract": intent.contract_digest,
        "code": intent.code_digest,
        "image": intent.image,
        "ran as": record.approval.tool_version,
        "ran in image": record.approval.tool_version and answer.tool_version.image,
        "grant": answer.tool_version.grant_json,
        "limits": pairs(intent.limits),
        "arguments": answer.request.request.arguments_json,
        "masked": _MASKED if answer.masked else "",
        "decision": pairs(intent.decision).replace("effect=EFFECT_", "", 1),
    }.items()
    if record.HasField("approval"):
        approval = record.approval
        verdict = "approved" if approval.approved else "not approved"
        by = f" by {approval.approver}" if approval.approver else ""
        yield "approval", f"{verdict}{by} at {when(approval.time_unix_nano)} {approval.comment}"
    yield from (("file in", pairs(file)) for file in answer.request.request.files)
    yield "sandbox", outcome.sandbox_id
    for connection in outcome.connections:
        yield "connection" if connection.allowed else "refused", pairs(connection)
    yield "outcome", outcome_name(outcome.outcome)
    yield "limit hit", outcome.limit
    yield "exit code", str(outcome.exit_code) if outcome.HasField("exit_code") else ""
    yield "attempts", str(outcome.attempts) if outcome.attempts > 1 else ""
    yield "usage", pairs(outcome.usage)
    yield "result", answer.call.result_json
    yield from (("file out", pairs(file)) for file in answer.call.files)
    yield "bodies", "erased by retention" if answer.erased else ""
    yield "entry", f"{record.sequence} of chain {record.chain}"


@click.command()
@_limit_option
@json_option
def events(limit: int, as_json: bool) -> None:
    """List changes of configuration, credentials and keys, newest first."""
    from toolcell.v1.audit_pb2 import ListEventsRequest

    with _audit() as audit:
        entries = _pages(audit.ListEvents, ListEventsRequest(), "entries", limit)
    if as_json:
        return print_json([_as_json(entry) for entry in entries])
    rows = [
        (when(e.time_unix_nano), _line(e.event.kind), _line(e.event.actor), e.event.details_json)
        for e in entries
    ]
    return print_table(["TIME", "EVENT", "BY", "DETAILS"], rows)


@click.command()
@filter_options
@click.option("--bodies", is_flag=True, help="Add arguments, results and output.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file to write. Default: standard output.",
)
@click.option("--json", "as_json", is_flag=True, hidden=True)
def export(wanted: "RecordFilter", bodies: bool, output: Path | None, as_json: bool) -> None:
    """Write the ledger as JSON lines that anyone can verify with the public key."""
    from toolcell.v1.audit_pb2 import ExportLedgerRequest

    with _destination(output) as file, _audit() as audit:
        for part in audit.ExportLedger(ExportLedgerRequest(filter=wanted, bodies=bodies)):
            file.write(part.data)


@contextmanager
def _destination(path: Path | None) -> Iterator[IO[bytes]]:
    """A private file that appears only when it is whole."""
    if path is None:
        yield sys.stdout.buffer
        return
    if path.exists():
        raise click.ClickException(f"{path} exists. Name a new file.")
    try:
        descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.partial-", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
            os.rename(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from None


@click.command()
@click.option("--json", "as_json", is_flag=True, hidden=True)
def checkpoint(as_json: bool) -> None:
    """Sign a checkpoint now, and print every chain's latest as JSON lines to keep elsewhere."""
    from toolcell.v1.audit_pb2 import CreateCheckpointRequest

    with _audit() as audit:
        for part in audit.CreateCheckpoint(CreateCheckpointRequest()):
            click.echo(plain("\n".join(part.checkpoints)))
