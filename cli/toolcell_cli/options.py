"""Option types and groups that several commands share."""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from toolcell_cli.output import plain

if TYPE_CHECKING:
    from toolcell.local_files import LocalFiles

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)

parent_option = click.option(
    "--in", "parent", type=FOLDER, help="Where to make the new folder. Default: tools/ here."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


def option_group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that adds all the options, in this order."""
    return lambda command: reduce(lambda result, add: add(result), reversed(options), command)


def secure_url(context: click.Context, option: click.Parameter, url: str | None) -> str | None:
    """A callback for an option that takes an https:// URL, or an http:// one on loopback."""
    if url is None:
        return None
    from toolcell_runtime.core.addresses import check_secure_url

    try:
        return check_secure_url(url)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def scope_option(help: str) -> Callable[[F], F]:
    def split(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
        scopes = " ".join(given).split()
        if not all(re.fullmatch(r"[!#-\[\]-~]+", scope) for scope in scopes):
            raise click.BadParameter("a scope is ASCII, with no quote or backslash.")
        return scopes

    return click.option("--scope", "scopes", multiple=True, callback=split, help=help)


def listen_options(listen_help: str) -> Callable[[F], F]:
    return option_group(
        click.option("--listen", metavar="HOST:PORT", help=listen_help),
        click.option(
            "--certificate",
            type=EXISTING_FILE,
            help="The TLS certificate, as a PEM file. Required unless HOST is loopback.",
        ),
        click.option("--key", type=EXISTING_FILE, help="The certificate's private key."),
    )


def local_files(paths: Iterable[Path], option: str, to: str = "") -> "LocalFiles":
    """The files and folders that an option names, by their paths in the work folder."""
    from toolcell.local_files import LocalFiles

    try:
        return LocalFiles.find(paths, to)
    except (OSError, ValueError) as error:
        raise click.BadParameter(plain(str(error)), param_hint=option) from None
