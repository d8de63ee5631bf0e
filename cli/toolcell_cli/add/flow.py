"""How an importer starts. This module is light, since `toolcell --help` imports it."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import options, output

if TYPE_CHECKING:
    from toolcell_cli.add.stage import Stage

add_options: Callable[[Any], Any] = options.option_group(
    options.parent_option,
    click.option("--yes", is_flag=True, help="Do not ask before granting or replacing anything."),
)


@contextmanager
def staged(name: str, parent: Path | None, kind: str) -> Iterator["Stage"]:
    """Gives a temporary folder for an import. Nothing outside it changes until `install`."""
    from toolcell_cli.add.stage import Stage

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise output.CommandError(
            f"{name!r} cannot name a folder of tools. Use a letter and then up to 63 letters, "
            "digits, _ or -."
        )
    try:
        with tempfile.TemporaryDirectory(prefix="toolcell-add-") as temporary:
            yield Stage(name, (parent or Path("tools")) / name, kind, Path(temporary))
    except OSError as error:
        raise output.CommandError(f"Nothing was added: {error}") from None
