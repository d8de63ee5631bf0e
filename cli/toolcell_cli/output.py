"""Writes to the terminal. Text from users and tools is shown, never obeyed."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

# Controls but tab and newline (CRLF too), the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(text: str | bytes) -> str:
    """The text with every character that a terminal would act on spelt out."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def print_json(value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    click.echo(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    # A pipe has no width to fit, and its reader wants ids whole.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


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
