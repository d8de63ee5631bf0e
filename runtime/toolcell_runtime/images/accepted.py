"""Finds the image that a pin names, and puts this release's supervisor on it.

A finished image is the author's source image with Toolcell's supervisor on top. A pin names the
source alone, so a new supervisor keeps the pin, while other wheels or another parent do not.
"""

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import ImageBuilder, open_builder
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.folder import content_tag
from toolcell_runtime.images.layers import BuiltImage, add_supervisor, supervised_tag, tag_of
from toolcell_runtime.images.lock import REMEDY, Lock, read_lock
from toolcell_runtime.images.recipe import Recipe

_SOURCE = "source:"


def pinned_name(source: str) -> str:
    """What a pin's `image` holds for this source image. A tool on the base image has no source."""
    return _SOURCE + source if source else "base"


def image_named_by(pinned: str) -> str:
    return _named_source(pinned) or pinned


def source_of(image: str, config: ImagesConfig) -> str | None:
    """The source of a finished image, or None if that is no longer known."""
    if config.lock:
        return read_lock(config.lock).sources().get(image)
    with open_builder(config, lambda _: None) as builder:
        return _source_in_engine(builder, image)


def _source_in_engine(builder: ImageBuilder, image: str) -> str | None:
    finished = builder.find(image)
    return BuiltImage.of(finished).source if finished else None


def build_accepted(builder: ImageBuilder, recipe: Recipe, pinned: str) -> tuple[str, BuiltImage]:
    """Returns the tag and image of the accepted source with this release's supervisor on it.

    The source gets a tag of its own, so that a later build cannot make the engine drop it.
    """
    kept_tag = content_tag("accepted", pinned)
    if not (source := builder.find(kept_tag)):
        source_id = _named_source(pinned) or _source_in_engine(builder, pinned)
        if not source_id or not (source := builder.find(source_id)):
            raise SetupError(f"The image that was accepted, {pinned}, is not in the engine.")
        builder.tag(source, kept_tag)
    tag = tag_of(recipe, builder.config)
    latest = builder.find(tag)
    if latest and BuiltImage.of(latest).source == source.id:
        return tag, BuiltImage.of(latest)
    tag = supervised_tag(source.id, recipe, builder.config)
    return tag, add_supervisor(builder, tag, source, recipe)


def find_accepted_in_lock(
    lock: Lock, recipe: Recipe, pinned: str, config: ImagesConfig
) -> BuiltImage:
    """Looks up the accepted image, for a runtime that has only the lock file."""
    if source := lock_source(lock, pinned):
        for tag in (tag_of(recipe, config), supervised_tag(source, recipe, config)):
            if (built := lock.images.get(tag)) and built.source == source:
                return built
    raise SetupError(f"{config.lock} lacks the image that was accepted, {pinned}. {REMEDY}")


def lock_source(lock: Lock, pinned: str) -> str | None:
    return _named_source(pinned) or lock.sources().get(pinned)


def _named_source(pinned: str) -> str | None:
    """None for a pin written by release 0.1.0, which names the finished image."""
    return pinned.removeprefix(_SOURCE) if pinned.startswith(_SOURCE) else None
