"""Reads a tool's folder into a recipe for its image and a bundle of its code, without Docker."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toolcell.v1 import tool_pb2
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.images import dockerfiles, packages, requirements
from toolcell_runtime.images.config import DATA_TOOL, EDITING_TOOLS, SCRIPT_FOLDER, SOURCES
from toolcell_runtime.images.folder import File, fingerprint, is_excluded, pack, read_folder

MAX_BUNDLE_BYTES = 16 * MIB
MAX_CONTEXT_BYTES = 512 * MIB
MAX_RECIPE_BYTES = MIB

_NOT_CODE = ("Dockerfile", "requirements.txt", packages.APT_FILE, packages.NPM_FILE)
_RECIPE_FILES = {name.lower(): name for name in (*_NOT_CODE, ".dockerignore")}
# Built-in tools that import the modules of another.
_BORROWED_CODE = {
    SCRIPT_FOLDER: SOURCES / "tools/run_python",
    DATA_TOOL: SOURCES / "tools/run_python",
    EDITING_TOOLS: SOURCES / "tools/files",
}


@dataclass(frozen=True)
class Recipe:
    """What to build: lists of packages, `instructions` or an `image`, or none for the base."""

    requirements: tuple[str, ...] = ()
    instructions: tuple[dockerfiles.Instruction, ...] = ()
    context: Mapping[str, File] = field(default_factory=dict, compare=False)
    context_digest: str = ""
    image: str = ""
    private_python: bool = False
    """Whether the supervisor brings its own Python, as it does for a tool with a `command`."""
    apt: tuple[str, ...] = ()
    npm: tuple[str, ...] = ()
    last_steps: str = ""
    """Toolcell's own Dockerfile instructions, which run once the packages are installed."""
    sends_code: bool = field(default=True, compare=False)
    """Whether the folder is sent to the sandbox. A `command` in its own image needs no files."""

    @property
    def has_packages(self) -> bool:
        return bool(self.requirements or self.apt or self.npm)

    @functools.cached_property
    def source_key(self) -> str:
        """A hash of the author's part."""
        lines = [f"{word} {rest}" for word, rest in self.instructions]
        parts = ["\n".join(self.requirements), "\n".join(lines), self.context_digest, self.image]
        if self.apt or self.npm:  # Only then, so that other tools' pins still match.
            parts += ["\n".join(self.apt), "\n".join(self.npm)]
        if self.last_steps:
            parts.append(self.last_steps)
        return fingerprint(*parts)


BASE = Recipe()


def read_recipe(folder: Path, options: tool_pb2.ToolOptions) -> Recipe:
    # An MCP server's image may have any Python or none, and its handler needs no package.
    private_python, sends_code = bool(options.command or options.server), not options.command
    if options.image:
        dockerfiles.check_image_name(options.image)
        return Recipe(image=options.image, private_python=private_python, sends_code=sends_code)
    texts = {}
    for name, file in _read_recipe_files(folder).items():
        if _RECIPE_FILES[name.lower()] in texts:
            raise SetupError(f"{folder} has {name} twice, in different letter case. Remove one.")
        try:
            texts[_RECIPE_FILES[name.lower()]] = file.data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SetupError(f"{folder / name} is not UTF-8 text. Save it as UTF-8.") from error
    if "Dockerfile" not in texts:
        text = texts.get("requirements.txt", "")
        apt, npm = packages.APT_FILE, packages.NPM_FILE
        return Recipe(
            requirements=requirements.parse(text, folder / "requirements.txt"),
            apt=packages.parse_apt(texts.get(apt, ""), folder / apt),
            npm=packages.parse_npm(texts.get(npm, ""), folder / npm),
        )
    instructions = dockerfiles.parse(texts["Dockerfile"], folder / "Dockerfile")
    context = {}
    # A Dockerfile that copies nothing needs no new build when the handler changes.
    if dockerfiles.reads_context(instructions):
        ignored = dockerfiles.ignore_matcher(texts.get(".dockerignore", ""))
        context = read_folder(
            folder,
            max_bytes=MAX_CONTEXT_BYTES,
            remedy="List what the build does not need in .dockerignore.",
            skip=lambda path: is_excluded(path) or ignored(path),
        )
    digest = fingerprint(
        *(part for name, f in context.items() for part in (name, str(f.executable), f.data))
    )
    return Recipe(
        (), instructions, context, digest, private_python=private_python, sends_code=sends_code
    )


def _read_recipe_files(folder: Path) -> dict[str, File]:
    return read_folder(
        folder,
        max_bytes=MAX_RECIPE_BYTES,
        remedy="Shorten it.",
        skip=lambda path: path.lower() not in _RECIPE_FILES,
    )


def _read_code(folder: Path) -> dict[str, File]:
    return read_folder(
        folder,
        max_bytes=MAX_BUNDLE_BYTES,
        remedy="Put packages in requirements.txt, and data in a granted folder or an image.",
        skip=lambda path: (
            is_excluded(path) or path in _NOT_CODE or path.endswith(".proto") or "/." in f"/{path}"
        ),
    )


def read_bundle(folder: Path) -> bytes:
    files = _read_code(folder)
    if borrowed := _BORROWED_CODE.get(folder):
        files |= _read_code(borrowed)
    return pack(files)


def digest_of(bundle: bytes, recipe: Recipe) -> str:
    """A hash of the code and of all that the author wrote for the build. Pins hold it."""
    return fingerprint(bundle, recipe.source_key)


def code_digest(folder: Path, options: tool_pb2.ToolOptions) -> str:
    recipe = read_recipe(folder, options)
    return digest_of(read_bundle(folder) if recipe.sends_code else b"", recipe)


def read_program_files(folder: Path, options: tool_pb2.ToolOptions) -> dict[str, File]:
    """Every file that reaches the tool's build or its sandbox."""
    recipe = read_recipe(folder, options)
    files = {} if recipe.image else {**_read_recipe_files(folder), **recipe.context}
    return files | _read_code(folder) if recipe.sends_code else files
