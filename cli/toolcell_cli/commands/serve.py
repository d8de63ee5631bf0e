"""`toolcell serve`: runs the runtime."""

import gc
import sys
from pathlib import Path

import click

from toolcell import configuration, home
from toolcell_cli import output


@click.command()
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="The format of the log. Default: text on a terminal, else JSON.",
)
@click.option("--private", type=click.Path(path_type=Path), hidden=True)
@click.option("--no-sandboxes", is_flag=True, hidden=True)
@click.option("--list-only", is_flag=True, hidden=True)
def command(
    log_format: str | None, private: Path | None, no_sandboxes: bool, list_only: bool
) -> None:
    """Start the runtime, and serve calls until it is stopped.

    It listens on a socket in the state folder that only you can open, and reloads toolcell.toml
    and the tools when they change. SIGTERM lets running calls finish; Ctrl-C cancels them.
    """
    gc.disable()  # What these imports make is kept, so collections would only slow the start.
    import uvloop

    from toolcell_runtime.app.binding import operators_configuration
    from toolcell_runtime.app.parts import Settings
    from toolcell_runtime.app.serving import serve

    gc.freeze()
    gc.enable()

    text_logs = log_format == "text" if log_format else sys.stderr.isatty() or bool(private)
    settings = Settings(
        home=home(),
        config_path=operators_configuration(home()) if no_sandboxes else configuration.find(),
        progress=output.progress,
        announce=lambda line: click.echo(output.plain(line)),
        json_logs=not text_logs,
        private_socket=private,
        sandboxes=not (no_sandboxes or list_only),
        lists_tools=list_only,
    )
    uvloop.run(serve(settings))
