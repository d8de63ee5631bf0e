"""Finds the modules, data files and requirements that a Python file needs, without running it."""

import ast
import importlib.util
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toolcell_cli.output import CommandError
from toolcell_runtime.images import requirements
from toolcell_runtime.images.folder import is_excluded
from toolcell_runtime.images.recipe import MAX_BUNDLE_BYTES

# What the guest needs to describe and call a function.
_OWN_REQUIREMENTS = ("docstring-parser>=0.16", "pydantic>=2.9")
_INLINE_METADATA = re.compile(r"^# /// script\s*\n((?:#(?: .*)?\n)+?)# ///\s*$", re.MULTILINE)
_FILE_NAME = re.compile(r"[\w-][\w. -]{0,200}(/[\w-][\w. -]{0,200}){0,8}")
# In a tool's folder, these would change how it is built or loaded.
_NEVER_DATA = re.compile(r"dockerfile|(requirements|\w+-packages)\.txt|.*\.(proto|binpb|protoset)")
# The tool's folder is committed, and every sandbox of the tool can read it.
_CREDENTIALS = re.compile(
    r".*\.(pem|key|p12|pfx|jks|env)|(.*[_.-])?(credentials?|secrets?|token|(api|private)[_-]?keys?"
    r"|passwords?|service[_-]?account)([_.-].*)?\.(json|ya?ml|toml|ini|cfg|txt|pickle)"
)


@dataclass(frozen=True)
class Sources:
    module: str
    """The name to import the file by."""
    files: dict[str, Path]
    """What to copy, by its path in the tool's folder."""
    withheld: tuple[str, ...] = ()
    """The data files that are not copied, since their names suggest credentials."""


def find_sources(file: Path) -> Sources:
    """The file, the modules that it imports from beside it, and the files that they name."""
    file = file.parent.resolve() / file.name
    root = file.parent
    if _needs_its_package(_parse(file), root):
        root = root.parent
        while (root / "__init__.py").exists():
            root = root.parent
    found = {file: None}
    withheld = set[str]()
    pending = [file, *_modules_on_path(root, file.relative_to(root).parts[:-1])]
    for path in pending:
        found[path] = None
        tree = _parse(path)
        pending += [
            each for each in dict.fromkeys(_imported(tree, path, root)) if each not in pending
        ]
        for data in _named_files(tree, path.parent):
            if any(_CREDENTIALS.fullmatch(each.name.lower()) for each in (data, data.resolve())):
                withheld.add(data.relative_to(root).as_posix())
            else:
                found[data] = None
    if sum(path.stat().st_size for path in found) > MAX_BUNDLE_BYTES:
        largest = max(found, key=lambda path: path.stat().st_size)
        raise CommandError(
            f"{file.name} and the files that it uses are over {MAX_BUNDLE_BYTES >> 20} MiB. The "
            f"largest is {largest}. Move it elsewhere, and grant its folder to the tool."
        )
    files = {path.relative_to(root).as_posix(): path for path in found}
    if root != file.parent:
        module = file.relative_to(root).with_suffix("").as_posix().removesuffix("/__init__")
        return Sources(module.replace("/", "."), files, tuple(sorted(withheld)))
    module = re.sub(r"\W|^(?=\d)", "_", file.stem, flags=re.ASCII)
    if module in sys.stdlib_module_names or module == "__main__":
        module += "_tools"
    del files[file.name]
    return Sources(module, {f"{module}.py": file} | files, tuple(sorted(withheld)))


def find_requirements(file: Path, named: Path | None) -> tuple[str, Path | None]:
    """The text of the tool's requirements.txt, and the file that it was taken from.

    Unless one is named, that is the script's own metadata (PEP 723), or else the requirements.txt
    or pyproject.toml beside it.
    """
    source, lines = named, list[str]()
    beside = [each for each in file.parent.iterdir() if each.name.lower() == "requirements.txt"]
    beside += filter(Path.is_file, [file.parent / "pyproject.toml"])
    if not named and (inline := _INLINE_METADATA.search(_source_text(file))):
        source, lines = file, _dependencies(re.sub(r"(?m)^# ?", "", inline[1]), file)
    elif source := named or next(iter(beside), None):
        text = _text(source)
        lines = _dependencies(text, source) if source.suffix == ".toml" else text.splitlines()
    listed = requirements.parse("\n".join(lines), source or file)
    if any(" --hash=" in each for each in listed):  # pip then wants a hash for every line.
        names = {re.split(r"[^\w-]", each)[0] for each in listed}
        if missing := [each for each in _OWN_REQUIREMENTS if each.partition(">")[0] not in names]:
            raise CommandError(f"{source} has hashes, so it must also pin {' and '.join(missing)}.")
        return "".join(f"{line}\n" for line in listed), source
    listed = tuple(each for each in listed if each not in _OWN_REQUIREMENTS)
    own = [
        "# Toolcell reads the functions' annotations and docstrings with these.",
        *_OWN_REQUIREMENTS,
    ]
    return "".join(f"{line}\n" for line in [*listed, *own]), source


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        # `pip freeze > requirements.txt` writes UTF-16 in PowerShell.
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _dependencies(text: str, path: Path) -> list[str]:
    try:
        values = tomllib.loads(text)
        return [str(each) for each in values.get("project", values).get("dependencies", ())]
    except tomllib.TOMLDecodeError as error:
        raise CommandError(f"The dependencies in {path} are not valid TOML: {error}") from None


def _source_text(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeDecodeError):
        raise CommandError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(_source_text(path))
    except SyntaxError as error:
        raise CommandError(
            f"{path}:{error.lineno or 1} is not valid Python: {error.msg}."
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise CommandError(f"{path} is not valid Python: {error}.") from None


def _imports(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """The number of leading dots and the dotted name of all that may be an imported module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = node.module.split(".") if node.module else []
            yield from ((node.level, [*start, alias.name]) for alias in node.names)


def _needs_its_package(tree: ast.Module, folder: Path) -> bool:
    is_package = (folder / "__init__.py").exists()
    return any(dots or (is_package and parts[0] == folder.name) for dots, parts in _imports(tree))


def _imported(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    for dots, parts in _imports(tree):
        start = path.parents[min(dots, len(path.parents)) - 1] if dots else root
        if start.is_relative_to(root):
            yield from _modules_on_path(root, (*start.relative_to(root).parts, *parts))


def _modules_on_path(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    for end in range(1, len(parts) + 1):
        base = root.joinpath(*parts[:end])
        yield from filter(Path.is_file, (base / "__init__.py", base.with_name(f"{base.name}.py")))


def _named_files(tree: ast.Module, folder: Path) -> Iterator[Path]:
    """The files that a string names, as in `Path(__file__).parent / "data" / "cities.json"`."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = {text for text in texts if isinstance(text, str) and _FILE_NAME.fullmatch(text)}
    folders = [folder, *(folder / name for name in sorted(names) if (folder / name).is_dir())]
    for path in (each / name for each in folders for name in sorted(names)):
        is_data = not (is_excluded(path.name) or _NEVER_DATA.fullmatch(path.name.lower()))
        if is_data and path.suffix and path.is_file() and _is_visible_in(folder, path.resolve()):
            yield path


def _is_visible_in(folder: Path, path: Path) -> bool:
    """A link must lead neither out of the folder nor to a hidden file."""
    return path.is_relative_to(folder) and not any(
        part.startswith(".") for part in path.relative_to(folder).parts
    )
