"""Finds imported tools whose code has changed since their contract was written. It runs no code."""

import ast
import copy
import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.importing.manifest import Manifest
from toolcell_runtime.contracts.lint.handlers import module_file, read_module
from toolcell_runtime.contracts.lint.quality import Finding

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def drift(contracts: Sequence[Contract]) -> Iterator[Finding]:
    for folder in dict.fromkeys(each.folder for each in contracts if each.options.verbatim):
        if manifest := Manifest.read(folder):
            for source in manifest.changed_sources(folder):
                message = (
                    f"has changed since it was imported, and {folder} still serves the old copy. "
                    f"Run `toolcell add {manifest.importer}` again."
                )
                yield Finding("drift", os.path.relpath(source), "", message)
    signatures = cache(Signatures)
    for contract in contracts:
        expected, handler = contract.options.signature, contract.options.handler
        if expected and signatures(contract.folder).digest(handler) != expected:
            message = (
                f"the parameters, types or docstring of {handler} are no longer those that this "
                "contract was written from. Import it again with `toolcell add python`."
            )
            yield Finding("drift", contract.place, contract.name, message)


class Signatures:
    """Hashes all that a function's schema depends on in one folder: not bodies, nor layout."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bindings = cache(self._read_bindings)

    def digest(self, handler: str) -> str:
        module, _, name = handler.partition(":")
        pending = [(module, name)]
        seen: set[tuple[str, str]] = set()
        texts = set()
        while pending:
            if (wanted := pending.pop()) in seen:
                continue
            seen.add(wanted)
            module, name = wanted
            first, _, rest = name.partition(".")
            for node in (
                *self._bindings(module).get(first, ()),
                *self._bindings(module).get("*", ()),
            ):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    pending += self._imported(node, module, first, rest)
                else:
                    texts.add(ast.unparse(outline := _outline(node)))
                    pending += ((module, used) for used in _names_in(outline))
        return hashlib.sha256("\0".join(sorted(texts)).encode(errors="replace")).hexdigest()[:16]

    def _imported(
        self, node: ast.Import | ast.ImportFrom, module: str, name: str, rest: str
    ) -> Iterator[tuple[str, str]]:
        for alias in node.names:
            if alias.name != "*" and (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            if isinstance(node, ast.Import):
                path = f"{alias.name if alias.asname else name}.{rest}"
            else:
                file = module_file(self._folder, module)
                level = node.level - bool(file and file.stem == "__init__")
                package = module.split(".")[: -level or None] if node.level else []
                imported = name if alias.name == "*" else alias.name
                path = ".".join(filter(None, [*package, node.module, imported, rest]))
            parts = path.split(".")
            yield from ((".".join(parts[:at]), parts[at]) for at in range(1, len(parts)))

    def _read_bindings(self, module: str) -> dict[str, list[ast.stmt]]:
        """The module's top-level statements, by each name that they define."""
        file = module_file(self._folder, module)
        try:
            tree = read_module(file) if file else None
        except SyntaxError:
            tree = None
        bindings: dict[str, list[ast.stmt]] = {}
        statements = list(tree.body) if tree else []
        for node in statements:
            names = []
            if isinstance(node, ast.If | ast.Try):
                statements += node.body + node.orelse
            elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                names = [node.name]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [each.asname or each.name.partition(".")[0] for each in node.names]
            else:
                nodes = (each for each in ast.walk(node) if isinstance(each, ast.Name))
                names = [each.id for each in nodes if isinstance(each.ctx, ast.Store)]
            for name in names:
                bindings.setdefault(name, []).append(node)
        return bindings


def _outline(node: ast.stmt) -> ast.stmt:
    """The statement with each function's body reduced to its docstring."""
    node = copy.copy(node)
    if isinstance(node, _FUNCTIONS):
        node.body = [ast.Expr(ast.Constant(ast.get_docstring(node)))]
    elif isinstance(node, ast.ClassDef):
        node.body = [_outline(each) for each in node.body]
    return node


def _names_in(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Name | ast.Attribute):
            yield ast.unparse(each)
        elif isinstance(each, ast.Constant) and str(each.value).isidentifier():
            yield str(each.value)  # It may be a forward reference.
