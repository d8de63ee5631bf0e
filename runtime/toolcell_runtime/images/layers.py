"""Assembles each kind of image, under a tag that is a hash of its inputs.

root         Debian and Python
base         root, with the supervisor
interpreter  base, with a self-contained Python for images that have none
source       the author's part: root with packages, a Dockerfile's result, or a prebuilt image
tool         source, with the supervisor
"""

import functools
import secrets
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import dockerfiles, installs, wheels
from toolcell_runtime.images.builder import Image, ImageBuilder, dockerfile
from toolcell_runtime.images.config import SOURCES, ImagesConfig
from toolcell_runtime.images.folder import File, content_tag, fingerprint, pack, read_folder
from toolcell_runtime.images.interpreter import Interpreter, find_interpreter
from toolcell_runtime.images.recipe import BASE, MAX_BUNDLE_BYTES, Recipe
from toolcell_runtime.images.root import root_image, root_key

BOOT = ("-I", "-S", "/opt/toolcell/guest/boot.py")
_PYTHON = "/opt/toolcell/python"
_LIBS = f"{_PYTHON}/lib"
PRIVATE_PYTHON = (f"{_LIBS}/ld.so", "--library-path", _LIBS, f"{_PYTHON}/bin/python3")
BASE_ALIAS = "toolcell-base"
"""The name that an author's FROM gives to the root image."""

_START_LABEL = "toolcell.start"


class BuiltImage(BaseModel, frozen=True):
    """A finished image, and how a sandbox starts in it. The field names are hashed into tags."""

    image: str = ""
    entrypoint: tuple[str, ...]
    python: tuple[int, int]
    launcher: str
    environment: tuple[tuple[str, str], ...]
    source: str = ""

    @classmethod
    def of(cls, image: Image) -> "BuiltImage":
        return cls.model_validate_json(image.labels[_START_LABEL]).model_copy(
            update={"image": image.id}
        )


def source_id(image: Image) -> str:
    """Empty unless it is a finished image of an author's."""
    with suppress(KeyError, ValidationError):
        return BuiltImage.of(image).source
    return ""


@functools.cache
def _packaged_files(*folders: str) -> dict[str, File]:
    return read_folder(
        SOURCES,
        max_bytes=MAX_BUNDLE_BYTES,
        remedy="Reinstall Toolcell.",
        skip=lambda path: path.partition("/")[0] not in folders or "__pycache__" in path,
    )


@functools.cache
def _base_key(config: ImagesConfig) -> str:
    sources = pack(_packaged_files("guest", "pod")), pack(_packaged_files("dockerfiles"))
    return fingerprint(root_key(config), *sources, *BuiltImage.model_fields)


def tag_of(recipe: Recipe, config: ImagesConfig) -> str:
    if recipe == BASE:
        return f"toolcell/base:{_base_key(config)[:24]}"
    return content_tag("tool", _base_key(config), recipe.source_key, str(recipe.private_python))


def build_image(builder: ImageBuilder, recipe: Recipe, *, network: bool = False) -> BuiltImage:
    tag = tag_of(recipe, builder.config)
    if recipe == BASE:
        return BuiltImage.of(builder.ensure(tag, lambda: _build_base(builder, tag)))
    return add_supervisor(builder, tag, source_image(builder, recipe, network), recipe)


def supervised_tag(source: str, recipe: Recipe, config: ImagesConfig) -> str:
    """The tag of one particular source image under this release's supervisor."""
    return content_tag("tool", _base_key(config), "source", source, str(recipe.private_python))


def add_supervisor(builder: ImageBuilder, tag: str, source: Image, recipe: Recipe) -> BuiltImage:
    image = builder.ensure(
        tag,
        lambda: _build_tool(builder, tag, source, recipe.private_python),
        is_current=lambda image: BuiltImage.of(image).source == source.id,
    )
    return BuiltImage.of(image)


def _root_python(builder: ImageBuilder) -> tuple[Image, Interpreter]:
    root = root_image(builder)
    if python := find_interpreter(builder, root):
        return root, python
    raise SetupError("The image in [images] base has no python3 on its PATH.")


def _build_base(builder: ImageBuilder, tag: str) -> None:
    root, python = _root_python(builder)
    start = BuiltImage(
        entrypoint=(python.path, *BOOT),
        python=python.version[:2],
        launcher="/opt/launcher",
        environment=root.environment,
    )
    instructions = dockerfile("guest").format(
        parent=root.id, compile=python.compile_step("/opt/toolcell")
    )
    context = {f"toolcell/{name}": file for name, file in _packaged_files("guest", "pod").items()}
    builder.build(tag, instructions, context, labels={_START_LABEL: start.model_dump_json()})


def source_image(builder: ImageBuilder, recipe: Recipe, network: bool) -> Image:
    """Builds or pulls the author's image. It has its own tag, so an upgrade need not rebuild it."""
    if recipe.image:
        return builder.find_or_pull(recipe.image)
    if recipe.has_packages:
        tag = _packages_tag(recipe, builder.config)
        return builder.ensure(tag, lambda: _build_packages(builder, tag, recipe))
    instructions = dockerfiles.render(
        recipe.instructions,
        lambda name: root_image(builder) if name == BASE_ALIAS else builder.find_or_pull(name),
        network=network,
    )
    tag = _dockerfile_tag(instructions, recipe)

    def make() -> None:
        try:
            builder.build(tag, instructions, recipe.context, network=network)
        except SetupError as error:
            if network or "returned a non-zero code" not in str(error):
                raise
            hint = "The build had no network. If it needs one, grant `build_network = true`."
            raise SetupError(f"{error}\n{hint}") from error

    return builder.ensure(tag, make)


def built_source(builder: ImageBuilder, recipe: Recipe) -> Image | None:
    """Finds the source image that `toolcell build` made earlier, without pulling or building.

    Returns None for a prebuilt image, since its name may now stand for another image.
    """
    if recipe.image:
        return None
    if recipe.has_packages:
        return builder.find(_packages_tag(recipe, builder.config))
    try:
        instructions = dockerfiles.render(
            recipe.instructions,
            lambda name: root_image(builder) if name == BASE_ALIAS else builder.get(name),
            network=True,
        )
    except SetupError:
        return None
    return builder.find(_dockerfile_tag(instructions, recipe))


def _packages_tag(recipe: Recipe, config: ImagesConfig) -> str:
    return content_tag("source", root_key(config), recipe.source_key, dockerfile("wheels"))


def _dockerfile_tag(instructions: str, recipe: Recipe) -> str:
    return content_tag("source", instructions, recipe.context_digest)


def _build_packages(builder: ImageBuilder, tag: str, recipe: Recipe) -> None:
    if recipe.last_steps:
        installed = source_image(builder, replace(recipe, last_steps=""), network=False)
        builder.build(tag, f"FROM {installed.id}\n{recipe.last_steps}")
        return
    root, python = _root_python(builder)
    context = {}
    if recipe.requirements:
        builder.progress("Fetching wheels")
        context = wheels.fetch(recipe.requirements, python, builder.config.build_seconds)
    # Debian's packages come first: they need a network, which an author's code must not have.
    base = installs.with_node(builder, root) if recipe.npm else root
    parent = installs.with_apt_packages(builder, base, recipe.apt)
    if recipe.npm:
        parent = installs.with_npm_packages(builder, base, parent, recipe.npm)
    # Markers can leave nothing to install on Linux.
    instructions = dockerfile("wheels") if context else "FROM {parent}"
    builder.build(tag, instructions.format(parent=parent.id), context)


def _build_tool(builder: ImageBuilder, tag: str, source: Image, private_python: bool) -> None:
    base = build_image(builder, BASE)
    python = None if private_python else find_interpreter(builder, source)
    built = BuiltImage(
        entrypoint=(*((python.path,) if python else PRIVATE_PYTHON), *BOOT),
        python=python.version[:2] if python else base.python,
        launcher=f"/.launcher-{secrets.token_hex(8)}",
        environment=source.environment,
        source=source.id,
    )
    steps = [f"FROM {source.id}"]
    if source.has_volumes or source.triggers:
        # No engine lets these two be turned off, so only the image's files are taken.
        steps = ["FROM scratch", f"COPY --from={source.id} / /"]
    origin = base.image if python else _private_python_image(builder, base.image).id
    supervisor = f"COPY --from={origin} /opt/toolcell/ /opt/toolcell/"
    # A pod starts through the launcher. Its folder's name is random, so the author cannot have put
    # a symbolic link there, and none of the author's programs runs after it has been copied.
    launcher = f"COPY --from={base.image} /opt/launcher/ {built.launcher}/"
    if python and built.python != base.python:
        steps += [supervisor, "USER 0", f"RUN {python.compile_step('/opt/toolcell')}", launcher]
    else:
        # Docker fails on a COPY that follows one that changed nothing, as the supervisor's might.
        steps += [launcher, supervisor]
    builder.build(tag, "\n".join(steps), labels={_START_LABEL: built.model_dump_json()})


def _private_python_image(builder: ImageBuilder, base: str) -> Image:
    tag = f"toolcell/interpreter:{_base_key(builder.config)[:24]}"
    context = {"gather.py": _packaged_files("dockerfiles")["dockerfiles/gather.py"]}
    instructions = dockerfile("interpreter").format(parent=base)
    return builder.ensure(tag, lambda: builder.build(tag, instructions, context))
