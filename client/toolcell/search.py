"""Finds tools by the words of their names, descriptions and parameters, ranked by BM25.

Agents, the MCP server and scripts all search with this, so a query finds the same tools in each.
"""

import re
from collections.abc import Mapping
from typing import Any

import tantivy

_MAX_QUERY_CHARS = 2000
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


def searchable_text(description: str, input_schema: Mapping[str, Any]) -> str:
    """A tool's description, with the name, description and choices of each of its arguments."""
    parts = [description]
    for name, schema in input_schema.get("properties", {}).items():
        parts.append(name)
        if isinstance(schema, dict):
            parts += [schema.get("description", ""), *map(str, schema.get("enum", ()))]
    return " ".join(parts)


class ToolIndex:
    """An index in memory of each tool's name and text. English words match in any form."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        # Sorted, so that equal scores come out in the same order wherever the index is built.
        self._names = sorted(texts)
        builder = tantivy.SchemaBuilder()
        builder.add_text_field("text", tokenizer_name="words", index_option="freq")
        builder.add_unsigned_field("position", stored=True)
        self._schema = builder.build()
        index = tantivy.Index(self._schema)
        index.register_tokenizer("words", _WORDS)
        writer = index.writer(_WRITER_BYTES, num_threads=1)
        for position, name in enumerate(self._names):
            document = tantivy.Document(text=_with_words_split(f"{name} {texts[name]}"))
            document.add_unsigned("position", position)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, query: str, limit: int = 5) -> list[str]:
        """The names of the best matches, best first. Tools that the query names come first.

        The query is plain text, with no operators. Only its first 2,000 characters count.
        """
        query, limit = query[:_MAX_QUERY_CHARS], min(limit, len(self._names))
        if limit < 1:
            return []
        terms = [
            (tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "text", word, "freq"))
            for word in dict.fromkeys(_WORDS.analyze(_with_words_split(query)))
        ]
        hits = self._searcher.search(tantivy.Query.boolean_query(terms), limit).hits
        ranked = [self._names[self._searcher.doc(address)["position"][0]] for _, address in hits]
        return list(dict.fromkeys([*self._named_in(query), *ranked]))[:limit]

    def _named_in(self, query: str) -> list[str]:
        """A name that is also an ordinary word, such as `calculate`, counts only among names."""
        words, known = re.findall(r"[\w-]+", query), set(self._names)
        names = [word for word in words if word in known]
        return names if names == words else [name for name in names if not name.isalpha()]


def _with_words_split(text: str) -> str:
    # The library takes UTF-8, which cannot hold a lone surrogate.
    return _CAMEL_CASE.sub(" ", text).encode(errors="replace").decode()
