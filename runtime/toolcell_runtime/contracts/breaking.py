"""Finds the changes to contracts that would break the clients of an earlier version."""

import json
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from shutil import which

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from toolcell_runtime.contracts.compiling import read_descriptor_sets
from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.folders import Folder
from toolcell_runtime.contracts.loading import load
from toolcell_runtime.contracts.review import Finding
from toolcell_runtime.contracts.shapes import records_in
from toolcell_runtime.errors import SetupError

# Reserving a deleted field or value is not enough, since the runtime refuses what it does not know.
_BUF_RULES = ["WIRE_JSON", "FIELD_NO_DELETE", "ENUM_VALUE_NO_DELETE"]
_RULE = "breaking-change"


def load_baseline(baseline: Path, cache: Path) -> list[Contract]:
    """The user's tools in a descriptor set, a `toolcell export` or a folder of tools."""
    if (baseline / "descriptors.binpb").is_file():
        baseline /= "descriptors.binpb"
    if baseline.is_dir():
        loaded = load([baseline], cache)
    else:
        folder = Folder(baseline, descriptor_sets={baseline: baseline.read_bytes()})
        files = read_descriptor_sets(folder).values()
        own = [file for file in files if not file.package.startswith("toolcell.")]
        if not own and folder.descriptor_sets[baseline]:
            return []
        with tempfile.TemporaryDirectory() as temporary:
            data = FileDescriptorSet(file=own).SerializeToString()
            (Path(temporary) / "baseline.binpb").write_bytes(data)
            loaded = load([Path(temporary)], cache)
    if loaded.problems or not loaded.contracts:
        problem = next(iter(loaded.problems.values()), "it has no tools.")
        raise SetupError(f"Cannot compare with {baseline}: {problem}")
    return loaded.contracts


def breaking_changes(now: Sequence[Contract], before: Sequence[Contract]) -> list[Finding]:
    current = {contract.name: contract for contract in now}
    findings = [each for old in before for each in _compare(current.get(old.name), old)]
    return [*findings, *_ask_buf(now, before)] if now and before else findings


def _compare(new: Contract | None, old: Contract) -> Iterator[Finding]:
    """What buf cannot know: tools' names, and which fields a caller must give."""
    if new is None:
        yield Finding(_RULE, "", old.name, "is gone or renamed, and its callers would fail.")
        return
    if new.method.full_name != old.method.full_name:
        message = f"was served as {old.method.full_name}, and its typed callers would fail."
        yield Finding(_RULE, new.place, new.name, message)
    earlier = {record.name: record for record in records_in(old.request)}
    for record in records_in(new.request):
        for name, field in record.fields.items():
            if field.required and record.name in earlier:
                was = earlier[record.name].fields.get(name)
                if not (was and was.required):
                    place = new.definitions.symbols[f"{record.name}.{name}"].place
                    message = f"{name} is newly required, and callers that omit it would fail."
                    yield Finding(_RULE, place, new.name, message)


def _ask_buf(now: Sequence[Contract], before: Sequence[Contract]) -> Iterator[Finding]:
    buf = which("buf", path=sysconfig.get_path("scripts")) or "buf"
    config = json.dumps({"version": "v2", "breaking": {"use": _BUF_RULES}})
    origins = {name: path for each in now for name, path in each.definitions.origins.items()}
    with tempfile.TemporaryDirectory() as temporary:
        for name, contracts in (("now.binpb", now), ("before.binpb", before)):
            files = {file.name: file for contract in contracts for file in contract.files}
            data = FileDescriptorSet(file=files.values()).SerializeToString()
            (Path(temporary) / name).write_bytes(data)
        command = [buf, "breaking", "now.binpb", "--against=before.binpb", "--error-format=json"]
        try:
            run = subprocess.run(
                [*command, "--config", config], cwd=temporary, capture_output=True, text=True
            )
        except OSError as error:
            raise SetupError(f"Cannot run buf: {error}. Run `pip install buf-bin`.") from None
    if run.returncode and not run.stdout:
        raise SetupError(f"buf could not compare the contracts: {run.stderr.strip()}")
    for line in run.stdout.splitlines():
        change = json.loads(line)
        origin = origins.get(change.get("path"))
        place = f"{origin}:{change.get('start_line', 1)}" if origin else ""
        yield Finding(_RULE, place, "", change["message"])
