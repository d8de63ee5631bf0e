"""Pushes built images to a registry, or saves them to an archive, for a cluster's nodes."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.accepted import build_accepted, lock_source, pinned_name
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.code_tools import recipe_for
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.dockerfiles import check_image_name
from toolcell_runtime.images.layers import BuiltImage, tag_of
from toolcell_runtime.images.lock import read_lock, write_lock
from toolcell_runtime.images.programs import ToolSource
from toolcell_runtime.images.recipe import BASE, read_recipe

log = logging.getLogger(__name__)


def publish(
    contracts: Iterable[ToolSource],
    config: ImagesConfig,
    progress: Callable[[str], None],
    *,
    repository: str | None = None,
    archive: Path | None = None,
    accepted: Iterable[tuple[ToolSource, str]] = (),
) -> None:
    """Push these tools' images, or save them to an archive, and list them in `config.lock`.

    `accepted` pairs each pinned contract with the image in its pin. Those are published too.
    """
    if config.lock is None:
        raise SetupError('Add `lock = "images.lock.json"` under [images] in toolcell.toml first.')
    if repository:
        check_image_name(repository)
    recipes = {BASE, *(recipe_for(each.folder, each.options, config) for each in contracts)}
    tags = {tag_of(recipe, config) for recipe in recipes}
    earlier = None
    with contextlib.suppress(SetupError):
        earlier = read_lock(config.lock)
    published = {}
    with open_builder(config, progress) as builder:
        for contract, pinned in accepted:
            if (recipe := read_recipe(contract.folder, contract.options)) != BASE:
                if earlier and (source := lock_source(earlier, pinned)):
                    pinned = pinned_name(source)
                try:
                    tags.add(build_accepted(builder, recipe, pinned)[0])
                except SetupError as error:
                    log.warning("%s must be accepted again: %s", contract.name, error)
        for tag in sorted(tags):
            name = builder.push(tag, repository) if repository else tag
            published[tag] = BuiltImage.of(builder.get(tag)).model_copy(update={"image": name})
        if archive:
            builder.save(sorted(tags), archive)
    write_lock(config.lock, published, earlier)
