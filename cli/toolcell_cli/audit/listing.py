"""Reads pages of the ledger up to a command's --limit."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from toolcell.paging import pages
from toolcell.v1 import audit_pb2 as api

MORE = "There are more. Raise --limit to see them."

_Command = TypeVar("_Command", bound=Callable[..., Any])


def limit_option(default: int = 20, what: str = "to list") -> Callable[[_Command], _Command]:
    return click.option(
        "--limit",
        "-n",
        type=click.IntRange(1, 100_000),
        default=default,
        help=f"The most {what}. Default: {default}.",
    )


def pages_up_to(
    method: Callable[[Any], Any], request: Any, field: str, limit: int
) -> Iterator[Any]:
    request.page_size = limit
    for page in pages(method, request):
        yield page
        limit -= len(getattr(page, field))
        if page.next_page_token and limit <= 0:
            click.echo(MORE, err=True)
            break
        request.page_size = limit


def fetch_records(audit: Any, wanted: api.RecordFilter, limit: int) -> list[api.Record]:
    found = pages_up_to(audit.ListRecords, api.ListRecordsRequest(filter=wanted), "records", limit)
    return [record for page in found for record in page.records]
