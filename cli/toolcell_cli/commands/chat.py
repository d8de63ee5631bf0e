"""`toolcell chat`: holds a conversation with a model in the terminal."""

import contextlib
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from toolcell import ConfigError
from toolcell_cli.agent_session import agent_options, open_session, print_stop_reason
from toolcell_cli.output import plain


@click.command()
@agent_options
def command(conversation: str | None, files: tuple[Path, ...], **options: Any) -> None:
    """Chat with a model that can call your tools.

    The conversation is stored, with its files. /file PATH sends a file or folder with your next
    message. Ctrl-C interrupts an answer, /resume continues it, and /exit or Ctrl-D quits.
    """
    from toolcell_orchestrator import ConversationError, ModelError

    with open_session(**options) as session:
        history = session.agent.conversation(conversation or secrets.token_hex(6))
        again = f"toolcell chat --conversation {shlex.quote(history.id)}"
        click.echo(f"{session.agent.settings.model}. To come back later: {plain(again)}", err=True)
        unsent = list(files)
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line and line.split()[0] == "/file":
                unsent += _named_file(line.removeprefix("/file").strip())
                continue
            prompt = None if line == "/resume" else line
            if not line or not (prompt or history.messages):
                continue
            sent, unsent = (unsent, []) if prompt else ([], unsent)
            try:
                result = session.answer(prompt, history, sent)
            except KeyboardInterrupt:
                click.echo("Stopped.", err=True)
            except (ConfigError, ConversationError) as error:
                if not sent:
                    raise
                click.echo(f"Error: {plain(str(error))}", err=True)
            except ModelError as error:
                click.echo(f"Error: {plain(str(error))}\n/resume tries again.", err=True)
            else:
                if not result.completed:
                    print_stop_reason(result, "/resume. Any other message withdraws the call.")


def _named_file(text: str) -> list[Path]:
    """The path as it was typed or, as when a file is dropped on a terminal, in a shell's quotes."""
    spellings = [text]
    with contextlib.suppress(ValueError):
        spellings.append(" ".join(shlex.split(text)))
    for path in map(os.path.expanduser, spellings):
        if os.path.exists(path):
            click.echo(plain(f"{path} will be sent with your next message."), err=True)
            return [Path(path)]
    click.echo(plain(f"There is no file {text!r}. Type /file PATH."), err=True)
    return []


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
