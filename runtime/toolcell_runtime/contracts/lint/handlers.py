"""Finds a Python handler that does not fit its contract, from its source. No code of it is run.

Only what is certain is reported. What a handler imports, assigns or computes is checked by its
sandbox instead, during warm-up.
"""

import ast
import difflib
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from toolcell_images.guest.interface import enum_name
from toolcell_images.guest.signatures import Parameter, Signature, suggestion
from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.interface import fields_of
from toolcell_runtime.core.limits import MIB

_MAX_SOURCE_BYTES = MIB
_COMPUTED = object()

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def handler_problems(contract: Contract) -> list[tuple[str, str]]:
    """The place and the message of each reason why the handler could not serve its contract."""
    module, _, name = contract.options.handler.partition(":")
    if not module or module == "toolcell_mcp":  # The guest's own handler for MCP servers.
        return []
    path = module_file(contract.folder, module)
    if not path:
        return _missing_module(contract, module)
    try:
        tree = read_module(path)
    except SyntaxError as error:
        problem = f"is not valid Python: {error.msg}."
        # An image of the tool's own may have a newer Python than this one.
        return [] if _has_own_image(contract) else [(f"{path}:{error.lineno or 1}", problem)]
    if not tree:
        return []
    if not _bindings(tree, name):
        return [] if _is_open_ended(tree) else [_missing_function(path, tree, name)]
    function = _definition(tree, name)
    if not function or contract.options.verbatim:
        return []
    fields = fields_of(contract.request)
    problems = list(_lost_defaults(function, fields))
    if not function.decorator_list:
        problems += _signature(function).unmatched_names(fields)
    return [(f"{path}:{function.lineno}", problem) for problem in problems]


def lost_defaults(contract: Contract) -> list[str]:
    """The problems that would give a wrong answer and no error, each with its place."""
    module, _, name = contract.options.handler.partition(":")
    path = (
        module_file(contract.folder, module) if module and not contract.options.verbatim else None
    )
    try:
        tree = read_module(path) if path else None
    except SyntaxError:
        return []
    if not tree or not (function := _definition(tree, name)):
        return []
    problems = _lost_defaults(function, fields_of(contract.request))
    return [f"{path}:{function.lineno}: {problem}" for problem in problems]


def _has_own_image(contract: Contract) -> bool:
    return bool(contract.options.image) or (contract.folder / "Dockerfile").exists()


def module_file(folder: Path, module: str) -> Path | None:
    base = folder.joinpath(*module.split("."))
    for path in (base / "__init__.py", base.with_suffix(".py")):
        if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
            return path
    return None


def _missing_module(contract: Contract, module: str) -> list[tuple[str, str]]:
    folder = contract.folder
    top = module.partition(".")[0]
    base = folder.joinpath(*module.split("."))
    if top in sys.stdlib_module_names or any(base.parent.glob(f"{base.name}.*so")):
        return []
    own = [
        ".".join(path.relative_to(folder).with_suffix("").parts)
        for path in (*folder.glob("*.py"), *folder.glob(f"{top}/*.py"))
    ]
    may_be_installed = _has_own_image(contract) or (folder / "requirements.txt").exists()
    # A name that is nearly one of the folder's own is a typo, even where packages are installed.
    is_typo = difflib.get_close_matches(module, own, cutoff=0.85)
    if may_be_installed and not (folder / top).is_dir() and not is_typo:
        return []
    problem = f"there is no {base}.py for the handler. {suggestion(module, own) or 'Write it.'}"
    return [(contract.place, problem)]


def _missing_function(path: Path, tree: ast.Module, name: str) -> tuple[str, str]:
    functions = [node.name for node in _top_level(tree) if isinstance(node, _Function)]
    return f"{path}:1", f"has no function `{name}`. {suggestion(name, functions) or 'Write it.'}"


def read_module(path: Path) -> ast.Module | None:
    """None if it is too large or too deeply nested to read here."""
    try:
        with path.open("rb") as file:
            source = file.read(_MAX_SOURCE_BYTES + 1)
        return _parse(source) if len(source) <= _MAX_SOURCE_BYTES else None
    except (OSError, ValueError, RecursionError, MemoryError):
        return None


@lru_cache(maxsize=4)  # The tools of one folder often share a module.
def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _top_level(tree: ast.Module) -> Iterator[ast.AST]:
    """Every node that runs as the module is imported, outside functions and classes."""
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def _bindings(tree: ast.Module, name: str) -> list[ast.AST]:
    def binds(node: ast.AST) -> bool:
        match node:
            case ast.alias():
                return (node.asname or node.name.partition(".")[0]) == name
            case ast.Name(ctx=ast.Store()):
                return node.id == name
        return getattr(node, "name", None) == name

    return [node for node in _top_level(tree) if binds(node)]


def _definition(tree: ast.Module, name: str) -> _Function | None:
    """The `def`, if nothing else gives the name a value."""
    found = _bindings(tree, name)
    return found[0] if len(found) == 1 and isinstance(found[0], _Function) else None


def _is_open_ended(tree: ast.Module) -> bool:
    """Whether the module can have names that its source does not spell out."""
    return bool(_bindings(tree, "*") or _bindings(tree, "__getattr__")) or any(
        isinstance(node, ast.Global)
        or (isinstance(node, ast.Name) and node.id in ("globals", "vars", "setattr", "exec"))
        for node in ast.walk(tree)
    )


def _signature(function: _Function) -> Signature:
    declared = function.args
    positional = [*declared.posonlyargs, *declared.args]
    defaults = [None] * (len(positional) - len(declared.defaults)) + [*declared.defaults]
    parameters = [
        Parameter(each.arg, default=partial(_literal, default) if default else None)
        for each, default in zip(
            positional + declared.kwonlyargs, defaults + declared.kw_defaults, strict=True
        )
    ]
    return Signature(f"{function.name}()", parameters, takes_others=bool(declared.kwarg))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return _COMPUTED


def _lost_defaults(function: _Function, fields: dict[str, Any]) -> Iterator[str]:
    signature = _signature(function)
    for name, ((kind, detail), _, zero) in fields.items():
        parameter = signature.parameters.get(name)
        if zero is None or not (parameter and parameter.default):
            continue
        default = parameter.default()
        if kind in ("list", "map") and default is None and _tells_none_from_empty(function, name):
            yield (
                f"{signature.owner} tests whether `{name}` is None, which it never is: a {kind} "
                f"that is left out is empty. Test `not {name}`, or put it in a message of its own, "
                "which can be absent."
            )
        elif default is not _COMPUTED:
            if kind == "bytes":
                zero = b""
            elif kind == "enum" and (default == 0 or enum_name((kind, detail), default) == zero):
                continue
            if problem := signature.lost_default(name, fields, default, zero):
                yield problem


def _tells_none_from_empty(function: _Function, name: str) -> bool:
    """Whether it tests the parameter for None, other than to replace it with an empty value."""
    tests = {f"{name} is None", f"{name} is not None"}
    empty = {"[]", "{}", "()", "list()", "dict()", "set()", "tuple()"}
    found = 0
    for node in ast.walk(function):
        match node:
            case ast.Compare(left=ast.Name(id=tested)) if tested == name:
                found += ast.unparse(node) in tests
            case (
                ast.If(test=ast.Compare() as test, body=[ast.Assign(value=value)])
                | ast.IfExp(test=ast.Compare() as test, body=ast.Name(), orelse=value)
                | ast.IfExp(test=ast.Compare() as test, body=value)
            ):
                found -= ast.unparse(test) in tests and ast.unparse(value) in empty
    return found > 0
