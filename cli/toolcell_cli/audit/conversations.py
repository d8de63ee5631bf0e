"""`toolcell audit conversations` and `timeline`: what an agent did for a person."""

from collections.abc import Iterator
from contextlib import suppress

import click

from toolcell import RpcError
from toolcell.v1 import audit_pb2 as api
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell.v1.traces_pb2 import GetTraceRequest
from toolcell.v1.traces_pb2_grpc import TracesStub
from toolcell_cli import figures
from toolcell_cli.audit import activity
from toolcell_cli.audit.filters import filter_options
from toolcell_cli.audit.listing import fetch_records, limit_option
from toolcell_cli.connection import connect
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import json_option, one_line, print_json, print_table, utc_time


@click.command()
@filter_options
@limit_option(500, "calls to read")
@json_option
def conversations(wanted: api.RecordFilter, limit: int, as_json: bool) -> None:
    """List the conversations that have matching calls, newest first.

    Calls that are in no conversation are grouped by trace.
    """
    with operator_stub(AuditStub) as audit:
        found = activity.conversations(fetch_records(audit, wanted, limit))
    if as_json:
        return print_json([_fields(each) for each in found])
    rows = [
        (
            utc_time(each.first.time_unix_nano),
            each.first.conversation_id or f"trace {each.first.trace_id}",
            each.first.caller,
            each.first.end_user,
            ", ".join(f"{tool} ×{count}" for tool, count in each.tools),
            ", ".join(f"{count} {name}" for name, count in each.counts.items() if count),
        )
        for each in found
    ]
    headers = ["FIRST CALL", "CONVERSATION", "CALLER", "FOR", "CALLS", "OF WHICH"]
    return print_table(headers, rows)


def _fields(conversation: activity.Conversation) -> dict[str, object]:
    first = conversation.first
    return {
        "conversation_id": first.conversation_id,
        "trace_id": first.trace_id,
        "caller": first.caller,
        "end_user": first.end_user,
        "first_call": utc_time(first.time_unix_nano),
        "last_call": utc_time(conversation.last.time_unix_nano),
        "tools": dict(conversation.tools),
        **conversation.counts,
    }


@click.command()
@filter_options
@limit_option(100, "calls to show")
@json_option
def timeline(wanted: api.RecordFilter, limit: int, as_json: bool) -> None:
    """Show model turns, calls, approvals and files in order, oldest first.

    Choose the calls with --conversation, or with other filters such as --end-user and --since.
    """
    with connect(operator=True, sandboxes=False) as client:
        audit, traces = client.service(AuditStub), client.service(TracesStub)
        records, excerpts, spans = fetch_records(audit, wanted, limit), {}, {}
        for call_id in (record.intent.call_id for record in records):
            try:
                found = audit.GetRecord(api.GetRecordRequest(call_id=call_id))
                excerpts[call_id] = activity.excerpt(found)
            except RpcError as error:
                excerpts[call_id] = activity.unreadable(error)
        for key in set(map(activity.run_key, records)):
            with suppress(RpcError):  # Spans are not kept as long as calls.
                spans[key] = traces.GetTrace(GetTraceRequest(trace_id=key[0], caller=key[1])).spans
    runs = activity.timeline(records, excerpts, spans)
    if as_json:
        return print_json([_moment_fields(run, each) for run in runs for each in run.moments])
    if not runs:
        click.echo("No call matches.", err=True)
    for first, moments in runs:
        whose = first.caller + (f" for {first.end_user}" if first.end_user else "")
        click.secho(one_line(f"Trace {first.trace_id}, by {whose}"), bold=True)
        for moment in moments:
            for line in _lines(moment):
                click.echo(one_line(line))
    return None


def _lines(moment: activity.Moment) -> Iterator[str]:
    record, shown = moment.record, moment.excerpt
    took = figures.seconds(moment.seconds) if moment.seconds else ""
    facts = moment.title, moment.note, took, record.intent.call_id if record else ""
    yield f"  {utc_time(moment.time_unix_nano)}  {moment.kind:<8}  {'  '.join(filter(None, facts))}"
    details = [
        ("in", shown.arguments),
        ("out", "(erased)" if shown.erased else shown.answer),
        ("hosts", ", ".join(activity.hosts(record)) if record and moment.kind == "call" else ""),
        *((f"file {'in' if f.sent else 'out'}", f"{f.path} ({f.size:,} B)") for f in shown.files),
        ("files", f"and {shown.more_files:,} more" if shown.more_files else ""),
    ]
    yield from (f"{label:>32}  {text}" for label, text in details if text)


def _moment_fields(run: activity.Run, moment: activity.Moment) -> dict[str, object]:
    return {
        "trace_id": run.first.trace_id,
        "caller": run.first.caller,
        "end_user": run.first.end_user,
        "call_id": moment.record.intent.call_id if moment.record else "",
        **{name: getattr(moment, name) for name in ("time_unix_nano", "kind", "title", "note")},
        "seconds": moment.seconds,
        **moment.excerpt._asdict(),
        "files": [file._asdict() for file in moment.excerpt.files],
    }
