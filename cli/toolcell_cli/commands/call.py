"""`toolcell call`: calls one tool, and streams its output."""

import codecs
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import options, output

if TYPE_CHECKING:
    from toolcell import Call


@click.command()
@click.argument("tool")
@click.argument("arguments", default="{}")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    help="Lower the tool's time limit to this many seconds.",
)
@click.option(
    "--request-id", help="An id that makes the call safe to repeat: it runs at most once."
)
@click.option("--end-user", help="The end user that the call is for.")
@click.option(
    "--file",
    "files",
    multiple=True,
    type=options.EXISTING_PATH,
    help="Put this file or folder in the tool's work folder. Can be repeated.",
)
@click.option(
    "--save",
    type=options.FOLDER,
    help="Save the files that the tool makes in this folder. Existing files are kept.",
)
@click.option("--workspace", metavar="ID", help="Run it in this workspace instead.")
@output.json_option
def command(
    tool: str,
    arguments: str,
    timeout: float | None,
    request_id: str | None,
    end_user: str | None,
    files: tuple[Path, ...],
    save: Path | None,
    workspace: str | None,
    as_json: bool,
) -> None:
    """Call TOOL once, in a fresh container.

    ARGUMENTS is a JSON object, @FILE to read it from a file, or - for stdin. The tool's output is
    shown as it is written, and then its result. The exit status is 0 only if the outcome is OK.

    \b
    Example:
      toolcell call run_python '{"code": "print(6*7)"}'
    """
    from toolcell import Call, FileChunk, Output
    from toolcell.saving import FileSaver
    from toolcell_cli.connection import connect

    text, given = _read_arguments(arguments), options.local_files(files, "--file")
    if workspace == "":
        raise click.BadParameter("The id is empty.", param_hint="--workspace")
    for path in (*given.links, *given.empty_folders):
        click.echo(output.plain(f"{path} is left out: a call carries only files."), err=True)
    streams = {name: _OutputStream(name, as_json) for name in ("stdout", "stderr")}
    with connect(end_user=end_user) as client, FileSaver(save) as saver:
        events = client.stream(
            tool,
            text,
            files=given.files,
            timeout=timeout,
            request_id=request_id,
            workspace=workspace,
        )
        for event in events:
            if isinstance(event, Output):
                streams[event.stream].write(event.data)
            elif isinstance(event, FileChunk):
                saver.write(event.path, event.data, event.executable)
            elif isinstance(event, Call):
                call = event
        captured = {name: stream.close() for name, stream in streams.items()}
        if as_json:
            output.print_json(_as_json(call) | captured | {"files": saver.saved_paths})
        else:
            _print_outcome(call, saver.saved_paths)
    sys.exit(call.outcome != "OK")


def _read_arguments(arguments: str) -> str:
    try:
        if arguments == "-":
            return sys.stdin.buffer.read().decode("utf-8-sig")
        if arguments.startswith("@"):
            return Path(arguments[1:]).read_text(encoding="utf-8-sig")
        return arguments.encode().decode()
    except OSError as error:
        raise click.ClickException(f"Cannot read {arguments[1:]}: {error.strerror}.") from None
    except UnicodeError:
        raise click.ClickException(
            "The arguments are not UTF-8 text. Save them as UTF-8."
        ) from None


class _OutputStream:
    """Forwards stdout or stderr: exact to a pipe, escaped to a terminal, or captured for JSON."""

    def __init__(self, name: str, capture: bool) -> None:
        self._target = getattr(sys, name)
        self._captured = bytearray() if capture else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes, final: bool = False) -> None:
        if self._captured is not None:
            self._captured += data
        elif self._target.isatty():
            self._target.write(output.plain(self._decoder.decode(data, final)))
        else:
            self._target.buffer.write(data)
        self._target.flush()

    def close(self) -> str:
        self.write(b"", final=True)
        return (self._captured or b"").decode(errors="backslashreplace")


def _print_outcome(call: "Call", saved_paths: dict[str, str | None]) -> None:
    # run_python and run_shell return only their exit code, which is not worth printing when 0.
    if call.result is not None and call.result != {"exit_code": 0}:
        output.print_json(call.result)
    output.print_saved(saved_paths)
    links = [f"Link {path} -> {target}: not saved" for path, target in call.links.items()]
    for line in (*links, *(f"Removed {path}" for path in call.removed_paths), *call.notes):
        click.echo(output.plain(line), err=True)
    if call.outcome == "PENDING_APPROVAL":
        remedy = "\n".join(
            f"To run it: toolcell approvals approve {id_}" for id_ in call.waiting_for
        )
        click.echo(output.plain(f"{call.outcome}: {call.error}\n{remedy}"), err=True)
    elif call.error:
        click.echo(output.plain(f"{call.outcome}: {call.error}"), err=True)


def _as_json(call: "Call") -> dict[str, Any]:
    to_dict = functools.partial(output.message_to_dict, defaults=True)
    names = "call_id tool outcome result error limit exit_code trace_id sandbox_id attempts"
    names += " fallback_for links removed_paths notes state_reset waiting_for"
    return {name: getattr(call, name) for name in names.split()} | {
        "violations": [to_dict(each) for each in call.violations],
        "connections": [to_dict(each) for each in call.connections],
        "usage": to_dict(call.usage) | {"peak_memory_bytes": call.usage.peak_memory_bytes},
    }
