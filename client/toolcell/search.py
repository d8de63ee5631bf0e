"""Finds tools by the words of their names, descriptions and parameters, ranked by BM25.

Agents, the MCP server and scripts all search with this, so a query finds the same tools in each.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import tantivy

MAX_QUERY_CHARS = 2000
_MAX_WORD_BYTES = 64
_WRITER_BYTES = 15_000_000  # The least that tantivy accepts.
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese, Japanese and Thai put no spaces between words, so each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORDS = (
    tantivy.TextAnalyzerBuilder(
        tantivy.Tokenizer.regex(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--[{_UNSPACED}]]+")
    )
    .filter(tantivy.Filter.remove_long(_MAX_WORD_BYTES))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stopword("english"))
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)


class Searchable(Protocol):
    """What the index reads of a tool."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def input_schema(self) -> dict[str, Any]: ...


T = TypeVar("T", bound=Searchable)


class ToolIndex(Generic[T]):
    """A search index, in memory, over a fixed list of tools."""

    def __init__(self, tools: Iterable[T]) -> None:
        # Sorted, so that equal scores come out in the same order wherever the index is built.
        self._tools = sorted(tools, key=lambda tool: tool.name)
        self._by_name = {tool.name: tool for tool in self._tools}
        builder = tantivy.SchemaBuilder()
        builder.add_text_field("text", tokenizer_name="words", index_option="freq")
        builder.add_unsigned_field("position", fast=True)
        self._schema = builder.build()
        index = tantivy.Index(self._schema)
        index.register_tokenizer("words", _WORDS)
        writer = index.writer(_WRITER_BYTES, num_threads=1)
        for position, tool in enumerate(self._tools):
            texts = (tool.name, tool.description, *_parameter_texts(tool.input_schema))
            document = tantivy.Document(text=_with_words_split(" ".join(texts)))
            document.add_unsigned("position", position)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, text: str, limit: int = 5) -> list[T]:
        """The best matches, best first. Tools that the text names exactly come before the rest.

        The text is only words: no character in it is an operator. Raises ValueError if it is
        longer than MAX_QUERY_CHARS.
        """
        if len(text) > MAX_QUERY_CHARS:
            raise ValueError(f"A search has at most {MAX_QUERY_CHARS} characters, not {len(text)}.")
        if limit < 1 or not self._tools:
            return []
        terms = [
            (tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "text", word, "freq"))
            for word in dict.fromkeys(_WORDS.analyze(_with_words_split(text)))
        ]
        query = tantivy.Query.boolean_query(terms)
        hits = self._searcher.search(query, min(limit, len(self._tools))).hits
        positions: list[Any] = self._searcher.fast_field_values("position", [at for _, at in hits])
        names = [*self._named_in(text), *(self._tools[position].name for position in positions)]
        return [self._by_name[name] for name in dict.fromkeys(names)][:limit]

    def _named_in(self, text: str) -> list[str]:
        """A name that is also an ordinary word, such as `calculate`, counts only among names."""
        words = re.findall(r"[\w-]+", text)
        names = [word for word in words if word in self._by_name]
        return names if names == words else [name for name in names if not name.isalpha()]


def _with_words_split(text: str) -> str:
    # The library takes UTF-8, which cannot hold a lone surrogate.
    return _CAMEL_CASE.sub(" ", text).encode(errors="replace").decode()


def _parameter_texts(schema: dict[str, Any]) -> Iterator[str]:
    """The name, description and choices of each top-level parameter."""
    for name, parameter in schema.get("properties", {}).items():
        yield name
        if isinstance(parameter, dict):
            yield parameter.get("description", "")
            yield from map(str, parameter.get("enum", ()))
