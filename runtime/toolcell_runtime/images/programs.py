"""Gives each tool its Program: from the images that exist, or by building them."""

import asyncio
import functools
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from toolcell.v1 import tool_pb2
from toolcell_runtime.errors import SetupError
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.folder import fingerprint
from toolcell_runtime.images.layers import Built, build_image, tag_of
from toolcell_runtime.images.recipe import BASE, Recipe, read_bundle, read_recipe
from toolcell_runtime.images.workshop import Workshop

_STAMP = "images.built"


@dataclass(frozen=True)
class Program:
    """What a sandbox runs. The code is not in the image: it is sent when the sandbox is warmed."""

    image: str
    entrypoint: tuple[str, ...]
    bundle: bytes = field(compare=False, repr=False)
    code_digest: str
    handler: str
    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    launcher: str = ""
    """A static shell in the image that its author cannot have replaced."""
    base_image: str = ""
    """The image in which no author had a hand."""


class Authored(Protocol):
    """The part of a contract that says how the tool runs."""

    @property
    def name(self) -> str: ...
    @property
    def folder(self) -> Path: ...
    @property
    def options(self) -> tool_pb2.ToolOptions: ...


Programs = dict[str, Program | SetupError]


async def resolve(
    contracts: Sequence[Authored], config: ImagesConfig, home: Path, progress: Callable[[str], None]
) -> Programs:
    """Builds the base image if need be. Any other image waits for `toolcell build`."""
    abandoned = threading.Event()

    def report(step: str) -> None:
        if abandoned.is_set():
            raise SetupError("The build was cancelled.")
        progress(step)

    def look() -> Programs:
        with _workshop(config, report) as workshop:
            base = build_image(workshop, BASE)

            @functools.cache
            def find(recipe: Recipe) -> Built | None:
                image = workshop.find(tag_of(recipe, config))
                return Built.of(image) if image else None

            return _programs(contracts, home, base, lambda _, recipe: find(recipe))

    try:
        return await asyncio.to_thread(look)
    finally:
        abandoned.set()


def build(
    contracts: Sequence[Authored],
    config: ImagesConfig,
    home: Path,
    progress: Callable[[str], None],
    *,
    networked: Container[str] = (),
    refresh: bool = False,
) -> Programs:
    """Builds what is missing or stale. `networked` names the tools whose build has a network."""
    with _workshop(config, progress, refresh) as workshop:
        base = build_image(workshop, BASE)

        def make(name: str, recipe: Recipe) -> Built:
            workshop.progress = lambda step: progress(f"{name}: {step}")
            return build_image(workshop, recipe, network=name in networked)

        programs = _programs(contracts, home, base, make)
    if workshop.made:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / _STAMP).touch()
    return programs


def watched_files(home: Path) -> list[Path]:
    """When one of these changes, `resolve` may have a new answer."""
    return [home / _STAMP]


@contextmanager
def _workshop(
    config: ImagesConfig, progress: Callable[[str], None], refresh: bool = False
) -> Iterator[Workshop]:
    # The sandbox package imports this one.
    from toolcell_runtime.sandbox.docker import connect

    with connect() as engine:
        yield Workshop(engine, config, progress, refresh=refresh)


def _programs(
    contracts: Sequence[Authored],
    home: Path,
    base: Built,
    image_for: Callable[[str, Recipe], Built | None],
) -> Programs:
    state = home.resolve()
    bundle_of = functools.cache(read_bundle)

    def program(contract: Authored) -> Program:
        folder, options = contract.folder, contract.options
        if state.is_relative_to(folder.resolve()):
            raise SetupError(
                f"{folder} holds Toolcell's state folder, which would be sent to the tool. "
                "Give the tool a folder of its own."
            )
        recipe = read_recipe(folder, options)
        bundle = b"" if recipe.private_python else bundle_of(folder)
        built = base if recipe == BASE else image_for(contract.name, recipe)
        if built is None:
            raise SetupError("Its image is missing or out of date. Run `toolcell build`.")
        return Program(
            image=built.image,
            entrypoint=built.entrypoint,
            bundle=bundle,
            code_digest=fingerprint(bundle, recipe.source_key),
            handler=options.handler,
            command=tuple(options.command),
            environment=built.environment,
            launcher=built.launcher,
            base_image=base.image,
        )

    programs: Programs = {}
    for contract in contracts:
        try:
            programs[contract.name] = program(contract)
        except SetupError as error:
            programs[contract.name] = error
    return programs
