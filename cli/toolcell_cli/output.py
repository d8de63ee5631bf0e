"""Prints to the terminal. Control characters in users' and tools' text are always escaped."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

import click

# Control characters other than tab and line ends, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_MAX_WRAPPED_ROWS = 1000

json_option = click.option("--json", "as_json", is_flag=True, help="Print the output as JSON.")


def plain(text: str | bytes) -> str:
    """Escapes every character that a terminal would treat as a command."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Also escapes line ends, so that a caller's text cannot imitate another row or field."""
    return plain(text).replace("\r", "\\r").replace("\n", "\\n")


class CommandError(click.ClickException):
    """Ends a command with exit status 1 and a message, which may quote untrusted text."""

    def __init__(self, message: str) -> None:
        super().__init__(plain(message))


def utc_time(unix_nano: int) -> str:
    return f"{datetime.fromtimestamp(unix_nano // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"


def local_time(unix_nano: int) -> str:
    return f"{datetime.fromtimestamp(unix_nano / 1e9):%Y-%m-%d %H:%M:%S}"


def message_to_dict(message: Any, *, defaults: bool = False) -> dict[str, Any]:
    """A protobuf message as JSON values. With `defaults`, fields that hold zero are included."""
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=defaults
    )


def print_json(value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    click.echo(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def print_saved(saved_paths: Mapping[str, str | None]) -> None:
    for path, place in saved_paths.items():
        note = f"saved as {place}" if place else "not saved (use --save FOLDER)"
        click.echo(plain(f"File {path}: {note}"), err=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[one_line(str(cell)).expandtabs() for cell in row] for row in rows]
    # Piped output is not wrapped, so that scripts get whole ids. Wrapping many rows takes seconds.
    if not sys.stdout.isatty() or len(cells) > _MAX_WRAPPED_ROWS:
        lines = [headers, *cells]
        widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
        for line in lines:
            padded = (c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=False))
            click.echo("  ".join(padded))
        return
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_rows(headers: Sequence[str], rows: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        print_table(headers, ([*row.values()] for row in rows))


@contextmanager
def progress(label: str) -> Iterator[Callable[[str], None]]:
    """Show a long step on stderr: a spinner on a terminal, else a line for each update."""
    if not sys.stderr.isatty():
        yield lambda step: click.echo(plain(step), err=True)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(label)) as status:
        yield lambda step: status.update(Text(f"{label}: {plain(step)}"))
