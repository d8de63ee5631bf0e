"""`toolcell usage`: shows who has used what, and how near they are to their quotas."""

from datetime import UTC, datetime, timedelta

import click

from toolcell.v1 import quotas_pb2 as api
from toolcell.v1.quotas_pb2_grpc import QuotasStub
from toolcell_cli import output
from toolcell_cli.audit.filters import check_text, parse_time
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.usage import GROUPS, QUOTAS, amount, label, used_of_limit

_SUMS = ("calls", "failures", "cpu_seconds", "wall_seconds")
_MAX_ROWS = 100_000


def _parse_groups(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    if text is None:
        return []
    names = {name.strip().lower().replace("-", "_") for name in text.split(",")}
    if not names <= set(GROUPS):
        raise click.BadParameter("choose among day, caller, end-user and tool, with commas.")
    return [name for name in GROUPS if name in names]


def _parse_day(context: click.Context, option: click.Parameter, text: str | None) -> str:
    """A date is a UTC day as it stands. A time or an age gives the UTC day that it falls in."""
    if text is None:
        return ""
    if (days_ago := {"today": 0, "yesterday": 1}.get(text.strip().lower())) is not None:
        return str(datetime.now(UTC).date() - timedelta(days_ago))
    try:
        return str(datetime.strptime(text.strip(), "%Y-%m-%d").date())
    except ValueError:
        return str(datetime.fromtimestamp((parse_time(context, option, text) or 0) / 1e9, UTC))[:10]


@click.command()
@click.option(
    "--by",
    "group_by",
    callback=_parse_groups,
    metavar="LIST",
    help="What to give a row for, among day, caller, end-user and tool. Default: day,caller,tool.",
)
@click.option(
    "--since",
    "first_day",
    callback=_parse_day,
    metavar="DAY",
    help="The first UTC day, or an age (30d). Default: six days before the last.",
)
@click.option(
    "--until",
    "last_day",
    callback=_parse_day,
    metavar="DAY",
    help="The last UTC day, which is included. Default: today.",
)
@click.option("--caller", callback=check_text, metavar="NAME", help="Only this caller's use.")
@click.option("--end-user", callback=check_text, metavar="NAME", help="Only use for this person.")
@click.option("--tool", callback=check_text, metavar="NAME", help="Only use of this tool.")
@click.option("--quotas", is_flag=True, help="Show what is in use now, beside each quota.")
@output.json_option
def command(quotas: bool, as_json: bool, **wanted: str | list[str] | None) -> None:
    """Show calls and CPU time by day, caller, end user and tool, across all replicas.

    A token with only the right `call` sees its own use.
    """
    if quotas and any(wanted.values()):
        raise click.UsageError("--quotas shows everyone's present use, and takes only --json.")
    with operator_stub(QuotasStub) as stub:
        if quotas:
            present = stub.GetQuotas(api.GetQuotasRequest(max_rows=_MAX_ROWS))
            _print_quotas(present, as_json)
            truncated = present.truncated
        else:
            groups = list(wanted.pop("group_by") or ("day", "caller", "tool"))
            given = {name: str(value) for name, value in wanted.items() if value}
            used = stub.GetUsage(api.GetUsageRequest(group_by=groups, max_rows=_MAX_ROWS, **given))
            _print_usage(used, groups, as_json)
            truncated = used.truncated
    if truncated:
        raise output.CommandError(f"Only the first {_MAX_ROWS:,} rows are shown. Ask for fewer.")


def _print_usage(used: api.GetUsageResponse, groups: list[str], as_json: bool) -> None:
    columns = (*groups, *_SUMS)
    if as_json:
        keys = [*columns, *["signed_in_as"] * ("caller" in groups)]
        output.print_json([{name: getattr(row, name) for name in keys} for row in used.rows])
        return
    output.print_table(
        [name.replace("_", " ").upper() for name in columns],
        (
            [*(label(row, name) for name in groups), *(amount(getattr(row, n)) for n in _SUMS)]
            for row in used.rows
        ),
    )


def _print_quotas(present: api.GetQuotasResponse, as_json: bool) -> None:
    if as_json:
        output.print_json([output.message_to_dict(row, defaults=True) for row in present.rows])
        return
    output.print_table(
        ["SCOPE", "NAME", *map(str.upper, QUOTAS.values())],
        (
            [row.scope, label(row, "name"), *(used_of_limit(getattr(row, key)) for key in QUOTAS)]
            for row in present.rows
        ),
    )
