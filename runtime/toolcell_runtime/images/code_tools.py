"""Adds what `[images]` asks for to the built-in code tools' images, and describes it for models.

Every code tool gets the same additions, so that they can all run in one workspace.
"""

from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from toolcell.v1 import tool_pb2
from toolcell_runtime.images.config import (
    CODING_IMAGE,
    DATA_TOOL,
    SCRIPT_FOLDER,
    SOURCES,
    ImagesConfig,
)
from toolcell_runtime.images.recipe import Recipe, read_recipe

_CODE_TOOLS = (SOURCES / "tools/run_python", SOURCES / "tools/run_shell", SCRIPT_FOLDER, DATA_TOOL)
_DATA_LIBRARIES = (
    *("numpy", "pandas", "scipy", "matplotlib", "seaborn", "pillow", "pyarrow", "openpyxl"),
    *("xlsxwriter", "xlrd", "tabulate"),
)
_CODING_COMMANDS = ("git", "pip", "pytest", "gcc", "g++", "make", "patch", "rg", "jq", "unzip")


def recipe_for(folder: Path, options: tool_pb2.ToolOptions, config: ImagesConfig) -> Recipe:
    """The recipe of any tool. For all but the built-in code tools, its folder alone decides."""
    if folder not in _CODE_TOOLS:
        return read_recipe(folder, options)
    ready_made = [DATA_TOOL] * _has_data_image(folder, config) + [CODING_IMAGE] * config.coding
    parts = [read_recipe(each, options) for each in ready_made]
    return replace(
        read_recipe(folder, options),
        requirements=_with_operators(config.pip, {r for part in parts for r in part.requirements}),
        apt=tuple(sorted({*config.apt, *(name for part in parts for name in part.apt)})),
        last_steps="".join((each / "last_steps.Dockerfile").read_text() for each in ready_made),
    )


def full_description(description: str, folder: Path, config: ImagesConfig) -> str:
    """The description in a tool's contract, followed for a code tool by what is installed."""
    if folder not in _CODE_TOOLS:
        return description
    libraries = [*_DATA_LIBRARIES * _has_data_image(folder, config), *map(_name_of, config.pip)]
    commands = ["bash", "python3", "curl", *_CODING_COMMANDS * config.coding]
    listed = ", ".join(dict.fromkeys(libraries))
    sentences = [
        description,
        f"Python has its standard library{f' and {listed}' if listed else ' only'}.",
        f"Commands include {', '.join(commands)}.",
    ]
    if config.apt:
        names = ", ".join(package.partition("=")[0] for package in config.apt)
        sentences.append(f"These Debian packages are installed too: {names}.")
    if config.coding:
        sentences.append("pip installs wheel files, and needs a granted index for anything else.")
    return " ".join(sentences)


def _has_data_image(folder: Path, config: ImagesConfig) -> bool:
    return folder == DATA_TOOL or (folder == SCRIPT_FOLDER and config.data)


def _with_operators(chosen: tuple[str, ...], ours: set[str]) -> tuple[str, ...]:
    """Where the operator names a package that Toolcell pins, the operator's version is used."""
    names = set(map(_name_of, chosen))
    return tuple(sorted({*chosen, *(line for line in ours if _name_of(line) not in names)}))


def _name_of(requirement: str) -> str:
    return Requirement(requirement.partition(" --hash")[0]).name
