"""Takes built images to where a cluster's nodes can get them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from toolcell_runtime.errors import SetupError
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.dockerfiles import check_image_name
from toolcell_runtime.images.layers import Built, tag_of
from toolcell_runtime.images.lock import write_lock
from toolcell_runtime.images.programs import Authored
from toolcell_runtime.images.recipe import BASE, read_recipe
from toolcell_runtime.images.workshop import open_workshop


def publish(
    contracts: Iterable[Authored],
    config: ImagesConfig,
    progress: Callable[[str], None],
    *,
    repository: str | None = None,
    archive: Path | None = None,
) -> None:
    """Push these tools' images, or save them to an archive, and list them in `config.lock`."""
    if config.lock is None:
        raise SetupError('Add `lock = "images.lock.json"` under [images] in toolcell.toml first.')
    if repository:
        check_image_name(repository)
    recipes = {BASE, *(read_recipe(contract.folder, contract.options) for contract in contracts)}
    tags = sorted(tag_of(recipe, config) for recipe in recipes)
    published = {}
    with open_workshop(config, progress) as workshop:
        for tag in tags:
            name = workshop.push(tag, repository) if repository else tag
            published[tag] = Built.of(workshop.get(tag)).model_copy(update={"image": name})
        if archive:
            workshop.save(tags, archive)
    write_lock(config.lock, published)
