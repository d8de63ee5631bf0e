"""The entry point. A command's module is imported only when it is used, to start fast."""

import atexit
import gc
import importlib
import os
import pkgutil
import sys
from pathlib import Path

import click

from toolcell_cli import commands, options
from toolcell_cli.output import plain

# gRPC's C core would otherwise write its own log lines to the user's terminal.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class _LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return sorted(module.name.replace("_", "-") for module in modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        command.name = cmd_name
        _keep_full_summary(command)
        return command


def _keep_full_summary(command: click.Command) -> None:
    """Stops click from truncating the one-line summaries in its list of commands."""
    command.short_help = command.get_short_help_str(limit=200)
    if isinstance(command, click.Group):
        for each in command.commands.values():
            _keep_full_summary(each)


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="toolcell")
@click.option(
    "--config",
    type=options.EXISTING_FILE,
    help="The toolcell.toml to use. Default: TOOLCELL_CONFIG, else the file in the current "
    "folder, else the one in the state folder.",
)
def toolcell(config: Path | None) -> None:
    """Run each LLM tool call in a fresh container, with proof of what ran."""
    if config:
        os.environ["TOOLCELL_CONFIG"] = str(config.absolute())


def main() -> None:
    atexit.register(gc.freeze)  # Or Python spends a tenth of a second collecting, just to exit.
    try:
        toolcell(prog_name="toolcell")
    except Exception as error:
        from toolcell import ConfigError, RpcError
        from toolcell.saving import SaveError
        from toolcell_runtime.core.errors import RequestError, SetupError

        if not isinstance(error, ConfigError | RequestError | RpcError | SaveError | SetupError):
            raise
        click.echo(f"Error: {plain(str(error))}", err=True)
        sys.exit(1)
