"""`toolcell stats`: each tool's rate, errors and latency over time."""

import shlex

import click

from toolcell.v1 import statistics_pb2 as api
from toolcell.v1.statistics_pb2_grpc import StatisticsStub
from toolcell_cli import figures
from toolcell_cli.audit.filters import check_text, period_options
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import (
    json_option,
    message_to_dict,
    one_line,
    print_json,
    print_table,
    utc_time,
)

_HEADERS = ("CALLS", "FAILED", "REFUSED", "P50", "P95", "P99", "MAX")
_LEVELS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 24
_BAR_WIDTH = 20


@click.command()
@click.argument("tool", required=False, callback=check_text)
@period_options
@json_option
def command(tool: str | None, since: int | None, until: int | None, as_json: bool) -> None:
    """Show each tool's calls, failures and latency, and which tool got slower.

    With TOOL, show that tool interval by interval. The period is the last 24 hours unless you give
    another.
    """
    request = api.GetToolStatisticsRequest(
        tool=tool or "", since_unix_nano=since or 0, until_unix_nano=until or 0
    )
    with operator_stub(StatisticsStub) as statistics:
        found = statistics.GetToolStatistics(request)
    if as_json:
        return print_json(message_to_dict(found, defaults=True))
    calls = figures.counted(found.overall.period.calls, "call")
    click.echo(
        f"{calls} from {utc_time(found.since_unix_nano)} to {utc_time(found.until_unix_nano)}"
    )
    for each in found.tools:
        if each.HasField("slowdown"):
            _print_slowdown(each, found)
        if outage := figures.outage(each, found.step_seconds):
            name = each.tool or figures.UNKNOWN_TOOLS
            click.secho(one_line(f"{name} {outage.describe(utc_time)}"), bold=True)
    if found.tools:
        click.echo()
        if tool:
            _print_intervals(found.tools[0], found)
        else:
            _print_tools(found)
    return None


def _print_slowdown(tool: api.ToolStatistics, found: api.GetToolStatisticsResponse) -> None:
    slowdown = tool.slowdown
    click.secho(one_line(f"{tool.tool} {figures.describe(slowdown, utc_time)}"), bold=True)
    changes = figures.changes(tool, found.configuration_changes)
    if change := figures.nearest_change(slowdown, changes):
        click.echo(one_line(f"  {utc_time(change.time_unix_nano)} {change.text}"))
    search = (
        f"  toolcell audit list --tool {shlex.quote(tool.tool)}"
        f" --since {utc_time(slowdown.during.start_unix_nano)}"
        f" --slower-than {slowdown.before.p95_seconds:.3g}s"
    )
    click.echo(one_line(search))


def _cells(totals: api.CallTotals) -> list[str]:
    times = totals.p50_seconds, totals.p95_seconds, totals.p99_seconds, totals.max_seconds
    return [*map(str, (totals.calls, totals.failed, totals.refused)), *map(figures.seconds, times)]


def _print_tools(found: api.GetToolStatisticsResponse) -> None:
    rows = [
        (each.tool or figures.UNKNOWN_TOOLS, *_cells(each.period), _trend(each, found))
        for each in found.tools
    ]
    print_table(("TOOL", *_HEADERS, "P95 OVER TIME"), rows)
    if found.omitted_tools:
        click.echo(f"{found.omitted_tools:,} less busy tools are left out. Name one to see it.")


def _trend(tool: api.ToolStatistics, found: api.GetToolStatisticsResponse) -> str:
    since, length = found.since_unix_nano, found.until_unix_nano - found.since_unix_nano
    width = min(_TREND_WIDTH, length // (found.step_seconds * 10**9))
    worst, top = [0.0] * width, figures.trend_top(tool)
    for each in tool.intervals:
        place = (each.start_unix_nano - since) * width // length
        worst[place] = max(worst[place], each.p95_seconds)
    return "".join(_LEVELS[round(value / top * 7)] if value else " " for value in worst)


def _print_intervals(tool: api.ToolStatistics, found: api.GetToolStatisticsResponse) -> None:
    longest = max(each.p95_seconds for each in tool.intervals) or 1
    rows = [
        (
            utc_time(each.start_unix_nano),
            *_cells(each),
            "█" * round(each.p95_seconds / longest * _BAR_WIDTH),
        )
        for each in tool.intervals
    ]
    print_table((f"{figures.length(found.step_seconds).upper()} FROM", *_HEADERS, "P95"), rows)
    if changes := figures.changes(tool, found.configuration_changes):
        click.echo()
        print_table(("CHANGED", "WHAT"), [(utc_time(at), text) for at, text in changes])
