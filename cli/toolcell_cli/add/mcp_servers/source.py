"""Where an MCP server comes from, and how the usual launchers' command lines translate to that."""

import argparse
import itertools
import os
import re
from dataclasses import dataclass, field, replace
from typing import NoReturn

from toolcell_runtime.core.errors import SetupError

VARIABLE = re.compile(r"\$\{(env:|input:)?(?P<name>[\w-]+?)(:-(?P<default>[^}]*))?\}")


@dataclass(frozen=True)
class Source:
    """A server to import: a `command` with its packages or image, or a `url`."""

    name: str
    command: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    npm: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    image: str = ""
    uses_entrypoint: bool = False
    """Whether `command` holds only the arguments for the image's own entry point."""
    environment: dict[str, str] = field(default_factory=dict)
    secret_variables: tuple[str, ...] = ()
    """Variables to treat as secrets, whatever they look like."""
    shell_variables: tuple[str, ...] = ()
    """The user's own variables whose values a desktop client's file asked for."""
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    hosts: tuple[str, ...] = ()
    networks: tuple[str, ...] = ()
    fresh: bool = False


def without_launcher(source: Source) -> Source:
    """Turns `uvx`, `npx`, `docker run` and the like into what they would fetch and then run.

    A sandbox can fetch nothing, so the packages go into its image.
    """
    if source.image or not source.command:
        return source
    words = list(source.command)
    if [word.lower() for word in words[:2]] == ["cmd", "/c"] and words[2:]:
        del words[:2]
    program = re.sub(r".*[/\\]|\.(exe|cmd)$", "", words[0].lower())
    match [program, *words[1:]]:
        case ["uvx", *rest] | ["uv", "tool", "run", *rest] | ["pipx", "run", *rest]:
            return _from_uvx(source, rest)
        case ["npx" | "bunx", *rest] | ["pnpm" | "yarn", "dlx", *rest]:
            return _from_npx(source, rest)
        case ["docker" | "podman", "run", *rest]:
            return _from_docker(source, rest)
    return source


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and name.strip()):
        raise SetupError('Write a header as "Name: value".')
    return name.strip(), value.strip()


def parse_variable(text: str) -> tuple[str, str]:
    """Reads NAME=VALUE, or NAME alone, whose value is then this process's."""
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise SetupError(f"The environment variable {name} is not set.")
    return name, value if equals else os.environ[name]


class _Launcher(argparse.ArgumentParser):
    """Parses a launcher's own options. What follows them is in `words`."""

    def __init__(self, name: str, flags: str, values: str) -> None:
        super().__init__(name, add_help=False, allow_abbrev=False)
        self.add_argument(*flags.split(), action="store_true", dest="ignored_flag")
        self.add_argument(*values.split(), dest="ignored_value")
        self.add_argument("words", nargs=argparse.REMAINDER)

    def read(self, arguments: list[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:  # Only its name is shown, since its value may be a key.
            self.error(f"its option {unknown[0].partition('=')[0]} has no equivalent")
        if parsed.words[:1] == ["--"]:
            del parsed.words[0]
        if not parsed.words:
            self.error("it names nothing to run")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise SetupError(
            f"This {self.prog} command cannot be imported: {message}. Name the server's packages "
            "with --pip, --npm or --image, and give its own command after --."
        )


def _from_uvx(source: Source, arguments: list[str]) -> Source:
    launcher = _Launcher("uvx", "-q --quiet --isolated --no-cache --refresh", "-p --python")
    launcher.add_argument("--from", "--spec", dest="package")
    launcher.add_argument("--with", "-w", action="append", default=[], dest="others")
    parsed = launcher.read(arguments)
    first, *rest = parsed.words
    package = re.sub(r"@(?=\d)", "==", (parsed.package or first).removesuffix("@latest"))
    program = first if parsed.package else re.split(r"[@\[<>=~!]", first)[0]
    return replace(source, pip=(*source.pip, package, *parsed.others), command=(program, *rest))


def _from_npx(source: Source, arguments: list[str]) -> Source:
    launcher = _Launcher("npx", "-y --yes -q --quiet --silent --prefer-online", "--loglevel")
    launcher.add_argument("-p", "--package", action="append", default=[], dest="packages")
    parsed = launcher.read(arguments)
    first, *rest = parsed.words
    if parsed.packages:
        return replace(source, npm=(*source.npm, *parsed.packages), command=(first, *rest))
    package = re.sub(r"(?<=.)@.*", "", first)
    if package == "mcp-remote":
        return _from_mcp_remote(source, rest)
    is_listed = any(re.sub(r"(?<=.)@.*", "", each) == package for each in source.npm)
    npm = source.npm if is_listed else (*source.npm, first)
    return replace(source, npm=npm, command=("npx", package, *rest))


def _from_mcp_remote(source: Source, arguments: list[str]) -> Source:
    """That package only relays stdio to a URL, which Toolcell can reach without it."""
    urls = [word for word in arguments if word.startswith(("http://", "https://"))]
    if not urls:
        raise SetupError("This mcp-remote command names no URL.")
    values = [value for option, value in itertools.pairwise(arguments) if option == "--header"]
    headers = dict(parse_header(expand(value, source.environment)) for value in values)
    return replace(source, command=(), environment={}, url=urls[0], headers=headers)


def _from_docker(source: Source, arguments: list[str]) -> Source:
    launcher = _Launcher("docker", "-i --interactive -t --rm --init", "--name --pull --platform")
    launcher.add_argument("-e", "--env", action="append", default=[], dest="variables")
    parsed = launcher.read(arguments)
    image, *rest = parsed.words
    given = source.environment
    environment = given | dict(parse_variable(v) for v in parsed.variables if v not in given)
    return replace(
        source, image=image, command=tuple(rest), uses_entrypoint=True, environment=environment
    )


def expand(text: str, variables: dict[str, str]) -> str:
    """Fills in ${NAME}, ${env:NAME} and ${NAME:-default}, as desktop clients do."""

    def value_of(match: re.Match[str]) -> str:
        value = variables.get(match["name"], os.environ.get(match["name"], match["default"]))
        if value is None:
            raise SetupError(f"It uses {match[0]}. Set the environment variable {match['name']}.")
        return value

    return VARIABLE.sub(value_of, text)
