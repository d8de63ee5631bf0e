import codecs
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import output

if TYPE_CHECKING:
    from toolcell import Call


@click.command()
@click.argument("tool")
@click.argument("arguments", default="{}")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    help="The tool's running time, in seconds.",
)
@click.option("--request-id", help="Makes the call safe to repeat.")
@click.option("--end-user", help="The end user that the call is for.")
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Put this file in the tool's work folder. Can be repeated.",
)
@click.option(
    "--save",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save the files that the tool makes in this folder. None is overwritten.",
)
@output.json_option
def command(
    tool: str,
    arguments: str,
    timeout: float | None,
    request_id: str | None,
    end_user: str | None,
    files: tuple[Path, ...],
    save: Path | None,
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
    from toolcell_cli.connection import connect
    from toolcell_cli.saving import Saver

    text, sources = _read(arguments), {file.name: file for file in files}
    if len(sources) < len(files):
        raise click.BadParameter("Two of the files have the same name.", param_hint="--file")
    streams = {name: _Stream(name, as_json) for name in ("stdout", "stderr")}
    with connect(end_user=end_user) as client, Saver(save) as saver:
        events = client.stream(tool, text, files=sources, timeout=timeout, request_id=request_id)
        for event in events:
            if isinstance(event, Output):
                streams[event.stream].write(event.data)
            elif isinstance(event, FileChunk):
                saver.write(event.path, event.data)
            elif isinstance(event, Call):
                call = event
        kept = {name: stream.close() for name, stream in streams.items()}
        if as_json:
            output.print_json(_as_json(call) | kept | {"files": saver.places})
        else:
            _summarise(call, saver.places)
    sys.exit(call.outcome != "OK")


def _read(arguments: str) -> str:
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


class _Stream:
    """A pipe gets the tool's exact bytes, and a terminal gets them as harmless text."""

    def __init__(self, name: str, keep: bool) -> None:
        self._target = getattr(sys, name)
        self._kept = bytearray() if keep else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes, final: bool = False) -> None:
        if self._kept is not None:
            self._kept += data
        elif self._target.isatty():
            self._target.write(output.plain(self._decoder.decode(data, final)))
        else:
            self._target.buffer.write(data)
        self._target.flush()

    def close(self) -> str:
        self.write(b"", final=True)
        return (self._kept or b"").decode(errors="backslashreplace")


def _summarise(call: "Call", places: dict[str, str | None]) -> None:
    # All that run_python and run_shell return is the status that this command exits with.
    if call.result is not None and call.result != {"exit_code": 0}:
        output.print_json(call.result)
    for path, place in places.items():
        note = f"saved as {place}" if place else "not saved (use --save FOLDER)"
        click.echo(output.plain(f"File {path}: {note}"), err=True)
    if call.outcome == "PENDING_APPROVAL":
        remedy = f"To run it: toolcell approvals approve {call.call_id}"
        click.echo(output.plain(f"{call.outcome}: {call.error}\n{remedy}"), err=True)
    elif call.error:
        click.echo(output.plain(f"{call.outcome}: {call.error}"), err=True)


def _as_json(call: "Call") -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    def plain(message: Any) -> dict[str, Any]:
        return MessageToDict(
            message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    names = "call_id tool outcome result error limit exit_code trace_id sandbox_id attempts"
    return {name: getattr(call, name) for name in [*names.split(), "fallback_for"]} | {
        "violations": [plain(each) for each in call.violations],
        "connections": [plain(each) for each in call.connections],
        "usage": plain(call.usage) | {"peak_memory_bytes": call.usage.peak_memory_bytes},
    }
