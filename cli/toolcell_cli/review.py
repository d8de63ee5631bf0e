"""Prints untrusted text for a person to review before approving it.

Nothing is truncated or hidden. Each line, wrapped ones included, starts with a marker, so that the
text cannot be mistaken for Toolcell's own output.
"""

import base64
import json
import re
import shutil
import sys
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli.output import utc_time
from toolcell_runtime.core.invisible import BLANK

if TYPE_CHECKING:
    from toolcell.v1.approvals_pb2 import PendingCall

_BAR = "  | "
_GREEK_OR_CYRILLIC = re.compile("[\u0370-\u052f]")
_LATIN = re.compile("[A-Za-z]")


def visible(line: str) -> str:
    """Writes invisible characters, and Greek or Cyrillic letters in Latin words, as <U+XXXX>."""
    line = re.sub(r"\w+", _escape_lookalikes, BLANK.sub(lambda found: _code_point(found[0]), line))
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else _code_point(char) for char in line)


def _code_point(char: str) -> str:
    return f"<U+{ord(char):04X}>"


def _escape_lookalikes(word: re.Match[str]) -> str:
    if word[0].isascii() or not _LATIN.search(word[0]):
        return word[0]
    return _GREEK_OR_CYRILLIC.sub(lambda found: _code_point(found[0]), word[0])


def print_quoted(text: str) -> None:
    lines = [visible(line) for line in text.split("\n")]
    if sys.stdout.isatty():
        from rich.cells import chop_cells

        width = max(20, shutil.get_terminal_size().columns - len(_BAR) - 1)
        lines = ["\n  : ".join(chop_cells(line, width)) for line in lines]
    click.echo("\n".join(_BAR + line for line in lines))


def summary(call: "PendingCall") -> str:
    service = call.acting_workload or call.acting_service
    through = f" through {service}" if service else ""
    workload = f", the workload {call.workload}," if call.workload else ""
    return f"{call.tool}, called by {call.caller}{workload}{through} ({call.call_id})"


def print_pending(call: "PendingCall") -> None:
    click.secho(summary(call), bold=True)
    click.echo(f"Rule {call.rule}: {visible(call.reason)}")
    click.echo(f"Made {utc_time(call.create_unix_nano)}, expires {utc_time(call.expire_unix_nano)}")
    if call.workspace_id:
        click.echo("It runs in a workspace, with the files and state that earlier calls left.")
    if call.end_user:
        click.echo("End user:")
        print_quoted(call.end_user)
    for name, value in json.loads(call.arguments_json).items():
        if isinstance(value, str) and "\n" in value:
            click.echo(f"Argument {visible(name)}, as text:")
            print_quoted(value)
        else:
            click.echo(f"Argument {visible(name)}:")
            print_quoted(json.dumps(value, indent=2, ensure_ascii=False))
    for file in call.files:
        click.echo(f"File of {file.size:,} bytes with SHA-256 {file.sha256}, named:")
        print_quoted(file.path)
        if file.content:
            _print_content(file.content)
    if call.parent_call_id:
        click.echo(f"It was made by this script ({call.parent_call_id}), which then goes on:")
        print_quoted(call.script)


def _print_content(content: bytes) -> None:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        click.echo("It is not UTF-8 text. `toolcell approvals show --json` gives its bytes.")
    else:
        click.echo("It holds:")
        print_quoted(text)


def pending_json(call: "PendingCall") -> dict[str, Any]:
    names = ["call_id", "tool", "tool_version", "caller", "end_user", "acting_service", "rule"]
    names += ["reason", "trace_id", "conversation_id", "workspace_id", "parent_call_id", "script"]
    names += ["workload", "acting_workload"]
    return {name: getattr(call, name) for name in names} | {
        "created": utc_time(call.create_unix_nano),
        "expires": utc_time(call.expire_unix_nano),
        "arguments": json.loads(call.arguments_json),
        "sensitive": list(call.sensitive),
        "files": [
            {"path": file.path, "size": file.size, "sha256": file.sha256}
            | ({"base64": base64.b64encode(file.content).decode()} if file.content else {})
            for file in call.files
        ],
    }
