"""Chooses each tool's version: the accepted one if it is pinned, else the one in its folder."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from toolcell_runtime import images
from toolcell_runtime.catalog.archive import Archive, KeptVersion
from toolcell_runtime.catalog.config import Grant, Pin
from toolcell_runtime.catalog.grants import changed_parts, pin_of
from toolcell_runtime.catalog.tools import is_built_in
from toolcell_runtime.contracts import Contract
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import ImagesConfig, Program


@dataclass
class Selection:
    """The version of each tool to serve. Each field is keyed by tool name."""

    versions: dict[str, tuple[Contract, Program]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a tool has no version to serve."""
    notices: dict[str, str] = field(default_factory=dict)
    """How a tool's folder differs from the accepted version, which is served."""
    origins: dict[str, Path] = field(default_factory=dict)
    """The folder that a tool which is served from its copy came from."""


def pins_in(grants: Mapping[str, Grant], contracts: Sequence[Contract]) -> dict[str, Pin]:
    """A built-in tool changes with each release and has no other author, so no pin binds it."""
    built_in = {contract.name for contract in contracts if is_built_in(contract)}
    return {name: grant.pin for name, grant in grants.items() if grant.pin and name not in built_in}


async def select(
    current: Sequence[Contract],
    grants: Mapping[str, Grant],
    tool_folders: Sequence[Path],
    config: ImagesConfig,
    home: Path,
    progress: Callable[[str], None],
    only_to_list: bool = False,
) -> Selection:
    """`current` is what the tool folders hold now. With `only_to_list`, no image is looked for."""
    resolve = images.stand_ins if only_to_list else images.resolve
    selection, pins = Selection(), pins_in(grants, current)
    by_name = {contract.name: contract for contract in current}
    programs = await resolve(current, config, home, progress)
    for name, program in programs.items():
        if isinstance(program, SetupError):
            selection.problems[name] = str(program)
        elif name not in pins or pins[name] == pin_of(by_name[name], program):
            selection.versions[name] = by_name[name], program

    archive = Archive(home)
    kept = await asyncio.to_thread(keep_accepted, archive, pins, current, tool_folders)
    if copies := await asyncio.to_thread(_load_copies, archive, kept, selection):
        pinned_images = {name: pin.image for name, pin in pins.items()}
        accepted = await resolve(copies, config, home, progress, pinned_images)
        for copy in copies:
            in_folder = by_name.get(copy.name), programs.get(copy.name)
            program = accepted[copy.name]
            await asyncio.to_thread(_serve_copy, archive, copy, program, *in_folder, selection)
        _reserve_methods(copies, selection)
    return selection


def _load_copies(
    archive: Archive, kept: Mapping[str, KeptVersion | SetupError], selection: Selection
) -> list[Contract]:
    """The accepted contract of each pinned tool whose folder no longer matches its pin."""
    copies = []
    for name, version in kept.items():
        try:
            if isinstance(version, SetupError):
                raise version
            if name not in selection.versions:
                copies.append(archive.load(name, version))
                selection.origins[name] = version.origin
        except SetupError as error:
            if name in selection.versions:
                selection.notices[name] = str(error)
            else:
                selection.problems[name] = f"{error} {_review_hint(name)}"
    return copies


def _serve_copy(
    archive: Archive,
    copy: Contract,
    program: Program | SetupError,
    folder_contract: Contract | None,
    folder_program: Program | SetupError | None,
    selection: Selection,
) -> None:
    name = copy.name
    if isinstance(program, SetupError):
        selection.problems[name] = f"{program} {_review_hint(name)}"
        return
    selection.problems.pop(name, None)
    selection.versions[name] = copy, program
    if notice := _difference(archive, folder_contract, folder_program, pin_of(copy, program), name):
        selection.notices[name] = notice


def keep_accepted(
    archive: Archive,
    pins: Mapping[str, Pin],
    current: Sequence[Contract],
    tool_folders: Sequence[Path],
) -> dict[str, KeptVersion | SetupError]:
    """The copy of each pinned tool, made now if its folder holds the accepted files.

    A tool whose folder the operator has taken out of `tool_folders` is left out.
    """
    by_name = {contract.name: contract for contract in current}
    found: dict[str, KeptVersion | SetupError] = {}
    for name, pin in pins.items():
        contract, kept = by_name.get(name), archive.find(name, pin)
        try:
            moved = contract and (not kept or kept.origin != contract.folder)
            if contract and moved and archive.has_pinned_files(contract, pin):
                kept = archive.keep(contract, pin)
            if kept and (contract or any(map(kept.origin.is_relative_to, tool_folders))):
                archive.note_in_force(name, kept)
                found[name] = kept
            elif contract:
                raise SetupError(
                    f"{name} has changed since it was accepted, and this host has no copy of the "
                    "accepted version."
                )
        except SetupError as error:
            found[name] = error
    return found


def accepted_images(
    current: Sequence[Contract],
    grants: Mapping[str, Grant],
    tool_folders: Sequence[Path],
    home: Path,
) -> list[tuple[Contract, str]]:
    """The accepted contract and the pinned image of each tool whose accepted files are here."""
    archive, pins = Archive(home), pins_in(grants, current)
    return [
        (archive.load(name, kept), kept.pin.image)
        for name, kept in keep_accepted(archive, pins, current, tool_folders).items()
        if isinstance(kept, KeptVersion)
    ]


def _difference(
    archive: Archive,
    contract: Contract | None,
    program: Program | SetupError | None,
    served: Pin,
    name: str,
) -> str:
    """What to tell the operator of a folder whose tool is served from the copy, if anything."""
    if contract is None:
        return (
            "The accepted version is served, but no folder that loads has this tool. Fix its "
            f"folder, or remove [grants.{name}] to stop serving it."
        )
    if isinstance(program, Program):
        changed = ", ".join(changed_parts(served, pin_of(contract, program)))
        notice = f"The accepted version is served. A newer one differs in its {changed}."
        return f"{notice} {_review_hint(name)}" if changed else ""
    if archive.has_pinned_files(contract, served):
        return ""
    return f"The accepted version is served. The one in its folder cannot run: {program}"


def _reserve_methods(accepted: Sequence[Contract], selection: Selection) -> None:
    """An author who renames a pinned tool must not take over the typed calls made to it."""
    owners = {contract.method.full_name: contract.name for contract in accepted}
    for name, (contract, _) in list(selection.versions.items()):
        method = contract.method.full_name
        if contract not in accepted and (owner := owners.get(method)):
            del selection.versions[name]
            selection.problems[name] = (
                f"{method} is the RPC of the accepted tool {owner}. If {name} replaces it, run "
                f"`toolcell accept {name}` and remove [grants.{owner}]."
            )


def _review_hint(name: str) -> str:
    return f"Run `toolcell accept {name}` to review the version in its folder."
