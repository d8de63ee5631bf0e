"""`toolcell add mcp`: imports the tools of MCP servers."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import options, output
from toolcell_cli.add.flow import add_options

if TYPE_CHECKING:
    from toolcell_cli.add.mcp_servers.source import Source

_LOCAL_OPTIONS = {"COMMAND", "--pip", "--npm", "--apt", "--image", "--env", "--secret", "--host"}


@click.command()
@click.argument("name", required=False)
@click.argument("command", nargs=-1)
@click.option("--pip", metavar="SPEC", multiple=True, help="A package to install from PyPI.")
@click.option("--npm", metavar="SPEC", multiple=True, help="A package to install from npm.")
@click.option("--apt", metavar="PACKAGE", multiple=True, help="A Debian package to install.")
@click.option("--image", metavar="IMAGE", help="An image that holds the server.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="A variable for the server.")
@click.option(
    "--secret",
    metavar="NAME",
    multiple=True,
    help="A variable of this shell that the server needs. It is copied to a secret file.",
)
@click.option("--host", metavar="HOST:PORT", multiple=True, help="A host that it may connect to.")
@click.option(
    "--network", metavar="RANGE", multiple=True, help="A private range that its hosts are in."
)
@click.option("--url", metavar="URL", help="The Streamable HTTP address of a remote server.")
@click.option(
    "--header",
    metavar="'NAME: VALUE'",
    multiple=True,
    help="A header for --url, which stays outside the sandbox. ${NAME} stands for a variable.",
)
@click.option(
    "--from",
    "file",
    type=options.FILE,
    help="A desktop client's mcpServers file. Imports all its servers, or only NAME.",
)
@click.option("--fresh", is_flag=True, help="Keep no state: give every call a new server.")
@add_options
def command(
    name: str | None, file: Path | None, parent: Path | None, yes: bool, **given: Any
) -> None:
    """Import the tools of an MCP server, as NAME_TOOL.

    Put the server's COMMAND after --. It runs in a sandbox, with no network unless you grant hosts.
    With only NAME, an imported server is asked for its tools again, and any change is shown.
    """
    from toolcell_cli.add.mcp_servers.importer import import_server

    used = {"COMMAND" if key == "command" else f"--{key}" for key, value in given.items() if value}
    if file:
        _refuse(used - {"--fresh", "--apt", "--host", "--network"}, "--from")
        _import_file(file, name, given, parent, yes)
    elif name:
        import_server(_source(name, given, used), parent, yes)
    else:
        raise click.UsageError("Give the server a NAME, or use --from.")


def _source(name: str, given: dict[str, Any], used: set[str]) -> "Source":
    from toolcell_cli.add.mcp_servers import source

    if "--url" in used:
        _refuse(used & _LOCAL_OPTIONS, "--url")
    elif "--header" in used:
        raise click.UsageError("--header needs --url.")
    elif used and not used & {"COMMAND", "--image"}:
        raise click.UsageError("Give the server's command after --.")
    environment = dict(map(source.parse_variable, (*given["env"], *given["secret"])))
    described = source.Source(
        name,
        command=given["command"],
        pip=given["pip"],
        npm=given["npm"],
        image=given["image"] or "",
        environment=environment,
        secret_variables=tuple(each.partition("=")[0] for each in given["secret"]),
        url=given["url"] or "",
        headers=dict(source.parse_header(source.expand(each, {})) for each in given["header"]),
    )
    return _with_shared_options(source.without_launcher(described), given)


def _with_shared_options(source: "Source", given: dict[str, Any]) -> "Source":
    if source.image and (source.pip or source.npm or given["apt"]):
        raise output.CommandError("Packages cannot be added to an image. Build one that has them.")
    return replace(
        source,
        apt=given["apt"],
        hosts=given["host"],
        networks=given["network"],
        fresh=given["fresh"],
    )


def _import_file(
    file: Path, only: str | None, given: dict[str, Any], parent: Path | None, yes: bool
) -> None:
    """A server that cannot be imported does not stop the rest."""
    from toolcell_cli.add.mcp_servers.desktop_file import read_servers
    from toolcell_cli.add.mcp_servers.importer import import_server
    from toolcell_runtime.core.errors import SetupError

    servers = read_servers(file)
    if only and only not in servers:
        raise output.CommandError(f"{file} has no server {only}. It has: {', '.join(servers)}.")
    if not only and (given["host"] or given["network"]):
        raise click.UsageError("Name the one server in the file that may reach these hosts.")
    failed = []
    for name in [only] if only else servers:
        source = servers[name]
        click.secho(f"{name}:", bold=True)
        try:
            if isinstance(source, SetupError):
                raise source
            if source:
                import_server(_with_shared_options(source, given), parent, yes)
            else:
                click.echo("Skipped, since it is disabled.")
        except (SetupError, output.CommandError, click.Abort) as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                raise
            failed.append(name)
            click.echo(output.plain(f"{name} was not imported. {error}"), err=True)
    if failed:
        raise output.CommandError(f"These servers were not imported: {', '.join(failed)}.")


def _refuse(unusable: set[str], option: str) -> None:
    if unusable:
        raise click.UsageError(f"{option} cannot be combined with {', '.join(sorted(unusable))}.")
