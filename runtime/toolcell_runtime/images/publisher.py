"""Takes built images to where a cluster's nodes can get them."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.accepted import build_accepted, lock_source, pinned_name
from toolcell_runtime.images.builder import open_builder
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

    `accepted` has each pinned tool's accepted contract and its pin's image, which go along.
    """
    if config.lock is None:
        raise SetupError('Add `lock = "images.lock.json"` under [images] in toolcell.toml first.')
    if repository:
        check_image_name(repository)
    recipes = {BASE, *(read_recipe(contract.folder, contract.options) for contract in contracts)}
    tags = {tag_of(recipe, config) for recipe in recipes}
    earlier = None
    with contextlib.suppress(SetupError):
        earlier = read_lock(config.lock)
    published = {}
    with open_builder(config, progress) as builder:
        for contract, pinned in accepted:
            if (recipe := read_recipe(contract.folder, contract.options)) != BASE:
                source = earlier and lock_source(earlier, pinned)
                try:
                    tag, _ = build_accepted(
                        builder, recipe, pinned_name(source) if source else pinned
                    )
                except SetupError as error:
                    log.warning("%s must be accepted again: %s", contract.name, error)
                else:
                    tags.add(tag)
        for tag in sorted(tags):
            name = builder.push(tag, repository) if repository else tag
            published[tag] = BuiltImage.of(builder.get(tag)).model_copy(update={"image": name})
        if archive:
            builder.save(sorted(tags), archive)
    write_lock(config.lock, published, earlier)
