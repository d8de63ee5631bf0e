"""Finds tools by words in their names and descriptions, ranked by BM25."""

import re
from collections.abc import Mapping
from typing import Any

import tantivy

_MAX_QUERY_CHARACTERS = 2000
_NAME_WEIGHT = 2.0
_CAMEL_CASE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


def searchable_text(description: str, input_schema: Mapping[str, Any]) -> str:
    """A tool's description, with the names and descriptions of its arguments."""
    parts = [description]
    for name, schema in input_schema.get("properties", {}).items():
        parts += [name, schema.get("description", "") if isinstance(schema, dict) else ""]
    return " ".join(parts)


class ToolIndex:
    """An index in memory, of each tool's name and text. English words match in any of their forms."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._names = list(texts)
        schema = tantivy.SchemaBuilder()
        schema.add_unsigned_field("position", stored=True)
        schema.add_text_field("name", tokenizer_name="en_stem")
        schema.add_text_field("text", tokenizer_name="en_stem")
        self._index = tantivy.Index(schema.build())
        writer = self._index.writer(heap_size=15_000_000, num_threads=1)
        for position, (name, text) in enumerate(texts.items()):
            document = tantivy.Document(name=_words(name), text=_words(text))
            document.add_unsigned("position", position)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        self._index.reload()

    def search(self, query: str, limit: int = 5) -> list[str]:
        """The names of the best matches, best first. The query is plain text, with no operators."""
        if limit < 1 or not (words := _words(query[:_MAX_QUERY_CHARACTERS])):
            return []
        parsed = self._index.parse_query(words, ["name", "text"], {"name": _NAME_WEIGHT})
        searcher = self._index.searcher()
        hits = searcher.search(parsed, limit).hits
        return [self._names[searcher.doc(address)["position"][0]] for _, address in hits]


def _words(text: str) -> str:
    return " ".join(_WORD.findall(_CAMEL_CASE.sub(" ", text).lower()))
