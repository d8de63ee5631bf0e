"""`toolcell ask`: asks a model one question."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from toolcell_cli.agent_session import agent_options, open_session, print_stop_reason
from toolcell_cli.output import json_option, print_json

_PAUSED = 3


@click.command()
@click.argument("words", metavar="QUESTION", nargs=-1)
@agent_options
@json_option
def command(
    words: tuple[str, ...],
    conversation: str | None,
    files: tuple[Path, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Ask a model one question. The model can call your tools.

    If QUESTION is "-", it is read from stdin. With --conversation and no QUESTION, an interrupted
    run is resumed. Exits with 3 if a call waits for approval, and with 1 if there is no answer.
    """
    question = " ".join(words) if words else None
    if question == "-":
        try:
            question = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").strip()
        except UnicodeDecodeError:
            raise click.ClickException("The question on stdin is not UTF-8 text.") from None
    if question is None and conversation is None:
        raise click.UsageError("Give a question, or --conversation to go on with one.")

    with open_session(**options) as session:
        result = session.answer(question, conversation, files, quiet=as_json)
    if as_json:
        import msgspec

        usage = msgspec.structs.asdict(result.usage)
        fields = msgspec.to_builtins(replace(result, files={}))
        print_json(fields | {"usage": usage, "files": session.saved_paths})
    if not result.completed:
        stored = shlex.quote(result.conversation_id)
        print_stop_reason(
            result, f"the same options and no question: toolcell ask --conversation {stored}"
        )
        sys.exit(_PAUSED if result.pending else 1)
