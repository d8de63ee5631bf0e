"""Says which images a project's current and accepted tools need, so that pruning keeps them."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from toolcell_runtime import images
from toolcell_runtime.catalog.archive import Archive
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.loading import load_every_contract
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.accepted import image_named_by
from toolcell_runtime.images.code_tools import recipe_for
from toolcell_runtime.images.layers import tag_of
from toolcell_runtime.images.lock import read_lock


def needed_images(config: CatalogConfig, home: Path, progress: Callable[[str], None]) -> set[str]:
    """Ids and tags. Raises SetupError if a tool folder cannot be read, as its image is unknown."""
    loaded = load_every_contract(config, home)
    for name, problem in loaded.problems.items():
        raise SetupError(f"There is no telling which image {name} needs. Fix it first: {problem}")
    names = {
        tag_of(recipe_for(each.folder, each.options, config.images), config.images)
        for each in loaded.contracts
    }
    pins = {name: grant.pin for name, grant in config.grants.items() if grant.pin}
    names |= {image_named_by(pin.image) for pin in (*pins.values(), *Archive(home).all_pins())}
    if config.images.lock and config.images.lock.exists():
        names |= read_lock(config.images.lock).images.keys()
    # Resolving puts this release's supervisor on what an earlier one built, so that is kept too.
    in_engine = config.images.model_copy(update={"lock": None})
    for accepted in ({}, {name: pin.image for name, pin in pins.items()}):
        found = asyncio.run(images.resolve(loaded.contracts, in_engine, home, progress, accepted))
        for program in found.values():
            if isinstance(program, images.Program):
                names |= {program.image, program.base_image}
    return names
