"""Finds the images that Toolcell built and that nothing uses any more."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from toolcell_runtime.images import projects
from toolcell_runtime.images.builder import Image, ImageBuilder
from toolcell_runtime.images.layers import source_id

# `accepted` is left out: such a tag is on an image that some project's pin names.
_REMOVABLE_TAG = re.compile(
    "toolcell/(apt|base|debian|interpreter|node|npm|root|source|tool):[0-9a-f]{24}"
)


class Unused(NamedTuple):
    """Each list has an image before those that it was built on."""

    removable: list[Image]
    unknown: list[Image]
    """No known project has used these. They may be another user's, or from an earlier release."""
    released: set[str]
    """The ids that this project has used, and does not need now."""


def find_unused(
    builder: ImageBuilder, home: Path, needed: Iterable[str], *, even_unknown: bool
) -> Unused:
    """`needed` has the ids or tags of the images that this project needs."""
    images = builder.all_images()
    ours = projects.Project.current(home)
    others = [each for each in projects.all_projects() if each.file != ours.file]
    known = {image_id for project in (ours, *others) for image_id in project.images}
    built = [
        image
        for image in sorted(images, key=lambda image: -len(image.layers))
        if all(map(_REMOVABLE_TAG.fullmatch, image.tags)) and (image.tags or image.id in known)
    ]
    chosen = {image.id for image in built if even_unknown or image.id in known}

    def without_needed(names: set[str]) -> list[Image]:
        kept = _with_parents(images, names)
        return [image for image in built if image.id not in kept]

    names = set(needed) - {""}
    released = ours.images & {image.id for image in without_needed(names)}
    names |= builder.images_of_containers()
    names |= {image_id for project in others if project.exists for image_id in project.images}
    unknown = [image for image in without_needed(names) if image.id not in chosen]
    names |= {image.id for image in images if image.id not in chosen}
    return Unused(without_needed(names), unknown, released)


def _with_parents(images: Sequence[Image], names: set[str]) -> set[str]:
    """The ids of the named images, of their sources, and of all that those were built on.

    Naming a source, as a pin does, names the finished images that were made from it.
    """
    named = [each for each in images if names & {each.id, source_id(each), *each.tags}]
    sources = set(map(source_id, named))
    named += [image for image in images if image.id in sources]
    stacks = {image.layers[:depth] for image in named for depth in range(len(image.layers) + 1)}
    return {image.id for image in images if image.layers in stacks}
