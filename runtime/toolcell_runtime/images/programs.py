"""Gives each tool its Program, by finding its image or by building it."""

import asyncio
import functools
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from toolcell.v1 import tool_pb2
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import layers, projects
from toolcell_runtime.images.accepted import build_accepted, find_accepted_in_lock
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.code_tools import recipe_for
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.layers import BuiltImage, build_image, tag_of
from toolcell_runtime.images.lock import REMEDY, read_lock
from toolcell_runtime.images.recipe import BASE, Recipe, digest_of, read_bundle

_STAMP = "images.built"


@dataclass(frozen=True)
class Program:
    """What a sandbox runs. The code is not in the image: it is sent when the sandbox is warmed."""

    image: str
    entrypoint: tuple[str, ...]
    bundle: bytes = field(compare=False, repr=False)
    code_digest: str
    handler: str
    """As "module:function", after "annotated:" for a function that was imported."""
    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    launcher: str = ""
    """A folder in the image that holds a static shell, and that the author cannot have changed."""
    base_image: str = ""
    """Toolcell's base image, which holds nothing from any author."""
    source: str = ""
    """The id of the author's image, without the supervisor. Empty for a tool on the base image."""


class ToolSource(Protocol):
    """The part of a contract that says how the tool runs."""

    @property
    def name(self) -> str: ...
    @property
    def folder(self) -> Path: ...
    @property
    def options(self) -> tool_pb2.ToolOptions: ...


Programs = dict[str, Program | SetupError]
_ImageFor = Callable[[str, Recipe], BuiltImage]


async def resolve(
    contracts: Sequence[ToolSource],
    config: ImagesConfig,
    home: Path,
    progress: Callable[[str], None],
    accepted: Mapping[str, str] = {},
) -> Programs:
    """Finds each tool's image. Builds only Toolcell's own layers: `build` makes authors' images.

    A tool in `accepted` gets the image that its pin names there, whatever has been built since.
    """
    cancelled = threading.Event()

    def report(step: str) -> None:
        if cancelled.is_set():
            raise SetupError("The build was cancelled.")
        progress(step)

    def find_all() -> Programs:
        if config.lock:
            return _programs(contracts, config, home, *_from_lock(config.lock, config, accepted))
        with open_builder(config, report) as builder:

            @functools.cache
            def find(recipe: Recipe) -> BuiltImage:
                if image := builder.find(tag := tag_of(recipe, config)):
                    return BuiltImage.of(image)
                if source := layers.built_source(builder, recipe):  # built by an earlier release
                    return layers.add_supervisor(builder, tag, source, recipe)
                raise SetupError("Its image is missing or out of date. Run `toolcell build`.")

            def image_for(name: str, recipe: Recipe) -> BuiltImage:
                if name in accepted:
                    return build_accepted(builder, recipe, accepted[name])[1]
                return find(recipe)

            programs = _programs(contracts, config, home, build_image(builder, BASE), image_for)
        projects.note_used(home, builder.used)
        return programs

    try:
        return await asyncio.to_thread(find_all)
    finally:
        cancelled.set()


async def stand_ins(
    contracts: Sequence[ToolSource],
    config: ImagesConfig,
    home: Path,
    progress: Callable[[str], None],
    accepted: Mapping[str, str] = {},
) -> Programs:
    """Takes the place of `resolve` where tools are only listed. No program has an image."""
    none = BuiltImage(entrypoint=(), python=(0, 0), launcher="", environment=())
    return await asyncio.to_thread(_programs, contracts, config, home, none, lambda *_: none)


def build(
    contracts: Sequence[ToolSource],
    config: ImagesConfig,
    home: Path,
    progress: Callable[[str], None],
    *,
    networked: Container[str] = (),
    refresh: bool = False,
) -> Programs:
    """Builds what is missing or stale. `networked` names the tools whose build has a network."""
    with open_builder(config, progress, refresh=refresh) as builder:
        base = build_image(builder, BASE)

        def make(name: str, recipe: Recipe) -> BuiltImage:
            builder.progress = lambda step: progress(f"{name}: {step}")
            return build_image(builder, recipe, network=name in networked)

        programs = _programs(contracts, config, home, base, make)
    projects.note_used(home, builder.used)
    if builder.built_tags:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / _STAMP).touch()
    return programs


def watched_files(home: Path, config: ImagesConfig) -> list[Path]:
    """When one of these changes, `resolve` may have a new answer."""
    return [config.lock or home / _STAMP]


def _from_lock(
    path: Path, config: ImagesConfig, accepted: Mapping[str, str]
) -> tuple[BuiltImage, _ImageFor]:
    """The base image, and a way to find each tool's image, from the lock file alone."""
    lock = read_lock(path)

    def find(recipe: Recipe) -> BuiltImage:
        if built := lock.images.get(tag_of(recipe, config)):
            return built
        raise SetupError(f"{path} has no image for this release and these files. {REMEDY}")

    def image_for(name: str, recipe: Recipe) -> BuiltImage:
        if name in accepted:
            return find_accepted_in_lock(lock, recipe, accepted[name], config)
        return find(recipe)

    return find(BASE), image_for


def _programs(
    contracts: Sequence[ToolSource],
    config: ImagesConfig,
    home: Path,
    base: BuiltImage,
    image_for: _ImageFor,
) -> Programs:
    state = home.resolve()
    bundle_of, code_digest_of = functools.cache(read_bundle), functools.cache(digest_of)

    def program(contract: ToolSource) -> Program:
        folder, options = contract.folder, contract.options
        if state.is_relative_to(folder.resolve()):
            raise SetupError(
                f"{folder} holds Toolcell's state folder, which would be sent to the tool. "
                "Give the tool a folder of its own."
            )
        recipe = recipe_for(folder, options, config)
        bundle = bundle_of(folder) if recipe.sends_code else b""
        built = base if recipe == BASE else image_for(contract.name, recipe)
        return Program(
            image=built.image,
            entrypoint=built.entrypoint,
            bundle=bundle,
            code_digest=code_digest_of(bundle, recipe),
            handler=f"annotated:{options.handler}" if options.signature else options.handler,
            command=tuple(options.command),
            environment=built.environment,
            launcher=built.launcher,
            base_image=base.image,
            source=built.source,
        )

    programs: Programs = {}
    for contract in contracts:
        try:
            programs[contract.name] = program(contract)
        except SetupError as error:
            programs[contract.name] = error
    return programs
