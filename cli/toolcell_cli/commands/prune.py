"""`toolcell prune`: removes the images that nothing uses."""

from typing import TYPE_CHECKING

import click

from toolcell import home
from toolcell_cli import options, output

if TYPE_CHECKING:
    from toolcell_runtime.images.pruning import Unused


@click.command()
@click.option(
    "--all",
    "even_unknown",
    is_flag=True,
    help="Also remove Toolcell's images that no known project has used. They may be another "
    "user's.",
)
@options.yes_option
def command(even_unknown: bool, yes: bool) -> None:
    """Remove the images that Toolcell built and nothing uses any more.

    It keeps those of current and accepted versions, waiting calls, saved workspaces, containers,
    and your other projects.
    """
    from toolcell_runtime.app import binding, config
    from toolcell_runtime.catalog.needed_images import needed_images
    from toolcell_runtime.images import projects, pruning
    from toolcell_runtime.images.builder import open_builder
    from toolcell_runtime.store import history

    settings = config.load(binding.operators_configuration(home()))
    binding.check_store(settings.store, home())
    with open_builder(settings.images, lambda _: None) as builder:

        def find() -> "Unused":
            with output.progress("Looking for unused images") as update:
                needed = needed_images(settings, home(), update)
                needed |= history.images_of_open_work(settings.store, home())
                return pruning.find_unused(builder, home(), needed, even_unknown=even_unknown)

        unused = find()
        if shown := {image.id for image in unused.removable}:
            rows = [(image.id[7:19], " ".join(image.tags)) for image in unused.removable]
            output.print_table(["IMAGE", "TAGS"], rows)
            if not yes:
                click.confirm("Remove these images?", abort=True)
                unused = find()  # One may have come into use while the question was open.
        projects.note_unused(home(), unused.released)
        removed = [builder.remove(image) for image in unused.removable if image.id in shown]
    click.echo(f"Images removed: {sum(removed)}.")
    if not all(removed):
        click.echo(f"Kept, since Docker says that they are in use: {removed.count(False)}.")
    if unused.unknown:
        click.echo(
            f"Kept, since no known project has used them: {len(unused.unknown)}. They may be "
            "another user's, or from an earlier release. --all removes them too."
        )
