"""The `toolcell audit` commands that read the ledger through a runtime."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click

from toolcell import Outcome
from toolcell.saving import FileSaver
from toolcell.v1 import audit_pb2 as api
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell.v1.record_pb2 import HttpRequest
from toolcell_cli import options
from toolcell_cli.audit.archive import archive_option, reading
from toolcell_cli.audit.filters import filter_options
from toolcell_cli.audit.listing import MORE, fetch_records, limit_option
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import (
    json_option,
    message_to_dict,
    one_line,
    plain,
    print_json,
    print_table,
    utc_time,
)

_MASKED = "An ordinary argument repeats a sensitive value. --unmask shows that argument whole."
_archive_option = archive_option("to read in place of the store")


@click.command("list")
@filter_options
@limit_option()
@_archive_option
@json_option
def list_calls(
    wanted: api.RecordFilter, limit: int, archives: tuple[Path, ...], as_json: bool
) -> None:
    """List calls, newest first."""
    if archives:
        with reading(archives) as reader:
            records = reader.list_records(wanted, limit + 1)
        if records[limit:]:
            click.echo(MORE, err=True)
            del records[limit:]
    else:
        with operator_stub(AuditStub) as audit:
            records = fetch_records(audit, wanted, limit)
    if as_json:
        return print_json([message_to_dict(record) for record in records])
    rows = [
        (
            utc_time(record.intent.time_unix_nano),
            record.intent.call_id,
            record.intent.caller,
            record.intent.end_user,
            "↳ " * bool(record.intent.parent_call_id) + record.intent.tool,
            Outcome.from_proto(record.outcome.outcome),
            f"{record.outcome.usage.wall_seconds:.3f}" if record.outcome.HasField("usage") else "",
        )
        for record in _scripts_first(records)
    ]
    return print_table(["TIME", "CALL", "CALLER", "FOR", "TOOL", "OUTCOME", "SECONDS"], rows)


@click.command()
@click.argument("call_id")
@click.option(
    "--unmask",
    is_flag=True,
    help="Show ordinary arguments whole, even where they repeat a sensitive value. It is recorded.",
)
@_archive_option
@click.option(
    "--save",
    type=options.FOLDER,
    help="With --archive, a folder to save the call's files in, under sent/ and returned/.",
)
@json_option
def show(
    call_id: str, unmask: bool, archives: tuple[Path, ...], save: Path | None, as_json: bool
) -> None:
    """Show the full record of one call. Sensitive values are redacted."""
    call_id = plain(call_id).strip().lower()
    if (save and not archives) or (unmask and archives):
        raise click.UsageError("--save needs --archive, and --unmask does not work with it.")
    if archives:
        answer = _read_archived(call_id, archives, save)
    else:
        with operator_stub(AuditStub) as audit:
            answer = audit.GetRecord(api.GetRecordRequest(call_id=call_id, unmask=unmask))
    if as_json:
        return print_json(message_to_dict(answer))
    for label, text in _labelled_fields(answer):
        if text:
            click.echo(f"{label:<14}{one_line(text)}")
    call = answer.call
    for label, output in (("error", call.error), ("stdout", call.stdout), ("stderr", call.stderr)):
        if output:
            click.echo(f"{label}\n" + "\n".join(f"  | {row}" for row in plain(output).splitlines()))
    return None


def _read_archived(
    call_id: str, archives: tuple[Path, ...], save: Path | None
) -> api.GetRecordResponse:
    with reading(archives) as reader:
        answer = reader.record(call_id)
        for folder in ("sent", "returned") if save else ():
            with FileSaver(save and save / folder) as saver:
                for file, data in reader.files(sent=folder == "sent"):
                    saver.write(file.path, data, file.executable)
    return answer


def _scripts_first(records: list[api.Record]) -> list[api.Record]:
    """Moves the calls of each listed script beneath it, oldest first."""
    places = {record.intent.call_id: place for place, record in enumerate(records)}

    def place(record: api.Record) -> tuple[int, int]:
        intent = record.intent
        if intent.parent_call_id in places:
            return places[intent.parent_call_id], intent.time_unix_nano
        return places[intent.call_id], 0

    return sorted(records, key=place)


def _described(request: HttpRequest) -> str:
    server = f"{request.host}:{request.port} " if request.host else ""
    why = request.reason if request.end_unix_nano else "It had not ended when the call did."
    return (
        f"{request.method} {server}{request.path}{'…' * request.path_cut} "
        f"status={request.status or 'none'} sent={request.bytes_sent} "
        f"received={request.bytes_received} {why}"
    ).strip()


def _labelled_fields(answer: api.GetRecordResponse) -> Iterator[tuple[str, str]]:
    def pairs(message: Any) -> str:
        return " ".join(f"{name}={value}" for name, value in message_to_dict(message).items())

    record, intent, outcome = answer.record, answer.record.intent, answer.record.outcome
    yield from {
        "call": intent.call_id,
        "time": utc_time(intent.time_unix_nano),
        "caller": intent.caller,
        "end user": intent.end_user,
        "workload": intent.identity.workload,
        "issuer": intent.identity.issuer,
        "groups": ", ".join(intent.identity.groups),
        "through": intent.acting_identity.workload or intent.acting_service,
        "tokens": " ".join(intent.token_ids),
        "trace": intent.trace_id,
        "conversation": intent.conversation_id,
        "model call": intent.model_call_id,
        "request id": intent.request_id,
        "workspace": intent.workspace_id,
        "script": intent.parent_call_id,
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
        yield "approval", f"{verdict}{by} at {utc_time(approval.time_unix_nano)} {approval.comment}"
    yield from (("file in", pairs(file)) for file in answer.request.request.files)
    yield "sandbox", outcome.sandbox_id
    yield "engine", outcome.usage.engine
    for connection in outcome.connections:
        yield "connection" if connection.allowed else "refused", pairs(connection)
    yield from (("request", _described(request)) for request in answer.http.requests)
    if omitted := answer.http.omitted:
        yield "request", f"and {omitted:,} more, which were not recorded"
    for made in answer.call.inner_calls:
        yield "inner call", f"{made.call_id} {made.tool} {Outcome.from_proto(made.outcome)}".strip()
    yield "outcome", Outcome.from_proto(outcome.outcome)
    yield "limit hit", outcome.limit
    yield "exit code", str(outcome.exit_code) if outcome.HasField("exit_code") else ""
    yield "attempts", str(outcome.attempts) if outcome.attempts > 1 else ""
    yield "usage", pairs(outcome.usage)
    yield "result", answer.call.result_json
    yield from (("file out", pairs(file)) for file in answer.call.files)
    yield "bodies", "erased" if answer.erased else ""
    yield "entry", f"{record.sequence} of chain {record.chain}"


@click.command()
@filter_options
@click.option("--bodies", is_flag=True, help="Include each call's arguments, result and output.")
@click.option(
    "--output", "-o", type=options.FILE, help="A new file to write. Default: standard output."
)
@click.option("--json", "as_json", is_flag=True, hidden=True)
def export(wanted: api.RecordFilter, bodies: bool, output: Path | None, as_json: bool) -> None:
    """Write the ledger as JSON lines that anyone can verify with the public key."""
    with _destination(output) as file, operator_stub(AuditStub) as audit:
        for part in audit.ExportLedger(api.ExportLedgerRequest(filter=wanted, bodies=bodies)):
            file.write(part.data)


@contextmanager
def _destination(path: Path | None) -> Iterator[IO[bytes]]:
    """Standard output, or a new file with mode 0600 that appears only once it is complete."""
    from toolcell_runtime.core.atomic import replacing

    if path is None:
        yield sys.stdout.buffer
        return
    if path.exists():
        raise click.ClickException(f"{path} exists. Name a new file.")
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from None


@click.command()
@click.option("--json", "as_json", is_flag=True, hidden=True)
def checkpoint(as_json: bool) -> None:
    """Sign a checkpoint now, and print the latest checkpoint of every chain.

    The output is JSON lines. Keep it outside the store, for `toolcell audit verify --checkpoints`.
    """
    with operator_stub(AuditStub) as audit:
        for part in audit.CreateCheckpoint(api.CreateCheckpointRequest()):
            click.echo(plain("\n".join(part.checkpoints)))
