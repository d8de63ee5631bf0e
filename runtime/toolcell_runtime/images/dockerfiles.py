"""Parses a tool author's Dockerfile, and rewrites it so that it is safe to build.

Turning the network off stops RUN but not ADD, whose URL the engine itself fetches. So the engine
never sees the author's text: it gets the parsed instructions, one on each line, with each parent
replaced by the id of an image that was checked.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from docker.utils.build import PatternMatcher

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import Image

_KEYWORDS = {
    *("ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL"),
    *("MAINTAINER", "ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"),
}
_IMAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,400}")
_FROM = re.compile(r"(?:--platform=\S+\s+)?(\S+)(?:\s+AS\s+([\w.-]+))?", re.IGNORECASE)
_COPY_FROM = re.compile(r"((?:--\S+\s+)*?--from=)(\S+)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
# With no colon, quote, backslash or variable, no spelling of a URL is left.
_LOCAL_ADD = re.compile(r"(--chown=\w+(:\w+)?\s+)?[\w./*? -]+")


class Instruction(NamedTuple):
    word: str
    rest: str


def check_image_name(name: str) -> None:
    if not _IMAGE_NAME.fullmatch(name):
        raise SetupError(f"{name[:80]!r} is not an image's name, such as `debian:12-slim`.")


def parse(text: str, path: Path) -> tuple[Instruction, ...]:
    found = []
    parts: list[str] = []
    first = 0
    for number, line in enumerate(text.split("\n"), 1):
        line = line.rstrip()
        if not line or line.lstrip().startswith("#"):
            continue
        first = first if parts else number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            found.append(_instruction("".join(parts), f"{path}:{first}"))
            parts.clear()
    if parts:
        raise SetupError(f"{path}:{first}: the last instruction ends in a backslash. Remove it.")
    if next((word for word, _ in found if word != "ARG"), None) != "FROM":
        raise SetupError(f"{path}: a Dockerfile starts with FROM.")
    return tuple(found)


def _instruction(line: str, where: str) -> Instruction:
    word, *rest = line.split(None, 1)
    if word.upper() not in _KEYWORDS or not rest:
        raise SetupError(
            f"{where}: {line[:60]!r} is not an instruction that Docker's classic builder takes. "
            "For BuildKit's features, build the image yourself and name it in the tool's `image`."
        )
    if word.upper() == "FROM" and not _FROM.fullmatch(rest[0]):
        raise SetupError(f"{where}: write FROM as `FROM image` or `FROM image AS name`.")
    return Instruction(word.upper(), rest[0])


def reads_context(instructions: Sequence[Instruction]) -> bool:
    return any(word in ("ADD", "COPY") and "--from=" not in rest for word, rest in instructions)


def ignore_matcher(text: str) -> Callable[[str], bool]:
    """Returns a test of whether this .dockerignore excludes a path and everything under it."""
    lines = [line.strip() for line in text.splitlines()]
    matcher = PatternMatcher([line for line in lines if line and not line.startswith("#")])
    kept = [pattern.cleaned_pattern for pattern in matcher.patterns if pattern.exclusion]
    return lambda path: (
        bool(matcher.matches(path))  # type: ignore[arg-type]
        and not any(name.startswith(path + "/") for name in kept)
    )


def render(
    instructions: Sequence[Instruction], obtain: Callable[[str], Image], *, network: bool
) -> str:
    """The Dockerfile to give the engine. `obtain` looks up each image that it names."""
    lines: list[str] = []
    stages = {"scratch"}
    arguments: dict[str, str] = {}
    for word, rest in instructions:
        if word == "ARG" and len(stages) == 1:
            name, _, value = rest.partition("=")
            arguments[name] = value.strip("\"'")
        elif word == "FROM":
            match = _FROM.fullmatch(rest)
            assert match
            parent = _VARIABLE.sub(lambda m: arguments.get(m[1] or m[2], m[0]), match[1])
            if parent.lower() not in stages:
                check_image_name(parent)
                image = obtain(parent)
                for trigger in image.triggers:
                    _check_offline(trigger, network)
                parent = image.id
            stage = (match[2] or f"unnamed-{len(lines)}").lower()
            stages.add(stage)
            rest = f"{parent} AS {stage}"
        elif word == "COPY" and (source := _COPY_FROM.match(rest)):
            if source[2].lower() not in stages and not source[2].isdigit():
                check_image_name(source[2])
                rest = source[1] + obtain(source[2]).id + rest[source.end() :]
        else:
            _check_offline(rest if word == "ONBUILD" else f"{word} {rest}", network)
        lines.append(f"{word} {rest}\n")
    return "".join(lines)


def _check_offline(line: str, network: bool) -> None:
    word, _, rest = " ".join(line.split()).partition(" ")
    known = word.upper() in _KEYWORDS - {"ADD", "ONBUILD"}
    if not (network or known or (word.upper() == "ADD" and _LOCAL_ADD.fullmatch(rest))):
        raise SetupError(
            f"`{line[:80]}` could fetch a URL, and this build has no network. Use COPY, or have "
            "the operator add `build_network = true` to the tool's grant."
        )
