"""`toolcell workspace`: opens, lists and closes workspaces, and moves their files."""

import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell_cli import options, output

if TYPE_CHECKING:
    from toolcell import Client, Workspace
    from toolcell.saving import FileSaver

_end_user = click.option("--end-user", help="The end user that the workspace is for.")
_workspace_id = click.argument("workspace_id", metavar="ID")


@click.group()
def command() -> None:
    """Keep a sandbox for many calls, and move files in and out of it.

    \b
    Example:
      ID=$(toolcell workspace open)
      toolcell workspace put $ID sales.csv
      toolcell call run_shell '{"command": "sort sales.csv > sorted.csv"}' --workspace $ID
      toolcell workspace get $ID sorted.csv
      toolcell workspace close $ID
    """


@command.command("open")
@click.argument("tool", default="run_python")
@_end_user
def open_workspace(tool: str, end_user: str | None) -> None:
    """Open a workspace with the image, limits and grant of TOOL, and print its id."""
    with _connect(end_user) as client:
        click.echo(client.open_workspace(tool))


@command.command("list")
@click.option("--all", "everyones", is_flag=True, help="As an operator, list every caller's.")
@_end_user
@output.json_option
def list_workspaces(everyones: bool, end_user: str | None, as_json: bool) -> None:
    """List your workspaces."""
    with _connect(end_user, everyones) as client:
        found = client.list_workspaces(all=everyones)
    if as_json:
        output.print_json([output.message_to_dict(each, defaults=True) for each in found])
        return
    rows = [
        (
            w.workspace_id,
            w.tool,
            w.caller,
            w.end_user,
            output.local_time(w.last_use_unix_nano),
            w.calls,
            output.local_time(w.saved_until_unix_nano) if w.saved_until_unix_nano else "",
        )
        for w in found
    ]
    heads = "ID", "TOOL", "CALLER", "END USER", "LAST USED", "CALLS", "SAVED UNTIL"
    output.print_table(heads, rows)


@command.command()
@_workspace_id
@click.argument("sources", nargs=-1, required=True, type=options.EXISTING_PATH)
@click.option("--to", default=".", help="The workspace's folder to put them in.")
@_end_user
def put(workspace_id: str, sources: tuple[Path, ...], to: str, end_user: str | None) -> None:
    """Copy files and folders into a workspace. Links inside a folder are copied as links."""
    found = options.local_files(sources, "SOURCES", to)
    with _attached(workspace_id, end_user) as workspace:
        workspace.put_many(found.files, links=found.links, folders=found.empty_folders)


@command.command()
@_workspace_id
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--save",
    type=options.FOLDER,
    default=".",
    help="The folder to save them in. Existing files are kept.",
)
@_end_user
def get(workspace_id: str, paths: tuple[str, ...], save: Path, end_user: str | None) -> None:
    """Copy files and folders out of a workspace. Links inside a folder are reported, not made."""
    from toolcell.saving import FileSaver

    with _attached(workspace_id, end_user) as workspace:
        for path in map(posixpath.normpath, paths):
            parent, name = ("", ".") if path.endswith("..") else posixpath.split(path)
            with FileSaver(save) as saver:
                _save(workspace, parent if name != "." else path, name, saver)
            for place in saver.saved_paths.values():
                click.echo(output.plain(f"Saved {place}"), err=True)


@command.command()
@_workspace_id
@click.argument("folder", default=".")
@_end_user
@output.json_option
def files(workspace_id: str, folder: str, end_user: str | None, as_json: bool) -> None:
    """List the files in a workspace."""
    with _attached(workspace_id, end_user) as workspace:
        entries = workspace.list(folder)
    if as_json:
        output.print_json([vars(each) for each in entries])
        return
    rows = [
        (each.kind, f"{each.mode:o}", each.size, each.path + (each.target and f" -> {each.target}"))
        for each in entries
    ]
    output.print_table(("KIND", "MODE", "BYTES", "PATH"), rows)


@command.command()
@_workspace_id
@click.argument("paths", nargs=-1, required=True)
@click.option("--recursive", "-r", is_flag=True, help="Remove folders with all that they hold.")
@_end_user
def remove(
    workspace_id: str, paths: tuple[str, ...], recursive: bool, end_user: str | None
) -> None:
    """Remove files from a workspace."""
    with _attached(workspace_id, end_user) as workspace:
        for path in paths:
            workspace.remove(path, recursive=recursive)


@command.command()
@click.argument("workspace_ids", metavar="ID...", nargs=-1, required=True)
@click.option("--operator", is_flag=True, help="Close them as the operator, whoever owns them.")
@_end_user
def close(workspace_ids: tuple[str, ...], operator: bool, end_user: str | None) -> None:
    """Destroy workspaces, with their files and processes."""
    with _connect(end_user, operator) as client:
        known = {each.workspace_id for each in client.list_workspaces(all=operator)}
        if unknown := [each for each in workspace_ids if each not in known]:
            hint = "" if operator else " To close another caller's, add --operator."
            raise output.CommandError(f"You have no workspace {unknown[0]}.{hint}")
        for each in workspace_ids:
            client.close_workspace(each)


def _connect(end_user: str | None, operator: bool = False) -> AbstractContextManager["Client"]:
    from toolcell_cli.connection import connect, is_serving

    if not is_serving():
        raise output.CommandError("Workspaces need a runtime that stays up. Run `toolcell serve`.")
    return connect(operator=operator, end_user=end_user)


@contextmanager
def _attached(workspace_id: str, end_user: str | None) -> Iterator["Workspace"]:
    from toolcell import WorkspaceError

    with _connect(end_user) as client:
        try:
            yield client.workspace(id=workspace_id)
        except (OSError, WorkspaceError) as error:
            raise output.CommandError(str(error)) from None


def _save(workspace: "Workspace", folder: str, name: str, saver: "FileSaver") -> None:
    """Saves the file or folder `name`, which is in the workspace's `folder`."""
    from toolcell import Call, FileChunk
    from toolcell.workspace_files import batches, checked

    sizes = {}
    try:
        for entry in workspace.list(posixpath.join(folder, name)):
            path = posixpath.normpath(posixpath.join(name, entry.path))
            if entry.kind == "file":
                sizes[path] = entry.size
            elif entry.kind == "link":
                click.echo(output.plain(f"Link {path} -> {entry.target}: not saved"), err=True)
    except NotADirectoryError:
        sizes[name] = 0
    for batch in batches(sizes):
        for event in workspace.stream("workspace_get", {"folder": folder, "paths": batch}):
            if isinstance(event, FileChunk):
                saver.write(event.path, event.data, event.executable)
            elif isinstance(event, Call):
                for note in checked(event).notes:
                    click.echo(output.plain(note), err=True)
