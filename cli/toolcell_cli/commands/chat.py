"""`toolcell chat`: holds a conversation with a model in the terminal."""

import contextlib
import secrets
import shlex
import sys
from typing import Any

import click

from toolcell_cli.agent_session import agent_options, open_session, print_stop_reason
from toolcell_cli.output import plain


@click.command()
@agent_options
def command(conversation: str | None, **options: Any) -> None:
    """Chat with a model that can call your tools.

    The conversation is stored. Ctrl-C interrupts an answer, /resume continues it, and /exit or
    Ctrl-D quits.
    """
    from toolcell_orchestrator import ModelError

    with open_session(**options) as session:
        history = session.agent.conversation(conversation or secrets.token_hex(6))
        again = f"toolcell chat --conversation {shlex.quote(history.id)}"
        click.echo(f"{session.agent.settings.model}. To come back later: {plain(again)}", err=True)
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            prompt = None if line == "/resume" else line
            if not line or not (prompt or history.messages):
                continue
            try:
                result = session.answer(prompt, history)
            except KeyboardInterrupt:
                click.echo("Stopped.", err=True)
            except ModelError as error:
                click.echo(f"Error: {plain(str(error))}\n/resume tries again.", err=True)
            else:
                if not result.completed:
                    print_stop_reason(result, "/resume. Any other message withdraws the call.")


def _read_line() -> str | None:
    if interactive := sys.stdin.isatty():
        # Importing it gives input() line editing and history. Not every Python has it.
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise click.ClickException("The text on stdin is not UTF-8.") from None
