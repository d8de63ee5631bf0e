"""How use and quotas are written, on the command line and in the console."""

from toolcell.v1.quotas_pb2 import QuotaRow, QuotaUse, UsageRow
from toolcell.v1.traces_pb2 import TraceSummary

GROUPS = ("day", "caller", "end_user", "tool")
QUOTAS = {
    "concurrent_calls": "Calls now",
    "cpu_seconds_per_day": "CPU seconds today",
    "workspaces": "Workspaces",
    "stored_mib": "Stored MiB",
}


def amount(value: float) -> str:
    """With decimals only where they matter: 1,250 or 12 or 0.25."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):g}"


def used_of_limit(use: QuotaUse) -> str:
    return amount(use.used) + (f" of {amount(use.limit)}" if use.HasField("limit") else "")


def label(row: UsageRow | QuotaRow | TraceSummary, field: str) -> str:
    """A field's text. A caller who signed in is shown with their readable name."""
    text: str = getattr(row, field)
    is_caller = field in ("caller", "name")
    return f"{row.signed_in_as} ({text})" if is_caller and row.signed_in_as else text
