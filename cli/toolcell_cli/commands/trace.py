"""`toolcell trace`: draws a trace as a waterfall chart."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from toolcell import RpcError
from toolcell.v1 import audit_pb2, traces_pb2, traces_pb2_grpc
from toolcell.v1.audit_pb2_grpc import AuditStub
from toolcell_cli import usage, waterfall
from toolcell_cli.connection import connect
from toolcell_cli.output import json_option, local_time, plain, print_json, print_table

_COLOURS = {"agent": "blue", "model": "magenta", "tool": "cyan", "connection": "yellow"}
_CALLS_WITH_PHASES = 4


@click.command()
@click.argument("trace_id", required=False)
@click.option("--list", "listing", is_flag=True, help="List recent traces instead.")
@click.option("--errors", is_flag=True, help="Show only traces in which something failed.")
@click.option("--caller", default="", help="Show only this caller's spans.")
@click.option(
    "--phases",
    is_flag=True,
    help="Show the phases of each call, even in a trace with more than 4 calls.",
)
@json_option
def command(
    trace_id: str | None, listing: bool, errors: bool, caller: str, phases: bool, as_json: bool
) -> None:
    """Show the latest trace, or TRACE_ID, as a waterfall chart. A call's id works too."""
    if trace_id and (listing or errors):
        raise click.UsageError("--list and --errors choose traces, so they take no TRACE_ID.")
    with connect(operator=True, sandboxes=False) as client:
        traces = client.service(traces_pb2_grpc.TracesStub)
        if trace_id:
            with suppress(RpcError):  # It is no call's id, or the user has no right to the ledger.
                call = audit_pb2.GetRecordRequest(call_id=trace_id)
                trace_id = client.service(AuditStub).GetRecord(call).record.intent.trace_id
        else:
            request = traces_pb2.ListTracesRequest(
                page_size=30 if listing else 1, caller=caller, errors_only=errors
            )
            recent = traces.ListTraces(request).traces
            if listing:
                _list(recent, as_json)
                return
            if not recent:
                raise click.ClickException(
                    "No trace matches."
                    if errors or caller
                    else "There are no traces yet. `toolcell call` and `toolcell ask` make them."
                )
            trace_id = recent[0].trace_id
        found = traces.GetTrace(traces_pb2.GetTraceRequest(trace_id=trace_id, caller=caller))
    steps = waterfall.lay_out(found.spans)
    if as_json:
        spans = [_fields(step.span) | {"depth": step.depth} for step in steps]
        print_json({"trace_id": spans[0]["trace_id"], "spans": spans, "truncated": found.truncated})
    else:
        draw(steps, phases=phases, truncated=found.truncated)


def draw(steps: Sequence[waterfall.Step], *, phases: bool, truncated: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else 110, highlight=False)
    start, length = waterfall.extent([step.span for step in steps])
    callers = sorted({step.span.caller for step in steps})
    facts = f"  {local_time(start)}  {waterfall.duration(length)}  {_line(', '.join(callers))}"
    console.print(Text.assemble((f"Trace {steps[0].span.trace_id}", "bold"), (facts, "dim")), "\n")

    footnotes = []
    if not phases and sum(step.kind == "call" for step in steps) > _CALLS_WITH_PHASES:
        steps = [step for step in steps if step.kind != "phase"]
        footnotes.append("--phases shows where each call's time went.")
    labels = [Text("  " * step.depth + _line(step.label)) for step in steps]
    notes = [
        Text(_line(f"[{step.span.caller}] " * (len(callers) > 1 and not step.depth) + step.note))
        for step in steps
    ]
    label_width = min(max(label.cell_len for label in labels), console.width * 2 // 5)
    note_width = min(max(note.cell_len for note in notes), console.width // 4)
    bar_width = max(8, console.width - label_width - note_width - 16)
    for step, label, note in zip(steps, labels, notes, strict=True):
        label.truncate(label_width, overflow="ellipsis", pad=True)
        note.truncate(note_width, overflow="ellipsis")
        colour = "red" if step.span.error else _COLOURS.get(step.kind, "green")
        label.stylize("dim" if step.kind == "phase" else "")
        note.stylize("red" if step.span.error else "dim")
        # The mark is in the first column, where a reporter's text cannot imitate it.
        mark = ("* " if step.span.reporter else "  ", "dim")
        bar = (_bar(step, bar_width), colour)
        line = Text.assemble(mark, label, f" {step.duration:>9}  ", bar, "  ", note)
        line.rstrip()
        console.print(line, soft_wrap=True)

    if reporters := sorted({step.span.reporter for step in steps} - {""}):
        names = _line(", ".join(reporters))
        footnotes.insert(0, f"* Reported by {names}. The runtime measured the rest.")
    if truncated:
        footnotes.append("The trace is longer: only its first spans are shown.")
    if footnotes:
        console.print(Text("\n" + "\n".join(footnotes), "dim"))


def _bar(step: waterfall.Step, width: int) -> str:
    begin = min(int(step.offset * width), width - 1)
    whole, eighths = divmod(max(1, round(step.width * width * 8)), 8)
    return (" " * begin + "█" * whole + " ▏▎▍▌▋▊▉"[eighths])[:width].ljust(width)


def _list(recent: Sequence[traces_pb2.TraceSummary], as_json: bool) -> None:
    if as_json:
        print_json([_fields(summary) for summary in recent])
        return
    print_table(
        ["Trace", "Started", "Took", "Caller", "Failed", "What"],
        [
            (
                summary.trace_id,
                local_time(summary.start_unix_nano),
                waterfall.duration(summary.end_unix_nano - summary.start_unix_nano),
                usage.label(summary, "caller"),
                "yes" if summary.error else "",
                summary.name,
            )
            for summary in recent
        ],
    )


def _fields(message: traces_pb2.Span | traces_pb2.TraceSummary) -> dict[str, object]:
    """Unlike ProtoJSON, this keeps times as numbers."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    if "attributes" in fields:
        fields["attributes"] = dict(sorted(fields["attributes"].items()))
    return fields


def _line(text: str) -> str:
    return " ".join(plain(text).splitlines()).replace("\t", " ")
