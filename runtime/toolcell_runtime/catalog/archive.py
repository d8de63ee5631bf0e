"""Copies of accepted versions in the state folder, so that they outlast edits to their folders.

    accepted/copies/HASH/tool/   the files of a tool folder, named by their content
    accepted/tools/NAME.json     the versions of one tool, the most recently in force last

A copy is not trusted: its digests are compared with the pin each time that it is loaded.
"""

import fcntl
import shutil
import tempfile
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from toolcell_runtime import contracts
from toolcell_runtime.catalog.config import Pin
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.protos import folders
from toolcell_runtime.core.atomic import replacing, sync
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.folder import File, fingerprint, pack
from toolcell_runtime.images.recipe import code_digest, read_program_files


class KeptVersion(BaseModel, frozen=True):
    pin: Pin
    copy_name: str
    origin: Path
    """The tool folder that it was copied from."""


_HISTORY = TypeAdapter(list[KeptVersion])


class Archive:
    """The accepted versions on this host. Make one for each load: it caches what it reads."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._copies = home / "accepted" / "copies"
        self._histories = home / "accepted" / "tools"
        self._loaded: dict[str, contracts.Loaded] = {}
        # A folder may hold thousands of tools. It is hashed and copied once for all that are alike.
        self._code_digests: dict[tuple[Path, str, bool, bool], str] = {}
        self._written: dict[tuple[Path, str], str] = {}
        self._read: dict[Path, folders.Folder] = {}

    def has_pinned_files(self, contract: Contract, pin: Pin) -> bool:
        """Whether the contract and the code are the pin's. The image is not looked at."""
        return self._matches(contract, contract.folder, pin)

    def _matches(self, contract: Contract, folder: Path, pin: Pin) -> bool:
        if contract.digest != pin.contract:
            return False
        options = contract.options
        key = folder, options.image, bool(options.command), bool(options.server)
        if key not in self._code_digests:
            try:
                self._code_digests[key] = code_digest(folder, options)
            except SetupError:
                return False
        return self._code_digests[key] == pin.code

    def history(self, tool: str) -> list[KeptVersion]:
        try:
            return _HISTORY.validate_json((self._histories / f"{tool}.json").read_bytes())
        except (OSError, ValidationError):
            return []

    def all_pins(self) -> list[Pin]:
        """Those of every version of every tool."""
        tools = (path.stem for path in self._histories.glob("*.json"))
        return [kept.pin for tool in tools for kept in self.history(tool)]

    def find(self, tool: str, pin: Pin) -> KeptVersion | None:
        """A copy of the pin's files. Versions that differ only in their image share one."""
        for kept in reversed(self.history(tool)):
            same = (kept.pin.contract, kept.pin.code) == (pin.contract, pin.code)
            if same and (self._copies / kept.copy_name).is_dir():
                return kept.model_copy(update={"pin": pin})
        return None

    def load(self, tool: str, kept: KeptVersion) -> Contract:
        """The tool's contract, whose `folder` is the copy."""
        copy = self._copies / kept.copy_name
        if kept.copy_name not in self._loaded:
            self._loaded[kept.copy_name] = contracts.load([copy], self._home / "cache")
        loaded = self._loaded[kept.copy_name]
        for contract in loaded.contracts:
            if contract.name == tool and self.has_pinned_files(contract, kept.pin):
                return contract
        why = " ".join(loaded.problems.values()) or "Its files are not those that were accepted."
        raise SetupError(f"The copy of {tool} in {copy} cannot be used. {why}")

    def keep(self, contract: Contract, pin: Pin) -> KeptVersion:
        """Copy the tool's folder, which must hold the pinned files, unless a valid copy exists."""
        if kept := self.find(contract.name, pin):
            try:
                self.load(contract.name, kept)
                return kept.model_copy(update={"origin": contract.folder})
            except SetupError:
                del self._loaded[kept.copy_name]
                self._code_digests.clear()
                self._written.clear()
                self._read.clear()
                shutil.rmtree(self._copies / kept.copy_name, ignore_errors=True)
        if (source := (contract.folder, pin.code)) not in self._written:
            self._written[source] = self._copy_folder(contract)
        kept = KeptVersion(pin=pin, copy_name=self._written[source], origin=contract.folder)
        # The folder may have been edited during the copying.
        if not self._is_exact_copy(contract, kept):
            self.load(contract.name, kept)
        return kept

    def _is_exact_copy(self, contract: Contract, kept: KeptVersion) -> bool:
        """The same .proto text gives the same contract, so such a copy need not be loaded."""
        path = self._copies / kept.copy_name / "tool"
        try:
            if path not in self._read:
                self._read[path] = folders.read_folder(path, within=path.parent)
        except (OSError, SetupError):
            return False
        sources = self._read[path].sources
        same_text = bool(sources) and sources == contract.definitions.sources
        return same_text and self._matches(contract, path, kept.pin)

    def note_in_force(self, tool: str, kept: KeptVersion) -> None:
        path = self._histories / f"{tool}.json"
        if self.history(tool)[-1:] == [kept]:
            return
        try:
            self._histories.mkdir(parents=True, exist_ok=True)
            with (self._histories / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # A command and a runtime may both be here.
                others = [each for each in self.history(tool) if each.pin != kept.pin]
                with replacing(path, 0o644) as file:
                    file.write(_HISTORY.dump_json([*others, kept]))
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}.") from None

    def _copy_folder(self, contract: Contract) -> str:
        """Returns the copy's name."""
        files = _contract_files(contract.folder)
        files |= read_program_files(contract.folder, contract.options)
        name = fingerprint(pack(files))
        try:
            self._write_copy(self._copies / name, files)
        except OSError as error:
            raise SetupError(f"Cannot keep a copy of {contract.name}: {error}") from None
        return name

    def _write_copy(self, copy: Path, files: dict[str, File]) -> None:
        if copy.is_dir():
            return
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._copies.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._copies, prefix=".draft-"))
        try:
            for name, file in files.items():
                path = draft / "tool" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.data)
                sync(path)
                path.chmod(0o700 if file.executable else 0o600)
            draft.rename(copy)
        except OSError:
            if not copy.is_dir():  # Else another process made the same copy first.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _contract_files(path: Path) -> dict[str, File]:
    try:
        folder = folders.read_folder(path.resolve(), within=path.resolve())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    found = {folder.origins[name]: text.encode() for name, text in folder.sources.items()}
    found |= folder.descriptor_sets
    return {file.relative_to(folder.path).as_posix(): File(data) for file, data in found.items()}
