"""Finds the changes to contracts that would break the clients of an earlier version."""

import json
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from shutil import which
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.lint.quality import Finding
from toolcell_runtime.contracts.loading import load
from toolcell_runtime.contracts.protos.compiler import read_descriptor_sets
from toolcell_runtime.contracts.protos.folders import Folder
from toolcell_runtime.contracts.protos.options import IGNORE_ALWAYS, Rules, custom_rules
from toolcell_runtime.contracts.shapes import Record, records_in
from toolcell_runtime.contracts.subschemas import without_annotations
from toolcell_runtime.core.errors import SetupError

# Reserving a deleted field or value is not enough, since the runtime refuses what it does not know.
_BUF_RULES = ["WIRE_JSON", "FIELD_NO_DELETE", "ENUM_VALUE_NO_DELETE"]
_RULE = "breaking-change"
_NOT_COMPARED = {"ignore", "cel", "cel_expression", "example"}
_SIBLING = {"gt": "gte", "gte": "gt", "lt": "lte", "lte": "lt"}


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
    return [*findings, *_buf_breaking(now, before)] if now and before else findings


def _compare(new: Contract | None, old: Contract) -> Iterator[Finding]:
    """The changes that buf cannot see: tools' names, required fields and tighter rules."""
    if new is None:
        yield Finding(_RULE, "", old.name, "is gone or renamed, and its callers would fail.")
        return
    if new.method.full_name != old.method.full_name:
        message = f"was served as {old.method.full_name}, and its typed callers would fail."
        yield Finding(_RULE, new.place, new.name, message)
    earlier = {record.name: record for record in records_in(old.request)}
    for record in records_in(new.request):
        if record.name in earlier:
            for name, message in _narrowings(record, earlier[record.name]):
                symbol = new.definitions.symbols.get(name)
                yield Finding(_RULE, symbol.place if symbol else new.place, new.name, message)


def _narrowings(new: Record, old: Record) -> Iterator[tuple[str, str]]:
    """Each way in which a message accepts less, after the full name of what has changed."""
    refused = "is new or tighter, and values that passed before may be refused."
    for rule in _tighter(new.rules, old.rules):
        yield new.name, f"the rule {rule} of {new.name} {refused}"
    for oneof in new.oneofs:
        kept = any(was.required and {*was.names} <= {*oneof.names} for was in old.oneofs)
        if oneof.required and not kept:
            yield new.name, f"one of {', '.join(oneof.names)} is newly required."
    for name, field in new.fields.items():
        was, full_name = old.fields.get(name), f"{new.name}.{field.proto_name}"
        if field.required and not (was and was.required):
            yield full_name, f"{name} is newly required, and callers that omit it would fail."
        elif was:
            for rule in _tighter(field.rules, was.rules):
                yield full_name, f"the rule {rule} of {name} {refused}"
            if was.nullable and not field.nullable:
                yield full_name, f"{name} can no longer be null."
            before = without_annotations(was.schema)
            for keyword, value in without_annotations(field.schema).items():
                if before.get(keyword) != value:
                    yield full_name, f"`{keyword}` in the schema of {name} is new or has changed."


def _tighter(new: Rules, old: Rules) -> Iterator[str]:
    """The rules that may refuse what the old ones passed. A changed pattern counts as one."""
    if new.get("ignore") == IGNORE_ALWAYS:
        return
    if old.get("ignore") == IGNORE_ALWAYS:
        old = {}
    elif "ignore" in old and "ignore" not in new:
        yield "ignore"
    expressions = [{each.get("expression") for each in custom_rules(r)} for r in (new, old)]
    if expressions[0] - expressions[1]:
        yield "cel"
    for rule, value in new.items():
        if isinstance(value, dict):
            yield from (f"{rule}.{inner}" for inner in _tighter(value, old.get(rule, {})))
        elif rule not in _NOT_COMPARED and not _accepts_as_much(rule, value, old):
            yield rule


def _accepts_as_much(rule: str, value: Any, old: Rules) -> bool:
    was: Any = old.get(rule)
    if value == was or (value is False and rule not in ("const", "strict")):
        return True
    if rule in ("in", "not_in"):
        wider, narrower = (value, was) if rule == "in" else (was, value)
        return was is not None and all(each in wider for each in narrower)
    # An inclusive bound also accepts as much as an exclusive one at the same place.
    was = old.get(_SIBLING.get(rule, rule)) if was is None else was
    if not isinstance(value, int | float) or not isinstance(was, int | float):
        return False
    if value == was:
        return rule in ("gte", "lte")
    if rule.startswith(("gt", "min_")):
        return value < was
    return rule.startswith(("lt", "max_")) and value > was


def _buf_breaking(now: Sequence[Contract], before: Sequence[Contract]) -> Iterator[Finding]:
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
