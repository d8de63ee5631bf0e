"""An OpenAPI document, and the files in its folder that its `$ref`s lead to."""

import re
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urldefrag, urljoin, urlsplit

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from toolcell_cli.openapi.parsing import MAX_BYTES, parse
from toolcell_runtime.core.errors import SetupError

_DOWNLOAD_SECONDS = 60
_MAX_CHAINED_REFS = 64


class Unsupported(Exception):
    """Why one operation cannot be imported. The message follows the operation's name."""


class Node(NamedTuple):
    """A value in a document. Reading a part that is missing or of another type gives nothing."""

    value: Any
    file: str
    """The URI of the file that holds it, from which its `$ref`s start."""

    def at(self, key: str) -> "Node":
        return Node(self.value.get(key) if isinstance(self.value, dict) else None, self.file)

    def text(self, key: str) -> str:
        value = self.at(key).value
        return value.strip() if isinstance(value, str) else ""

    def entries(self) -> Iterator[tuple[str, "Node"]]:
        for key, value in self.value.items() if isinstance(self.value, dict) else ():
            yield key, Node(value, self.file)

    def elements(self) -> list["Node"]:
        values = self.value if isinstance(self.value, list) else []
        return [Node(value, self.file) for value in values]

    def texts(self) -> list[str]:
        return [each.value for each in self.elements() if isinstance(each.value, str)]


class Document:
    """Follows `$ref`s, never over the network or out of `folder`."""

    def __init__(self, content: Any, name: str, path: Path | None = None) -> None:
        """`path` is None for a downloaded document, which can refer only to itself."""
        self._folder = path.parent.resolve() if path else None
        uri = (self._folder / path.name).as_uri() if self._folder and path else "file:///document"
        self.root = Node(content, uri)
        self._files: Registry[Any] = Registry().with_resource(uri, Resource.opaque(content))
        self._unreadable: dict[str, str] = {}
        version = str(self.root.at("openapi").value or self.root.at("swagger").value or "")
        if not version:
            raise SetupError(
                f"{name} is no OpenAPI document: it has no `openapi` or `swagger` key."
            )
        if not re.match(r"2(\.0)?$|3(\.|$)", version):
            raise SetupError(
                f"{name} is version {version:.20}. Convert it to OpenAPI 3 or Swagger 2."
            )
        self.is_swagger = version.startswith("2")

    @classmethod
    def read(cls, source: str) -> "Document":
        """`source` is a file's path, or an http(s) URL. Raises SetupError."""
        path = None if re.match("https?://", source) else Path(source)
        try:
            with (
                path.open("rb")
                if path
                else urllib.request.urlopen(source, timeout=_DOWNLOAD_SECONDS)
            ) as stream:
                data = stream.read(MAX_BYTES + 1)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"Cannot read {source}: {cause}.") from None
        return cls(parse(data, source), source, path)

    @property
    def base_path(self) -> str:
        """The path that the document puts before each operation's own."""
        if self.is_swagger:
            path = self.root.text("basePath")
        else:
            path = re.sub(r"^[^/]*//[^/]*", "", next(iter(server_urls(self.root)), ""))
        return path.rstrip("/") if path.startswith("/") and "{" not in path else ""

    def follow(self, node: Node) -> Node:
        """The node, or what it refers to. Keys beside a `$ref` override those of its target."""
        for _ in range(_MAX_CHAINED_REFS):
            if not node.text("$ref"):
                return node
            beside = {key: value for key, value in node.value.items() if key != "$ref"}
            _, node = self.target(node)
            if beside and isinstance(node.value, dict):
                node = Node(node.value | beside, node.file)
        raise Unsupported("its $refs go round in a circle")

    def target(self, node: Node) -> tuple[str, Node]:
        """The absolute form of the node's `$ref`, and the node that it names."""
        ref = node.text("$ref")
        try:
            file, pointer = urldefrag(node.file + ref if ref[0] == "#" else urljoin(node.file, ref))
            if file not in self._files:
                self._load(file, ref)
            found = self._files.resolver(file).lookup(f"#{pointer}").contents
        except (Unresolvable, ValueError, TypeError):
            raise Unsupported(f"the $ref {ref!r} leads to nothing") from None
        return f"{file}#{pointer}", Node(found, file)

    def _load(self, uri: str, ref: str) -> None:
        parts = urlsplit(uri)
        if parts.scheme != "file" or parts.netloc or not self._folder:
            raise Unsupported(
                f"the $ref {ref!r} is never fetched. Save the document and that file in one "
                "folder, and refer to it by its path"
            )
        path = Path(urllib.request.url2pathname(parts.path)).resolve()
        if not path.is_relative_to(self._folder):
            raise Unsupported(f"the $ref {ref!r} leads out of the document's folder")
        name = path.relative_to(self._folder)
        # A document saved in a home folder must not be able to quote .docker/config.json.
        if any(part.startswith(".") for part in name.parts) or not path.is_file():
            raise Unsupported(f"the $ref {ref!r} leads to a missing or hidden file")
        if uri not in self._unreadable:
            try:
                with path.open("rb") as stream:
                    content = parse(stream.read(MAX_BYTES + 1), str(name))
                self._files = self._files.with_resource(uri, Resource.opaque(content))
                return
            except (OSError, SetupError) as error:
                self._unreadable[uri] = str(error).rstrip(".")
        raise Unsupported(self._unreadable[uri])


def server_urls(owner: Node) -> list[str]:
    """The URLs under `servers`, with each variable at its default."""
    urls = []
    for server in owner.at("servers").elements():
        url = server.text("url")
        for name, variable in server.at("variables").entries():
            url = url.replace(f"{{{name}}}", str(variable.at("default").value))
        urls.append(url.rstrip("/"))
    return urls
